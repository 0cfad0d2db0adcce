// The thunks that work on a GPU's memory. Each is made after the runtime has checked its record.
#ifndef JAXSPLICE_CUDA_THUNKS_H_
#define JAXSPLICE_CUDA_THUNKS_H_

#include "cuda/device.h"
#include "host/loaded_module.h"
#include "runtime/thunk.h"

namespace jaxsplice::cuda {

using runtime::Array;
using runtime::Execution;
using runtime::Operand;
using runtime::Table;
using runtime::Thunk;
using runtime::ThunkSource;

// A host::LoadedModule::Lowering.
const Thunk* lower(const ThunkSource& source);

// A thunk that needs code loaded or host memory pinned. Either may wait for every stream, and so
// deadlock with a collective that is waiting for another GPU; and neither belongs in a graph's
// capture.
class GpuThunk : public Thunk {
 public:
  virtual bool load(Execution& execution) const = 0;

 protected:
  ~GpuThunk() = default;
};

template <class Kind, class... Argument>
const Thunk* make_gpu_thunk(const ThunkSource& source, Argument... arguments) {
  const Thunk* thunk = source.make<Kind>(arguments...);
  if (thunk != nullptr) static_cast<host::LoadedModule&>(source.linker).to_load.push_back(thunk);
  return thunk;
}

// Loads all that a module needs on the execution's GPU, once. XLA does this before a program
// starts.
bool load(const host::LoadedModule& module, Execution& execution);

// Whether no thunk waits for the GPU or calls the host, so that XLA may capture it in a CUDA graph.
bool is_capturable(const runtime::Module& module);

// One for each kind, in thunks/.
const Thunk* lower_kernel(const ThunkSource& source);
const Thunk* lower_ptx(const ThunkSource& source);
const Thunk* lower_callback(const ThunkSource& source);
const Thunk* lower_copy(const ThunkSource& source);
const Thunk* lower_fill(const ThunkSource& source);
const Thunk* lower_switch(const ThunkSource& source);
const Thunk* lower_while(const ThunkSource& source);
const Thunk* lower_overlap(const ThunkSource& source);
const Thunk* lower_try(const ThunkSource& source);
const Thunk* lower_raise(const ThunkSource& source);

}  // namespace jaxsplice::cuda

#endif  // JAXSPLICE_CUDA_THUNKS_H_

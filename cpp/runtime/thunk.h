// Thunks: the steps of a lowered module.
#ifndef JAXSPLICE_RUNTIME_THUNK_H_
#define JAXSPLICE_RUNTIME_THUNK_H_

#include "jaxsplice/abi.h"
#include "runtime/execution.h"
#include "runtime/module.h"

namespace jaxsplice::runtime {

class Thunk;
struct ThunkSource;

// Checks a record, and makes its thunk for a CPU.
const Thunk* lower_thunk(const ThunkSource& source);

// Ties a module to the process. All that it returns must outlive the program.
class Linker {
 public:
  // Aligned for any scalar, or null. Nothing is freed or destroyed piece by piece.
  virtual void* allocate(size_t bytes) = 0;
  virtual const jaxsplice_library* find_image(const Module&, const format::Image&, Error&) = 0;
  virtual HostFunction* find_callback(const Module&, const format::Callback&, Error&) = 0;
  virtual void* find_state(const char* key, Error& error) {
    error.fail("the module uses the state ", key, ", which cannot exist here");
    return nullptr;
  }

  virtual const Thunk* lower(const ThunkSource& source) { return lower_thunk(source); }

 protected:
  ~Linker() = default;
};

// A thunk is checked when it is made, and is then safe to run from many threads at once.
class Thunk {
 public:
  virtual bool run(Execution& execution) const = 0;

  static void* operator new(size_t size, Linker& linker) noexcept { return linker.allocate(size); }

 protected:
  ~Thunk() = default;
};

// A thunk's record, with its references resolved.
struct ThunkSource {
  const Module& module;
  const format::Thunk& record;
  Table<Operand> operands;
  Table<const Thunk*> children;
  Linker& linker;
  Error& error;

  template <class T, class... Argument>
  const Thunk* make(Argument... arguments) const {
    const Thunk* thunk = new (linker) T(arguments...);
    if (thunk == nullptr) error.fail("out of memory while lowering the module");
    return thunk;
  }

  bool reads_scalar(uint32_t dtype) const {
    return operands.count == 1 && !operands[0].written && !operands[0].whole &&
           operands[0].fixed.rank == 0 && operands[0].fixed.dtype == dtype;
  }

  template <class... Part>
  const Thunk* refuse(Part... parts) const {
    damaged(error, "thunk ", &record - module.thunks.data, " ", parts...);
    return nullptr;
  }
};

// One for each kind, in thunks/. They return null after reporting why.
const Thunk* lower_sequence(const ThunkSource& source);
const Thunk* lower_kernel(const ThunkSource& source);
const Thunk* lower_callback(const ThunkSource& source);
const Thunk* lower_copy(const ThunkSource& source);
const Thunk* lower_fill(const ThunkSource& source);
const Thunk* lower_try(const ThunkSource& source);
const Thunk* lower_raise(const ThunkSource& source);
const Thunk* lower_switch(const ThunkSource& source);
const Thunk* lower_while(const ThunkSource& source);
const Thunk* lower_overlap(const ThunkSource& source);
const Thunk* lower_routine(const ThunkSource& source);

// The kernel that a thunk's target and payload name.
const jaxsplice_kernel* find_kernel(const ThunkSource& source);

// Finds and checks what a kernel thunk calls.
struct KernelCall;
bool find_kernel_call(const ThunkSource& source, KernelCall& call);

// The child of a switch that a scalar in host memory chooses.
uint32_t choose_branch(const Array& index, uint32_t count);

// The payload of an overlap.
struct Deadlines {
  Text bytes;

  uint32_t operator[](uint32_t i) const {
    uint32_t deadline;
    __builtin_memcpy(&deadline, bytes.data + i * sizeof deadline, sizeof deadline);
    return deadline;
  }
};

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_THUNK_H_

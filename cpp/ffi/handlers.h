// The XLA FFI handlers of the `jaxsplice.module` custom call.
//
// They use XLA's C API alone, which is the part that stays the same from one jaxlib to the next.
#ifndef JAXSPLICE_FFI_HANDLERS_H_
#define JAXSPLICE_FFI_HANDLERS_H_

#include "xla/ffi/api/c_api.h"

namespace jaxsplice::ffi {

// XLA asks a handler, not a call, whether it may be captured in a CUDA graph, so that has its own.
enum class Backend { kCpu, kCuda, kCudaGraph };

struct Handlers {
  // Verifies and lowers the `module` attribute, once for each call site of an executable.
  XLA_FFI_Handler* instantiate;
  // For a GPU, loads code and pins memory before a program starts. Otherwise null.
  XLA_FFI_Handler* initialize;
  XLA_FFI_Handler* execute;
  // The type of a call site's state. XLA fills in the id when the type is registered, which must
  // happen before the handlers are. The CUDA plugin has a registry of its own, and so another id.
  XLA_FFI_TypeId* state_type_id;
  XLA_FFI_TypeInfo* state_type_info;
};

Handlers handlers(Backend backend);

}  // namespace jaxsplice::ffi

#endif  // JAXSPLICE_FFI_HANDLERS_H_

// What Python needs of the CUDA back end.
#ifndef JAXSPLICE_BINDINGS_CUDA_H_
#define JAXSPLICE_BINDINGS_CUDA_H_

#include "bindings/interpreter.h"

namespace jaxsplice::bindings {

void bind_cuda(py::module_& module);

}  // namespace jaxsplice::bindings

#endif  // JAXSPLICE_BINDINGS_CUDA_H_

// Makes the C++ objects that kernels take as js::State.
#ifndef JAXSPLICE_BINDINGS_STATE_H_
#define JAXSPLICE_BINDINGS_STATE_H_

#include <pybind11/pybind11.h>

namespace jaxsplice::bindings {

void bind_state(pybind11::module_& module);

}  // namespace jaxsplice::bindings

#endif  // JAXSPLICE_BINDINGS_STATE_H_

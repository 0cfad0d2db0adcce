// Makes a library of one kernel from code that is already in the process.
#ifndef JAXSPLICE_BINDINGS_NATIVE_H_
#define JAXSPLICE_BINDINGS_NATIVE_H_

#include <pybind11/pybind11.h>

namespace jaxsplice::bindings {

void bind_native(pybind11::module_& module);

}  // namespace jaxsplice::bindings

#endif  // JAXSPLICE_BINDINGS_NATIVE_H_

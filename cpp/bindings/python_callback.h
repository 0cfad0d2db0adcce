// The host function that calls Python.
#ifndef JAXSPLICE_BINDINGS_PYTHON_CALLBACK_H_
#define JAXSPLICE_BINDINGS_PYTHON_CALLBACK_H_

#include "bindings/interpreter.h"
#include "host/functions.h"

namespace jaxsplice::bindings {

// `adapter` is a jaxsplice._callbacks.adapter.Adapter, which documents the protocol.
host::FunctionPointer make_python_callback(const py::object& adapter);

}  // namespace jaxsplice::bindings

#endif  // JAXSPLICE_BINDINGS_PYTHON_CALLBACK_H_

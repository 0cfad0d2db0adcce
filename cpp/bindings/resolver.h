// Turns a module's references to callbacks and handlers into host functions, by asking Python.
#ifndef JAXSPLICE_BINDINGS_RESOLVER_H_
#define JAXSPLICE_BINDINGS_RESOLVER_H_

#include "bindings/interpreter.h"

namespace jaxsplice::bindings {

// `resolver(key, data)` serves the references of one format::CallbackKind. For a handler it returns
// a capsule and a list of attributes, and otherwise an adapter or a LiveFunction.
void set_resolver(uint32_t kind, py::object resolver);

}  // namespace jaxsplice::bindings

#endif  // JAXSPLICE_BINDINGS_RESOLVER_H_

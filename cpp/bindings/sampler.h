// What js.profile needs: the sampler, and the addresses of images.
#ifndef JAXSPLICE_BINDINGS_SAMPLER_H_
#define JAXSPLICE_BINDINGS_SAMPLER_H_

#include "bindings/interpreter.h"

namespace jaxsplice::bindings {

void bind_sampler(py::module_& module);

}  // namespace jaxsplice::bindings

#endif  // JAXSPLICE_BINDINGS_SAMPLER_H_

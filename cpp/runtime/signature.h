// Holds a kernel's slices to its signature, on which the kernel relies for its indices.
#ifndef JAXSPLICE_RUNTIME_SIGNATURE_H_
#define JAXSPLICE_RUNTIME_SIGNATURE_H_

#include "runtime/batch.h"

namespace jaxsplice::runtime {

// Whether each number in the signature is that dimension of its slice, and each name is one size or
// one variable throughout. The slices must have at least the ranks of their parameters.
bool fits_signature(const char* signature, const KernelCall& call);

// One for each parameter, or null if all are plain.
const jaxsplice_meaning* meanings_of(const jaxsplice_overload& overload);

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_SIGNATURE_H_

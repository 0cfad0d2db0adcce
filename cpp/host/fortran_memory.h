// Frees the arrays that Fortran had allocated in a call that was left.
//
// gfortran emits no cleanups for an exception, even with -fexceptions. So a library reports each
// block that its Fortran allocates or frees; see detail/fortran_allocations.h. Of the blocks that
// the call made, some belong to variables that outlive it, such as a module's. Those are found as
// a conservative garbage collector finds them: their address is in the library's variables, in a
// block of another call, or in a block that was itself found. The rest belonged to local variables.
#ifndef JAXSPLICE_HOST_FORTRAN_MEMORY_H_
#define JAXSPLICE_HOST_FORTRAN_MEMORY_H_

#include <cstdint>

#include "host/shared_library.h"

namespace jaxsplice::host {

// Does nothing for a library that was not built to report its blocks.
void watch_fortran_memory(const SharedLibrary& library);

// `call` is the number of a landing whose code is no longer running.
void free_abandoned_blocks(uint64_t call);

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_FORTRAN_MEMORY_H_

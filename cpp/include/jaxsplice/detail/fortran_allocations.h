// How a library tells the runtime which blocks its Fortran has allocated, so that the runtime can
// free those of a call that STOP has ended.
//
// One file of the library defines JAXSPLICE_DETAIL_WRAPS_MALLOC and includes this. The Fortran
// objects alone are first linked together, with --wrap for each __wrap_ function below.
#ifndef JAXSPLICE_DETAIL_FORTRAN_ALLOCATIONS_H_
#define JAXSPLICE_DETAIL_FORTRAN_ALLOCATIONS_H_

#include <stdlib.h>

namespace jaxsplice::detail {

// The library exports one of these, and the runtime fills it in when it loads the library.
struct FortranAllocations {
  void (*allocated)(const FortranAllocations* self, void* block, size_t bytes);
  void (*freeing)(void* block);
};
#define JAXSPLICE_FORTRAN_ALLOCATIONS "jaxsplice_fortran_allocations"

#ifdef JAXSPLICE_DETAIL_WRAPS_MALLOC
extern "C" {

__attribute__((visibility("default"))) FortranAllocations jaxsplice_fortran_allocations = {};

static void* reported(void* block, size_t bytes) {
  const FortranAllocations& runtime = jaxsplice_fortran_allocations;
  if (block != nullptr && runtime.allocated != nullptr) runtime.allocated(&runtime, block, bytes);
  return block;
}

static void* forgotten(void* block) {
  const FortranAllocations& runtime = jaxsplice_fortran_allocations;
  if (block != nullptr && runtime.freeing != nullptr) runtime.freeing(block);
  return block;
}

#pragma GCC visibility push(hidden)
void* __wrap_malloc(size_t bytes) { return reported(malloc(bytes), bytes); }
void* __wrap_calloc(size_t count, size_t each) {
  return reported(calloc(count, each), count * each);
}
// Fortran never goes on after this has failed.
void* __wrap_realloc(void* block, size_t bytes) {
  return reported(realloc(forgotten(block), bytes), bytes);
}
void __wrap_free(void* block) { free(forgotten(block)); }
#pragma GCC visibility pop
}
#endif

}  // namespace jaxsplice::detail

#endif  // JAXSPLICE_DETAIL_FORTRAN_ALLOCATIONS_H_

// What the runtime gives generated code. Exports hold such code, so this struct only grows at the
// end.
#ifndef JAXSPLICE_DETAIL_ROUTINE_H_
#define JAXSPLICE_DETAIL_ROUTINE_H_

#include <stdint.h>

// A routine is a kernel with this signature. Its one parameter, an InOut, points to a Routine.
#define JAXSPLICE_ROUTINE_SIGNATURE "->(routine)"

namespace jaxsplice::detail {

// The functions may be called from any thread until the routine returns.
struct Routine {
  void* const* arrays;  // the address of each of the thunk's slices
  // Runs a child of the thunk on these arrays. If it returns false, the call has failed.
  bool (*call)(const Routine* self, uint32_t child, void* const* arrays, uint32_t count);
  // Whether the call has failed or been interrupted. A long loop asks about every millisecond.
  bool (*should_stop)(const Routine* self);
};

}  // namespace jaxsplice::detail

#endif  // JAXSPLICE_DETAIL_ROUTINE_H_

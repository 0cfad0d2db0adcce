// What can keep a thread from leaving foreign code for its landing. Leaving anyway would make the
// process hang or crash later.
#ifndef JAXSPLICE_HOST_OBSTACLES_H_
#define JAXSPLICE_HOST_OBSTACLES_H_

#include "host/shared_library.h"

namespace jaxsplice::host {

enum class Obstacle {
  kNone,
  kOwnThread,       // has no landing
  kParallelRegion,  // the other threads use this one's stack, and wait for it at barriers
  kInterpreter,
  kLoader,
  kSignalHandler  // it is the signal that ends the process, and not the call
};

// Examines the calling thread, and its frames up to that of its landing.
Obstacle find_obstacle(const void* landing_frame);

// Completes "it happened".
const char* describe(Obstacle obstacle);

// `holds_lock` says whether the calling thread has the GIL, and is a function of Python's own.
void set_interpreter(int (*holds_lock)());
bool is_interpreter(const SharedLibrary& library);

// If the library is a runtime for OpenMP, is_in_parallel_region asks it from now on.
void note_parallel_runtime(const SharedLibrary& library);
bool is_in_parallel_region();

// A private image is one whose code can have been reached only through its kernels.
void note_private_image(const SharedLibrary& library);
bool is_private_image(const void* address);

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_OBSTACLES_H_

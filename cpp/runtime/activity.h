// How a thread tells a profiler what it is doing. Without a profiler, nothing is written.
#ifndef JAXSPLICE_RUNTIME_ACTIVITY_H_
#define JAXSPLICE_RUNTIME_ACTIVITY_H_

#include <stdint.h>

namespace jaxsplice::runtime {

// A thread's activity is one of these two, or else the return address in the generated code that
// has called the runtime: to run a kernel or a callback, or to share a loop among threads.
using Activity = uintptr_t;
inline constexpr Activity kIdle = 0, kInGeneratedCode = 1;

// Returns the calling thread's activity, which other threads read atomically.
using ActivityFinder = Activity* (*)();

// Sets the calling thread's activity for as long as it lives, unless `find` is null.
class Doing {
 public:
  Doing(ActivityFinder find, Activity activity) {
    if (__builtin_expect(find == nullptr, 1)) return;
    current_ = find();
    previous_ = *current_;
    __atomic_store_n(current_, activity, __ATOMIC_RELAXED);
  }
  Doing(ActivityFinder find, const void* return_address)
      : Doing(find, reinterpret_cast<Activity>(return_address)) {}
  Doing(const Doing&) = delete;
  ~Doing() {
    if (current_ != nullptr) __atomic_store_n(current_, previous_, __ATOMIC_RELAXED);
  }

 private:
  Activity* current_ = nullptr;
  Activity previous_ = kIdle;
};

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_ACTIVITY_H_

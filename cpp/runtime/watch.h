// Stopping a loop from outside.
#ifndef JAXSPLICE_RUNTIME_WATCH_H_
#define JAXSPLICE_RUNTIME_WATCH_H_

#include "runtime/execution.h"

namespace jaxsplice::runtime {

// Asks now and then whether a loop should stop. Reading the clock costs as much as a small trip,
// so it is read less often while the trips are short.
class Watch {
 public:
  bool should_stop(Execution& execution) { return --left_ == 0 && look(execution); }

 private:
  static constexpr uint64_t kLookPeriod = 500'000, kAskPeriod = 10'000'000;  // nanoseconds
  static constexpr uint32_t kMaxStride = 4096;

  bool look(Execution& execution) {
    const uint64_t now = execution.executor.nanoseconds();
    if (asked_ == 0) looked_ = asked_ = now;
    stride_ = now - looked_ > kLookPeriod ? 1 : stride_ < kMaxStride ? stride_ * 2 : stride_;
    left_ = stride_;
    looked_ = now;
    if (execution.error.failed_elsewhere()) return true;
    if (now - asked_ < kAskPeriod) return false;
    asked_ = now;
    return execution.executor.interrupted();
  }

  uint32_t left_ = 1, stride_ = 1;
  uint64_t looked_ = 0, asked_ = 0;
};

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_WATCH_H_

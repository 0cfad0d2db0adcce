// Finds out, at short intervals of wall time, where each thread that runs generated code is.
//
// A thread of its own reads the other threads' activities (see runtime/activity.h). A thread that
// is in generated code is sent SIGURG, and its handler notes where it was. No other thread is
// interrupted, so kernels and callbacks run undisturbed. SIGURG is ignored by default, so one that
// comes late does no harm.
#ifndef JAXSPLICE_HOST_SAMPLER_H_
#define JAXSPLICE_HOST_SAMPLER_H_

#include <signal.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "runtime/activity.h"

namespace jaxsplice::host {

// Where one thread was. Both fields are 0 if it did not answer in time.
struct Sample {
  uintptr_t address = 0;  // within its instruction, or within its call of the runtime
  uint32_t place = 0;     // from the innermost Mark on its stack, if it has one
};

// One look at all threads. Idle ones have no sample.
struct Tick {
  double seconds;  // since the tick before
  std::vector<Sample> samples;
};

class Sampler {
 public:
  // Starts to sample the runs that begin from now on. Throws std::runtime_error if another Sampler
  // is at work.
  explicit Sampler(std::chrono::duration<double> period);
  Sampler(const Sampler&) = delete;
  ~Sampler() { stop(); }

  // Returns the ticks so far, or none if it was stopped before.
  std::vector<Tick> stop();

  // Null unless a Sampler is at work.
  static runtime::ActivityFinder activity_finder() {
    return finder_.load(std::memory_order_relaxed);
  }

 private:
  void sample_until_stopped(std::chrono::duration<double> period);

  static inline std::atomic<runtime::ActivityFinder> finder_{nullptr};
  std::atomic<bool> should_stop_{false};
  struct sigaction previous_action_ = {};
  std::vector<Tick> ticks_;
  std::thread thread_;
};

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_SAMPLER_H_

// Finds out by trial whether the short parallel loops of a routine gain from threads.
//
// Cores that share no cache can take longer to pass a time step's arrays between them than one of
// them takes for the whole step. The compiler cannot know that, and on a virtual machine it changes
// from one second to the next. So the time of a window of loops is measured, and now and then as
// many loops are tried the other way. A trial ends as soon as it has lost.
#ifndef JAXSPLICE_RUNTIME_PACER_H_
#define JAXSPLICE_RUNTIME_PACER_H_

#include <stdint.h>

namespace jaxsplice::runtime {

// It lasts from call to call. Times are in nanoseconds.
class Pacer {
 public:
  // A loop that would take so long on one thread gets the others after all.
  static constexpr uint64_t kLongestAlone = 2'000'000;

  void start_call() { loops_in_call_ = 0; }

  // Call this at the start of each parallel loop. It returns whether to run that loop alone.
  bool starts_alone(uint64_t now) {
    const uint64_t since_last = now - last_start_;
    last_start_ = now;
    if (++loops_in_call_ < kUnpacedLoops) return false;
    if (loops_in_call_ > kUnpacedLoops) record(since_last);
    return prefers_alone_ != is_in_trial_;
  }

 private:
  struct Window {
    uint64_t time = 0, loops = 0;
  };

  // A call with fewer parallel loops than this has no time steps.
  static constexpr uint64_t kUnpacedLoops = 8;
  static constexpr uint64_t kWindowTime = 1'000'000, kWindowLoops = 4;
  // A trial wastes at most the time of one window.
  static constexpr uint32_t kFewestBetweenTrials = 2, kMostBetweenTrials = 32;

  void record(uint64_t time) {
    current_.time += time;
    current_.loops += 1;
    if (is_in_trial_) return judge_trial();
    if (current_.time < kWindowTime || current_.loops < kWindowLoops) return;
    rival_ = current_;
    current_ = {};
    is_in_trial_ = ++windows_ >= between_trials_;
  }

  void judge_trial() {
    const bool has_lost = current_.time >= rival_.time - rival_.time / 8;
    if (!has_lost && current_.loops < rival_.loops) return;
    // A win may be luck, so it is soon put to the test.
    between_trials_ = has_lost ? between_trials_ * 4 : kFewestBetweenTrials;
    if (between_trials_ > kMostBetweenTrials) between_trials_ = kMostBetweenTrials;
    if (!has_lost) prefers_alone_ = !prefers_alone_;
    is_in_trial_ = false;
    windows_ = 0;
    current_ = {};
  }

  uint64_t loops_in_call_ = 0, last_start_ = 0;
  Window current_, rival_;
  uint32_t windows_ = 0, between_trials_ = kFewestBetweenTrials;
  bool prefers_alone_ = false, is_in_trial_ = false;
};

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_PACER_H_

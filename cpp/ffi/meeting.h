// Makes a call that fails on one CPU device fail on all of them.
//
// XLA stops only the device that failed. The others go on to their next collective, wait there for
// it, and after 40 s end the process. So where every device makes the same call, none goes on until
// all have run the module, and then all have the same outcome.
//
// A meeting is only a precaution, and to call one off is always safe: each device then keeps its
// own outcome. That is done whenever a device might never come.
#ifndef JAXSPLICE_FFI_MEETING_H_
#define JAXSPLICE_FFI_MEETING_H_

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "host/cpu.h"

namespace jaxsplice::ffi {

struct Failure {
  int code;  // one of XLA's status codes
  std::string message;
};

// A call has succeeded if this is empty.
using Outcome = std::optional<Failure>;

// The devices that make one call in one run of a program. Each enters before it runs the module,
// arrives afterwards, and then waits.
class Meeting {
 public:
  Meeting(const void* site, int64_t run, int64_t devices)
      : site_(site), run_(run), devices_(devices) {}

  // Returns null if the meetings of this run have been called off.
  static std::shared_ptr<Meeting> enter(const void* site, int64_t run, int32_t device,
                                        int64_t devices) {
    Registry& all = registry();
    const std::lock_guard lock(all.mutex);
    all.devices_seen.insert(device);
    // An export may run as a job of several processes, where some devices can never come.
    if (all.has_waited_in_vain && static_cast<int64_t>(all.devices_seen.size()) < devices) {
      call_off_locked(run, {});
    }
    if (is_called_off(run)) return nullptr;
    auto found = std::find_if(all.open.begin(), all.open.end(), [&](const auto& meeting) {
      return meeting->site_ == site && meeting->run_ == run;
    });
    if (found == all.open.end()) {
      found = all.open.insert(found, std::make_shared<Meeting>(site, run, devices));
    }
    ++(*found)->entered_;
    return *found;
  }

  // Ends the meetings of a run in which a device has stopped. Those who wait there fail too.
  static void call_off(int64_t run, const Failure& failure) {
    const std::lock_guard lock(registry().mutex);
    call_off_locked(run, failure);
  }

  void arrive(const Outcome& outcome) {
    const std::lock_guard lock(registry().mutex);
    if (is_closed_) return;
    if (!outcome_) outcome_ = outcome;
    last_arrival_ = Clock::now();
    if (++arrived_ == devices_) close();
  }

  // Waits for as long as the device's own thread may, and returns whether all have succeeded. If
  // not, the caller must give that thread back to XLA, and call wait() on another. A device that
  // has not entered may be in a collective that this one has yet to reach, since XLA runs
  // independent operations in any order.
  bool wait_briefly() {
    static const int cores = host::usable_cores();
    if (devices_ <= cores) {
      for (const auto end = Clock::now() + kSpin; !is_closed_ && Clock::now() < end;) continue;
    }
    if (!is_closed_) {
      std::unique_lock lock(registry().mutex);
      closed_.wait_for(lock, kPatience, [this] { return is_closed_.load(); });
      if (entered_ == devices_) wait_until_closed(lock);
    }
    return is_closed_ && !outcome_;
  }

  // Returns the first failure of any device.
  Outcome wait() {
    std::unique_lock lock(registry().mutex);
    wait_until_closed(lock);
    lock.unlock();
    if (outcome_) {
      std::call_once(settled_, [this] {
        wait_until_idle();
        call_off(run_, *outcome_);
      });
    }
    return outcome_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  // A sleeping thread takes about this long to wake, so it polls first if each device has a core.
  static constexpr auto kSpin = std::chrono::microseconds(50);
  // Beside a wait this long, starting a thread costs little.
  static constexpr auto kPatience = std::chrono::milliseconds(2);
  // After the last arrival, a device that has not entered is taken to have stopped for a reason
  // that is not ours. One that has entered is sure to arrive, unless its code waits for the others.
  static constexpr auto kLongestAbsence = std::chrono::seconds(5);
  static constexpr auto kLongestCall = std::chrono::seconds(60);
  // The process is idle once it has used under a tenth of a core for kIdlePeriod. Other threads may
  // keep it busy, so a failure is held back for kLongestSettling at most.
  static constexpr auto kIdlePeriod = std::chrono::milliseconds(50);
  static constexpr auto kLongestSettling = std::chrono::seconds(2);
  // Far more runs than are ever under way at once.
  static constexpr size_t kRememberedRuns = 64;

  // Its mutex also guards every meeting.
  struct Registry {
    std::mutex mutex;
    std::vector<std::shared_ptr<Meeting>> open;
    std::deque<int64_t> called_off;
    std::set<int32_t> devices_seen;
    bool has_waited_in_vain = false;
  };

  // It is never destroyed, because devices may still be running when the process exits.
  static Registry& registry() {
    static auto* all = new Registry;
    return *all;
  }

  static bool is_called_off(int64_t run) {
    const std::deque<int64_t>& runs = registry().called_off;
    return std::find(runs.begin(), runs.end(), run) != runs.end();
  }

  static void call_off_locked(int64_t run, const Outcome& outcome) {
    if (is_called_off(run)) return;
    Registry& all = registry();
    all.called_off.push_back(run);
    if (all.called_off.size() > kRememberedRuns) all.called_off.pop_front();
    for (const std::shared_ptr<Meeting>& meeting : std::vector(all.open)) {
      if (meeting->run_ != run) continue;
      if (!meeting->outcome_) meeting->outcome_ = outcome;
      meeting->close();
    }
  }

  // XLA skips whatever a device has not begun when its call fails. If that included a collective
  // which does not depend on the call, a device that had begun it would be stranded. So the devices
  // first finish all that they can. XLA does not say when they have, but the process goes quiet.
  static void wait_until_idle() {
    const double idle_seconds = 0.1 * std::chrono::duration<double>(kIdlePeriod).count();
    for (const auto end = Clock::now() + kLongestSettling; Clock::now() < end;) {
      const std::clock_t before = std::clock();
      std::this_thread::sleep_for(kIdlePeriod);
      if (static_cast<double>(std::clock() - before) < idle_seconds * CLOCKS_PER_SEC) return;
    }
  }

  void close() {
    std::vector<std::shared_ptr<Meeting>>& open = registry().open;
    open.erase(std::find_if(open.begin(), open.end(),
                            [this](const auto& meeting) { return meeting.get() == this; }));
    is_closed_ = true;
    closed_.notify_all();
  }

  void wait_until_closed(std::unique_lock<std::mutex>& lock) {
    while (!is_closed_) {
      const auto deadline = last_arrival_ + (entered_ > arrived_ ? kLongestCall : kLongestAbsence);
      if (Clock::now() >= deadline) {
        registry().has_waited_in_vain = true;
        return call_off_locked(run_, outcome_);
      }
      // An arrival wakes nobody, though it can bring the deadline nearer.
      closed_.wait_until(lock, std::min(deadline, Clock::now() + kLongestAbsence));
    }
  }

  const void* const site_;
  const int64_t run_;
  const int64_t devices_;
  int64_t entered_ = 0;
  int64_t arrived_ = 0;
  Clock::time_point last_arrival_;
  Outcome outcome_;  // it does not change once the meeting is closed
  std::atomic<bool> is_closed_{false};
  std::condition_variable closed_;
  std::once_flag settled_;
};

}  // namespace jaxsplice::ffi

#endif  // JAXSPLICE_FFI_MEETING_H_

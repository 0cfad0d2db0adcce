// Keeps a pool's threads at hand from one parallel loop of a call to the next.
//
// Waking a thread takes about 10 microseconds, which is longer than many a time step. So a helper
// that has done its part of one loop polls for the next for a while. Each member has a seat, whose
// share of every loop is the same stretch, so the arrays stay in that core's cache. A member that
// runs out of work takes some from the end of another's share, so nobody waits for an absent one.
#ifndef JAXSPLICE_HOST_TEAM_H_
#define JAXSPLICE_HOST_TEAM_H_

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "runtime/execution.h"

namespace jaxsplice::host {

// Someone else's threads.
class Pool {
 public:
  // Has a thread call work(data) at some time, perhaps after the run has ended. False if none will.
  virtual bool schedule(void (*work)(void*), void* data) = 0;

 protected:
  ~Pool() = default;
};

class Team {
 public:
  // Returns null if there is no memory. The team frees itself once it has been disbanded.
  static Team* form(int members);

  // Covers [0, count) with calls of body, and waits. Only one thread at a time may call it.
  void run(Pool& pool, uint32_t count, runtime::Executor::Range body, void* data);

  // Sends the helpers back to their pool. The caller must not use the team again.
  void disband();

 private:
  // The part of a share that nobody has taken yet.
  struct alignas(8) Share {
    uint32_t begin, end;
  };

  struct alignas(64) Seat {
    std::atomic<Share> share{Share{}};
    std::atomic<bool> is_taken{false};  // whether a helper is polling, or has been asked for
    Team* team = nullptr;
  };

  Team(int members, Seat* seats) : members_(members), seats_(seats) {}

  static void help(void* seat);
  void work(const Seat& own);
  void await_others();
  void leave();

  const int members_;
  const std::unique_ptr<Seat[]> seats_;  // the first is the caller's
  std::atomic<bool> is_disbanded_{false};
  std::atomic<int> users_{1};

  // A member reads the body only after taking some work, since the loop cannot end until then.
  alignas(64) runtime::Executor::Range body_ = nullptr;
  void* data_ = nullptr;
  std::atomic<uint32_t> unfinished_{0};
  std::atomic<bool> is_caller_asleep_{false};

  alignas(64) std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_TEAM_H_

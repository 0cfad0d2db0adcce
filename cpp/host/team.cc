#include "host/team.h"

#include <chrono>
#include <new>
#include <thread>

namespace jaxsplice::host {
namespace {

using Clock = std::chrono::steady_clock;

// After so long without work, being woken again adds only a twentieth to the time.
constexpr auto kPatience = std::chrono::microseconds(200);
constexpr int kPollsPerClockReading = 64;

// Polls until the condition holds, and returns whether it did so in time.
template <class Condition>
bool poll(Condition holds) {
  for (Clock::time_point deadline;;) {
    for (int i = 0; i < kPollsPerClockReading; ++i) {
      if (holds()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    const Clock::time_point now = Clock::now();
    if (deadline == Clock::time_point()) deadline = now + kPatience;
    if (now >= deadline) return false;
    std::this_thread::yield();  // The thread that we wait for may need this very core.
  }
}

}  // namespace

Team* Team::form(int members) {
  std::unique_ptr<Seat[]> seats(new (std::nothrow) Seat[static_cast<size_t>(members)]);
  Team* team = seats ? new (std::nothrow) Team(members, seats.get()) : nullptr;
  if (team == nullptr) return nullptr;
  for (Seat* seat = seats.release(); members-- > 0; ++seat) seat->team = team;
  return team;
}

void Team::run(Pool& pool, uint32_t count, runtime::Executor::Range body, void* data) {
  body_ = body;
  data_ = data;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto members = static_cast<uint64_t>(members_);
  const auto start = [&](uint64_t k) {
    return static_cast<uint32_t>((k * count + members - 1) / members);
  };
  for (uint64_t k = members; k-- > 0;) {
    Seat& seat = seats_[k];
    const Share share = {start(k), start(k + 1)};
    if (share.begin == share.end) continue;
    seat.share.store(share);
    if (k == 0 || seat.is_taken.load() || seat.is_taken.exchange(true)) continue;
    users_.fetch_add(1, std::memory_order_relaxed);
    if (!pool.schedule(help, &seat)) users_.fetch_sub(1, std::memory_order_relaxed);
  }
  work(seats_[0]);
  await_others();
}

void Team::disband() {
  is_disbanded_.store(true, std::memory_order_relaxed);
  leave();
}

void Team::help(void* raw) {
  Seat& seat = *static_cast<Seat*>(raw);
  Team& team = *seat.team;
  const auto is_wanted = [&] {
    const Share share = seat.share.load();
    return share.begin < share.end;
  };
  const auto is_disbanded = [&] { return team.is_disbanded_.load(std::memory_order_relaxed); };
  do {
    do {
      team.work(seat);
    } while (poll([&] { return is_wanted() || is_disbanded(); }) && !is_disbanded());
    // A loop that starts just now may have found the seat taken, and so has asked for no helper.
    seat.is_taken.store(false);
  } while (is_wanted() && !seat.is_taken.exchange(true));
  team.leave();
}

// Takes a third of what is left of a share at a time, which is few steps and still evens out well.
void Team::work(const Seat& own) {
  const auto first = static_cast<int>(&own - seats_.get());
  for (int k = 0; k < members_; ++k) {
    std::atomic<Share>& share = seats_[static_cast<size_t>((first + k) % members_)].share;
    uint32_t done = 0;
    for (Share left = share.load(); left.begin < left.end;) {
      const uint32_t length = (left.end - left.begin + 2) / 3;
      const uint32_t begin = k == 0 ? left.begin : left.end - length;
      const Share rest = k == 0 ? Share{begin + length, left.end} : Share{left.begin, begin};
      if (!share.compare_exchange_weak(left, rest)) continue;
      body_(data_, begin, begin + length);
      done += length;
      left = rest;
    }
    if (done == 0 || unfinished_.fetch_sub(done) != done) continue;
    if (is_caller_asleep_.load()) {
      const std::lock_guard lock(mutex_);
      finished_.notify_one();
    }
    return;
  }
}

void Team::await_others() {
  const auto is_finished = [this] { return unfinished_.load() == 0; };
  if (poll(is_finished)) return;
  std::unique_lock lock(mutex_);
  is_caller_asleep_.store(true);
  finished_.wait(lock, is_finished);
  is_caller_asleep_.store(false, std::memory_order_relaxed);
}

void Team::leave() {
  if (users_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
}

}  // namespace jaxsplice::host

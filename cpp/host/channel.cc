#include "host/channel.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "host/pool_executor.h"

namespace jaxsplice::host {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Putting a thread to sleep and waking it costs many sends, so a waiter polls for a moment first.
constexpr Seconds kPolling{20e-6};
constexpr Seconds kInterruptPeriod{0.05};

size_t words_for(const runtime::Array& array) { return array.rank + (array.bytes() + 7) / 8; }

}  // namespace

Item::Item(const std::string* structure, const std::vector<runtime::Array>& arrays,
           runtime::Executor& executor)
    : structure_(structure), arrays_(arrays) {
  size_t words = 0;
  for (const runtime::Array& array : arrays) words += words_for(array);
  memory_.reset(new int64_t[words]);
  int64_t* next = memory_.get();
  for (runtime::Array& array : arrays_) {
    std::copy_n(array.dims, array.rank, next);
    copy_bytes(executor, next + array.rank, array.data, array.bytes());
    array.dims = next;
    array.data = next + array.rank;
    next += words_for(array);
  }
}

const std::string* Channel::intern(const std::string& structure) {
  const std::lock_guard lock(mutex_);
  return &*structures_.insert(structure).first;
}

template <class Ready>
Channel::Status Channel::wait(std::unique_lock<std::mutex>& lock, std::condition_variable& signal,
                              Ready over, const Patience& patience) {
  if (over()) return Status::kDone;
  if (patience.seconds == 0.0) return Status::kTimedOut;
  const auto start = Clock::now();
  lock.unlock();
  while (!over() && Clock::now() - start < kPolling) std::this_thread::yield();
  lock.lock();
  for (bool asked = false; !over();) {
    const Seconds left =
        Seconds(patience.seconds.value_or(HUGE_VAL)) - Seconds(Clock::now() - start);
    if (left.count() <= 0) return Status::kTimedOut;
    const bool woken = signal.wait_for(lock, std::min(left, kInterruptPeriod), over);
    // After a long wait it asks once more, so as not to take an item that is meant for a retry.
    if (!patience.interrupted || (woken && !asked)) continue;
    asked = true;
    lock.unlock();
    if (patience.interrupted()) return Status::kInterrupted;
    lock.lock();
  }
  return Status::kDone;
}

size_t Channel::size() {
  const std::lock_guard lock(mutex_);
  return size_ + awaited_;
}

bool Channel::promise() {
  const std::lock_guard lock(mutex_);
  if (!closed_) ++awaited_;
  return !closed_;
}

void Channel::withdraw() {
  const std::lock_guard lock(mutex_);
  if (kept_ > 0) {
    --kept_;
  } else if (--awaited_ == 0) {
    stalled_ = Status::kDone;
    has_item_.notify_all();
  }
}

Channel::Status Channel::put(Item& item, const Patience& patience, bool is_sent) {
  std::unique_lock lock(mutex_);
  const auto over = [this] { return size_ < capacity_ || closed_; };
  if (is_sent && stalled_ != Status::kDone) return stalled_;
  const Status status = wait(lock, has_room_, over, patience);
  const bool was_promised = is_sent && awaited_ > 0;
  if (was_promised) stalled_ = status;
  if (status != Status::kDone) return status;
  if (closed_ && !was_promised) return Status::kClosed;
  if (was_promised) {
    --awaited_;
    ++kept_;
  }
  items_.push_back(std::move(item));
  size_ = items_.size();
  lock.unlock();
  closed_ ? has_item_.notify_all() : has_item_.notify_one();
  return Status::kDone;
}

Channel::Status Channel::take(const std::function<bool(Item&)>& accept, const Patience& patience) {
  std::unique_lock lock(mutex_);
  const auto over = [this] { return size_ > 0 || (closed_ && awaited_ == 0); };
  const Status status = wait(lock, has_item_, over, patience);
  if (status != Status::kDone) return status;
  if (items_.empty()) return Status::kClosed;
  if (!accept(items_.front())) {
    has_item_.notify_one();
    return Status::kRefused;
  }
  items_.pop_front();
  size_ = items_.size();
  lock.unlock();
  has_room_.notify_one();
  return Status::kDone;
}

void Channel::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  has_room_.notify_all();
  has_item_.notify_all();
}

}  // namespace jaxsplice::host

#include "host/pool_executor.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>

#include "host/landing.h"
#include "host/signals.h"
#include "host/spare_memory.h"

namespace jaxsplice::host {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kHesitation = std::chrono::microseconds(300);
// A sleeping caller takes about this long to wake, so it polls for as long first.
constexpr auto kPatience = std::chrono::microseconds(50);

// Recursive, since serial code may call back into Python, and that may destroy a state.
std::recursive_mutex& serial_mutex() {
  static auto* mutex = new std::recursive_mutex;
  return *mutex;
}

// Shared by the caller and its helpers. A helper that starts late finds no task left, and touches
// nothing but this.
class Job {
 public:
  Job(int64_t count, runtime::Executor::Task task, void* data, int users, bool hesitate)
      : count_(count), task_(task), data_(data), hesitate_(hesitate), left_(count), users_(users) {}

  static void help(void* raw) {
    auto* job = static_cast<Job*>(raw);
    if (job->hesitate_ && job->next_.load(std::memory_order_relaxed) < job->count_) {
      std::this_thread::sleep_for(kHesitation);
    }
    job->work();
    job->leave();
  }

  void work() {
    int64_t done = 0;
    for (int64_t i; (i = next_.fetch_add(1, std::memory_order_relaxed)) < count_; ++done) {
      task_(data_, i);
    }
    if (done > 0 && left_.fetch_sub(done, std::memory_order_acq_rel) == done) {
      const std::lock_guard lock(mutex_);
      finished_.notify_one();
    }
  }

  void wait() {
    const auto finished = [this] { return left_.load(std::memory_order_acquire) == 0; };
    for (const auto start = Clock::now(); Clock::now() - start < kPatience;) {
      if (finished()) return;
    }
    std::unique_lock lock(mutex_);
    finished_.wait(lock, finished);
  }

  void leave() {
    if (users_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
  }

 private:
  const int64_t count_;
  const runtime::Executor::Task task_;
  void* const data_;
  const bool hesitate_;
  std::atomic<int64_t> next_{0};
  std::atomic<int64_t> left_;
  std::atomic<int> users_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

void PoolExecutor::run_tasks(int64_t count, Task task, void* data, bool hesitate) {
  const auto helpers = static_cast<int>(std::min<int64_t>(count, num_threads()) - 1);
  Job* job =
      helpers > 0 ? new (std::nothrow) Job(count, task, data, helpers + 1, hesitate) : nullptr;
  if (job == nullptr) {
    for (int64_t i = 0; i < count; ++i) task(data, i);
    return;
  }
  for (int i = 0; i < helpers; ++i) {
    if (!schedule(Job::help, job)) job->leave();
  }
  finish(job);
}

void PoolExecutor::run_ranges(int64_t count, Range body, void* data) {
  // A loop inside or beside the team's asks the pool for whatever threads it has left.
  if (is_team_busy_.exchange(true, std::memory_order_acquire)) {
    return Executor::run_ranges(count, body, data);
  }
  if (team_ == nullptr) team_ = Team::form(num_threads());
  if (team_ == nullptr) {
    body(data, 0, count);
  } else {
    team_->run(*this, static_cast<uint32_t>(count), body, data);
  }
  is_team_busy_.store(false, std::memory_order_release);
}

void* PoolExecutor::start(Task task, void* data) {
  Job* job = new (std::nothrow) Job(1, task, data, /*users=*/2, /*hesitate=*/false);
  if (job == nullptr || schedule(Job::help, job)) return job;
  delete job;
  return nullptr;
}

void PoolExecutor::finish(void* handle) {
  auto* job = static_cast<Job*>(handle);
  job->work();
  job->wait();
  job->leave();
}

bool PoolExecutor::interrupted() {
  const InterruptPolicy policy = interrupt_policy();
  if (policy == nullptr) return false;
  const uint32_t count = count_interrupts();
  int64_t earlier = -1;
  if (earlier_interrupts_.compare_exchange_strong(earlier, count)) earlier = count;
  return policy(count - static_cast<uint32_t>(earlier));
}

void PoolExecutor::run_foreign(jaxsplice_context* context, void (*body)(void*), void* data) {
  Landing::run(context, Way::kThrow, body, data);
}

uint64_t PoolExecutor::nanoseconds() {
  return static_cast<uint64_t>(std::chrono::nanoseconds(Clock::now().time_since_epoch()).count());
}

void PoolExecutor::lock_serial() { serial_mutex().lock(); }

void PoolExecutor::unlock_serial() { serial_mutex().unlock(); }

void* PoolExecutor::allocate(size_t bytes) { return SpareMemory::of_process().allocate(bytes); }

void PoolExecutor::release(void* memory) { SpareMemory::of_process().release(memory); }

void copy_bytes(runtime::Executor& executor, void* to, const void* from, size_t bytes) {
  static constexpr size_t kPiece = size_t{2} << 20;  // a huge page, so that two threads fault apart
  if (bytes < 2 * kPiece) {
    if (bytes != 0) std::memcpy(to, from, bytes);
    return;
  }
  struct Copy {
    char* to;
    const char* from;
    size_t bytes;
  } copy = {static_cast<char*>(to), static_cast<const char*>(from), bytes};
  const auto task = [](void* raw, int64_t i) {
    const Copy& whole = *static_cast<Copy*>(raw);
    const size_t start = static_cast<size_t>(i) * kPiece;
    std::memcpy(whole.to + start, whole.from + start, std::min(kPiece, whole.bytes - start));
  };
  executor.run_tasks(static_cast<int64_t>((bytes + kPiece - 1) / kPiece), task, &copy, false);
}

}  // namespace jaxsplice::host

#include "host/sampler.h"

#include <pthread.h>
#include <ucontext.h>
#include <unistd.h>

#include <deque>
#include <mutex>
#include <random>
#include <stdexcept>
#include <utility>

#include "jaxsplice/detail/mark.h"

namespace jaxsplice::host {
namespace {

using runtime::Activity;

// What the sampler knows of one thread. It fills cache lines of its own, as `activity` may change
// millions of times a second.
struct alignas(64) Slot {
  Activity activity = runtime::kIdle;
  std::atomic<bool> is_asked{false};  // while this is true, `answer` belongs to the signal handler
  Sample answer;
  uintptr_t stack_start = 0, stack_end = 0;
  // The registry's mutex guards the rest.
  bool is_taken = false;
  pthread_t thread = {};
  // The samples that are waiting for `answer`, each as its tick and its index in that tick. There
  // are several if the thread has had no core in the meantime.
  std::vector<std::pair<size_t, size_t>> waiting;
};

struct Registry {
  std::mutex mutex;
  std::deque<Slot> slots;  // never freed, since a signal carries the address of one
};

// Leaked, because XLA's threads may outlive static destructors.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

// Holds a slot until its thread ends.
class Lease {
 public:
  Lease() {
    const std::lock_guard lock(registry().mutex);
    for (Slot& slot : registry().slots) {
      if (!slot.is_taken) slot_ = &slot;
    }
    if (slot_ == nullptr) slot_ = &registry().slots.emplace_back();
    slot_->is_taken = true;
    slot_->thread = pthread_self();
    void* start = nullptr;
    size_t size = 0;
    if (pthread_attr_t attributes; pthread_getattr_np(pthread_self(), &attributes) == 0) {
      pthread_attr_getstack(&attributes, &start, &size);
      pthread_attr_destroy(&attributes);
    }
    slot_->stack_start = reinterpret_cast<uintptr_t>(start);
    slot_->stack_end = slot_->stack_start + size;
  }
  ~Lease() {
    const std::lock_guard lock(registry().mutex);
    slot_->is_taken = false;
    slot_->is_asked = false;
    slot_->waiting.clear();
  }

  Activity* activity() const { return &slot_->activity; }

 private:
  Slot* slot_ = nullptr;
};

Activity* own_activity() {
  thread_local const Lease lease;
  return lease.activity();
}

uintptr_t interrupted_address(const ucontext_t& context) {
#ifdef __aarch64__
  return context.uc_mcontext.pc;
#else
  return static_cast<uintptr_t>(context.uc_mcontext.gregs[REG_RIP]);
#endif
}

// Returns the place in the first Mark above this function's frame, or 0 if there is none.
__attribute__((no_sanitize("address", "thread"))) uint32_t innermost_place(const Slot& slot) {
  using detail::Mark;
  uintptr_t address = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  if (address < slot.stack_start) return 0;
  for (; address + sizeof(Mark) <= slot.stack_end; address += alignof(Mark)) {
    const Mark& mark = *reinterpret_cast<const Mark*>(address);
    if (mark.magic[0] == Mark::kMagic[0] && mark.magic[1] == Mark::kMagic[1]) return mark.place;
  }
  return 0;
}

void on_signal(int, siginfo_t* info, void* context) {
  if (info->si_code != SI_QUEUE || info->si_pid != getpid()) return;
  Slot& slot = *static_cast<Slot*>(info->si_value.sival_ptr);
  // The thread may have left generated code since it was asked.
  const Activity activity = __atomic_load_n(&slot.activity, __ATOMIC_RELAXED);
  if (activity == runtime::kInGeneratedCode) {
    slot.answer = {interrupted_address(*static_cast<ucontext_t*>(context)), innermost_place(slot)};
  } else {
    slot.answer = {activity == runtime::kIdle ? 0 : activity - 1};
  }
  slot.is_asked.store(false, std::memory_order_release);
}

// Gives the thread's answer, if it has come, to the samples that are waiting for it.
void collect_answer(Slot& slot, std::vector<Tick>& ticks) {
  if (slot.is_asked.load(std::memory_order_acquire)) return;
  for (const auto& [tick, index] : std::exchange(slot.waiting, {})) {
    ticks[tick].samples[index] = slot.answer;
  }
}

// Adds the thread's sample to the last tick.
void take_sample(Slot& slot, std::vector<Tick>& ticks) {
  const Activity activity = __atomic_load_n(&slot.activity, __ATOMIC_RELAXED);
  std::vector<Sample>& samples = ticks.back().samples;
  if (activity == runtime::kIdle) return;
  // A return address is just after its call, and may belong to the next line.
  if (activity != runtime::kInGeneratedCode) return samples.push_back({activity - 1});
  if (slot.waiting.empty()) {
    slot.is_asked = true;
    sigval value = {};
    value.sival_ptr = &slot;
    if (pthread_sigqueue(slot.thread, SIGURG, value) != 0) return;
  }
  slot.waiting.emplace_back(ticks.size() - 1, samples.size());
  samples.emplace_back();
}

}  // namespace

Sampler::Sampler(std::chrono::duration<double> period) {
  runtime::ActivityFinder none = nullptr;
  if (!finder_.compare_exchange_strong(none, own_activity)) {
    throw std::runtime_error("another js.profile is running. Take one profile at a time");
  }
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGURG, &action, &previous_action_);
  try {
    thread_ = std::thread(&Sampler::sample_until_stopped, this, period);
  } catch (...) {
    sigaction(SIGURG, &previous_action_, nullptr);
    finder_ = nullptr;
    throw;
  }
}

std::vector<Tick> Sampler::stop() {
  if (!thread_.joinable()) return {};
  should_stop_ = true;
  thread_.join();
  const std::lock_guard lock(registry().mutex);
  for (Slot& slot : registry().slots) {
    collect_answer(slot, ticks_);
    slot.waiting.clear();
  }
  sigaction(SIGURG, &previous_action_, nullptr);
  finder_ = nullptr;
  return std::move(ticks_);
}

void Sampler::sample_until_stopped(std::chrono::duration<double> period) {
  // A fixed period could keep in step with a loop, and always find it at the same place.
  std::minstd_rand random;
  std::uniform_real_distribution<double> jitter(0.5, 1.5);
  auto last = std::chrono::steady_clock::now();
  while (true) {
    std::this_thread::sleep_for(period * jitter(random));
    if (should_stop_) return;
    const std::lock_guard lock(registry().mutex);
    const auto now = std::chrono::steady_clock::now();
    ticks_.push_back({std::chrono::duration<double>(now - std::exchange(last, now)).count(), {}});
    for (Slot& slot : registry().slots) {
      collect_answer(slot, ticks_);
      if (slot.is_taken) take_sample(slot, ticks_);
    }
  }
}

}  // namespace jaxsplice::host

#include "host/landing.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <exception>
#include <mutex>
#include <set>

#include "host/fortran_memory.h"
#include "host/obstacles.h"

namespace jaxsplice::host {
namespace {

struct ThreadState {
  std::atomic<Landing*> innermost{nullptr};  // other threads only compare it with null
  bool is_listed = false;
};
thread_local ThreadState this_thread;

// The threads that have ever made a call. Leaked, because they may outlive static destructors.
struct Callers {
  std::mutex mutex;
  std::set<const ThreadState*> threads;
};

Callers& callers() {
  static auto* instance = new Callers;
  return *instance;
}

struct Listing {
  Listing() {
    const std::lock_guard lock(callers().mutex);
    callers().threads.insert(&this_thread);
  }
  ~Listing() {
    const std::lock_guard lock(callers().mutex);
    callers().threads.erase(&this_thread);
  }
};

__attribute__((cold, noinline)) void list_this_thread() {
  this_thread.is_listed = true;
  thread_local const Listing listing;
}

bool is_any_thread_in_a_call() {
  const std::lock_guard lock(callers().mutex);
  const auto& threads = callers().threads;
  return std::any_of(threads.begin(), threads.end(),
                     [](const ThreadState* thread) { return thread->innermost != nullptr; });
}

// For a thread that is in no call itself.
bool works_for_a_call(const void* caller) {
  return is_private_image(caller) || (is_in_parallel_region() && is_any_thread_in_a_call());
}

// A child that foreign code has forked means its exit.
bool is_forked_child = false;
[[maybe_unused]] const int forget_landings = pthread_atfork(nullptr, nullptr, [] {
  this_thread.innermost = nullptr;
  is_forked_child = true;
});

// The extension has a C++ library of its own, and each library counts the exceptions in flight. So
// the one that kernels catch with must also throw. This returns if the process has no such library.
void throw_as_kernels_do(const char* message) {
  void* const library = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return;
  void* const throw_runtime_error = dlsym(library, "_ZSt21__throw_runtime_errorPKc");
  dlclose(library);
  if (throw_runtime_error) reinterpret_cast<void (*)(const char*)>(throw_runtime_error)(message);
}

}  // namespace

Landing::Landing(jaxsplice_context* context, Way way)
    : context_(context), innermost_(this_thread.innermost), outer_(innermost_), way_(way) {
  if (!this_thread.is_listed) list_this_thread();
  innermost_.store(this, std::memory_order_relaxed);
}

Landing::~Landing() { innermost_.store(outer_, std::memory_order_relaxed); }

Landing* Landing::current() { return this_thread.innermost.load(std::memory_order_relaxed); }

void Landing::run(jaxsplice_context* context, Way way, void (*body)(void*), void* data) {
  Landing landing(context, way);
  try {
    landing.enter(body, data);
  } catch (const std::exception& error) {  // the kernel was built without a handler of its own
    context->fail(context, error.what());
  }
  if (landing.deepest_frame_ != nullptr) landing.clean_up();
}

// A jump may spoil the variables of the function that it returns to, so this one has none.
__attribute__((noinline)) void Landing::enter(void (*body)(void*), void* data) {
  frame_ = __builtin_frame_address(0);
  if (sigsetjmp(jump_, /*savemask=*/0) == 0) body(data);
}

bool Landing::hold(const Held& held) {
  if (num_held_ == kMaxHeld) return false;
  held_[num_held_++] = held;
  return true;
}

void* Landing::drop(const void* key) {
  for (int i = num_held_; i-- > 0;) {
    if (held_[i].key != key) continue;
    void* const object = held_[i].object;
    std::copy(held_ + i + 1, held_ + num_held_--, held_ + i);
    return object;
  }
  return outer_ != nullptr ? outer_->drop(key) : nullptr;
}

uint64_t Landing::number() {
  static std::atomic<uint64_t> count{0};
  if (number_ == 0) number_ = count.fetch_add(1, std::memory_order_relaxed) + 1;
  return number_;
}

void Landing::leave(Way way, const char* message) {
  // An exception that meets a noexcept function ends in abort, which would hide the first cause.
  const bool follows_throw = deepest_frame_ != nullptr && way == Way::kJump;
  if (!follows_throw) std::snprintf(message_, sizeof message_, "%s", message);
  deepest_frame_ = __builtin_frame_address(0);
  for (int i = num_held_; i-- > 0;) {
    const Held held = held_[i];
    if (held.needs_its_frames) held.release(drop(held.key));
  }
  if (way == Way::kThrow && way_ == Way::kThrow) throw_as_kernels_do(message_);
  context_->fail(context_, message_);
  siglongjmp(jump_, 1);
}

void Landing::clean_up() {
  float_mode_.restore();
  while (num_held_ > 0) {
    const Held held = held_[--num_held_];
    const bool died_with_its_frame = held.key >= deepest_frame_ && held.key < frame_;
    if (!died_with_its_frame) held.release(held.object);
  }
  if (number_ != 0) free_abandoned_blocks(number_);
}

bool leave_call(Way way, const void* caller, const char* format, ...) {
  Landing* const landing = Landing::current();
  if (landing == nullptr && (is_forked_child || !works_for_a_call(caller))) return false;
  const Obstacle obstacle = landing ? find_obstacle(landing->frame_) : Obstacle::kOwnThread;
  if (obstacle == Obstacle::kSignalHandler) return false;

  char message[sizeof landing->message_];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  if (obstacle == Obstacle::kNone) landing->leave(way, message);
  std::fprintf(stderr, "jaxsplice: %s. That ends the process, because it happened %s.\n", message,
               describe(obstacle));
  return true;
}

}  // namespace jaxsplice::host

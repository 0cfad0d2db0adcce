#include "host/landing.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <exception>

#include "host/fortran_memory.h"
#include "host/obstacles.h"

namespace jaxsplice::host {
namespace {

thread_local Landing* innermost = nullptr;

// A child that foreign code has forked means its exit.
bool is_forked_child = false;
[[maybe_unused]] const int forget_landings = pthread_atfork(nullptr, nullptr, [] {
  innermost = nullptr;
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
    : context_(context), outer_(innermost), way_(way) {
  innermost = this;
}

Landing::~Landing() { innermost = outer_; }

Landing* Landing::current() { return innermost; }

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
    const bool died_with_its_frame = held.key >= deepest_frame_ && held.key < this;
    if (!died_with_its_frame) held.release(held.object);
  }
  if (number_ != 0) free_abandoned_blocks(number_);
}

bool leave_call(Way way, const void* caller, const char* format, ...) {
  Landing* const landing = innermost;
  if (landing == nullptr && (is_forked_child || !is_private_image(caller))) return false;
  const Obstacle obstacle = landing ? find_obstacle(landing) : Obstacle::kOwnThread;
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

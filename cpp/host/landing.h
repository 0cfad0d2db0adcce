// Where a thread goes when foreign code would end the process, so that only its call fails.
//
// The runtime runs every kernel inside a landing. The hooks of hooks.h take the place of exit,
// abort, STOP and the like, and leave for the thread's innermost landing.
#ifndef JAXSPLICE_HOST_LANDING_H_
#define JAXSPLICE_HOST_LANDING_H_

#include <setjmp.h>

#include <atomic>

#include "host/cpu.h"
#include "jaxsplice/abi.h"

namespace jaxsplice::host {

enum class Way {
  // Drops the frames in between. Compilers take it that exit and abort never throw, so the tables
  // of their callers could send an exception to a destructor that does not belong to that place.
  kJump,
  // Throws std::runtime_error, so that C++ frames in between are destroyed.
  kThrow
};

// Fails the call that this thread is in, with a message in the format of printf. `caller` is an
// address in the code that wants the process to end.
//
// It returns only if there is no such call, or no safe way to leave it, and the process must then
// end. The result is true if that is a kernel's doing. The reason has then been printed, and the
// exit status should not be 0.
__attribute__((format(printf, 3, 4))) bool leave_call(Way way, const void* caller,
                                                      const char* format, ...);

class Landing {
 public:
  // Something that the code has taken, and would have given back had it gone on.
  struct Held {
    const void* key;
    void (*release)(void* object);
    void* object;
    bool needs_its_frames;  // and so is released before they are left, and not after
  };

  // Calls body(data). With Way::kJump, no hook throws to this landing.
  static void run(jaxsplice_context* context, Way way, void (*body)(void*), void* data);
  // Null if the calling thread is in none.
  static Landing* current();

  // Returns false if too much is held already.
  bool hold(const Held& held);
  // Forgets what was last held under `key`, here or in a landing further out, and returns its
  // object. Null if there is none.
  void* drop(const void* key);

  // Returns a number that no other landing has, and that is not 0.
  uint64_t number();

 private:
  friend bool leave_call(Way, const void*, const char*, ...);

  static constexpr int kMaxHeld = 32;

  Landing(jaxsplice_context* context, Way way);
  Landing(const Landing&) = delete;
  ~Landing();

  void enter(void (*body)(void*), void* data);
  [[noreturn]] void leave(Way way, const char* message);
  void clean_up();

  // Only these first members are set for every call.
  jaxsplice_context* const context_;
  std::atomic<Landing*>& innermost_;  // the thread's, which is slow to look up
  Landing* const outer_;
  const Way way_;
  const FloatMode float_mode_;
  int num_held_ = 0;
  uint64_t number_ = 0;
  const void* frame_ = nullptr;          // all of the foreign code's frames lie below this
  const void* deepest_frame_ = nullptr;  // of the code that was left; null if none was

  sigjmp_buf jump_;
  Held held_[kMaxHeld];
  char message_[1024];
};

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_LANDING_H_

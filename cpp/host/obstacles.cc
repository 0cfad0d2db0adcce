#include "host/obstacles.h"

#include <dlfcn.h>
#include <sys/auxv.h>
#include <unwind.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

namespace jaxsplice::host {
namespace {

std::atomic<int (*)()> interpreter_holds_lock{nullptr};

struct Noted {
  std::mutex mutex;
  std::set<int (*)()> parallel_levels;  // omp_get_level of each runtime
  std::vector<SharedLibrary> private_images;
};

// Leaked, because the hooks are still called while the process ends.
Noted& noted() {
  static auto* instance = new Noted;
  return *instance;
}

struct Walk {
  uintptr_t landing;
  const void* interpreter_base;
  Obstacle found;
};

Obstacle obstacle_at(const void* code, const Walk& walk) {
  Dl_info library;
  if (dladdr(code, &library) == 0) return Obstacle::kNone;
  if (library.dli_fbase == walk.interpreter_base) return Obstacle::kInterpreter;
  if (library.dli_fbase == reinterpret_cast<void*>(getauxval(AT_BASE))) return Obstacle::kLoader;
  return std::strstr(library.dli_fname, "/libtbb") ? Obstacle::kParallelRegion : Obstacle::kNone;
}

_Unwind_Reason_Code visit_frame(_Unwind_Context* frame, void* raw) {
  Walk& walk = *static_cast<Walk*>(raw);
  int was_interrupted = 0;
  const uintptr_t next_instruction = _Unwind_GetIPInfo(frame, &was_interrupted);
  if (_Unwind_GetCFA(frame) > walk.landing) return _URC_END_OF_STACK;
  walk.found = was_interrupted ? Obstacle::kSignalHandler
                               : obstacle_at(reinterpret_cast<void*>(next_instruction - 1), walk);
  return walk.found == Obstacle::kNone ? _URC_NO_REASON : _URC_END_OF_STACK;
}

}  // namespace

bool is_in_parallel_region() {
  const std::lock_guard lock(noted().mutex);
  const auto& levels = noted().parallel_levels;
  return std::any_of(levels.begin(), levels.end(), [](int (*level)()) { return level() > 0; });
}

Obstacle find_obstacle(const void* landing_frame) {
  int (*const holds_lock)() = interpreter_holds_lock;
  Dl_info interpreter = {};
  if (holds_lock != nullptr) dladdr(reinterpret_cast<void*>(holds_lock), &interpreter);
  Walk walk = {reinterpret_cast<uintptr_t>(landing_frame), interpreter.dli_fbase, Obstacle::kNone};
  _Unwind_Backtrace(visit_frame, &walk);
  if (walk.found != Obstacle::kNone) return walk.found;
  if (holds_lock != nullptr && holds_lock()) return Obstacle::kInterpreter;
  return is_in_parallel_region() ? Obstacle::kParallelRegion : Obstacle::kNone;
}

const char* describe(Obstacle obstacle) {
  switch (obstacle) {
    case Obstacle::kOwnThread:
      return "outside any call, as on a thread of OpenMP's or one that the kernel started";
    case Obstacle::kParallelRegion: return "inside a parallel region of OpenMP or TBB";
    case Obstacle::kInterpreter: return "in code that had entered Python";
    case Obstacle::kLoader: return "while a library was being loaded";
    default: return "in a signal handler";
  }
}

void set_interpreter(int (*holds_lock)()) { interpreter_holds_lock = holds_lock; }

bool is_interpreter(const SharedLibrary& library) {
  return library.holds(reinterpret_cast<void*>(interpreter_holds_lock.load()));
}

void note_parallel_runtime(const SharedLibrary& library) {
  void* const level = library.find("omp_get_level");
  if (!library.holds(level)) return;
  library.keep_loaded();
  const std::lock_guard lock(noted().mutex);
  noted().parallel_levels.insert(reinterpret_cast<int (*)()>(level));
}

void note_private_image(const SharedLibrary& library) {
  const std::lock_guard lock(noted().mutex);
  noted().private_images.push_back(library);
}

bool is_private_image(const void* address) {
  const std::lock_guard lock(noted().mutex);
  const auto& images = noted().private_images;
  return std::any_of(images.begin(), images.end(),
                     [&](const SharedLibrary& image) { return image.holds(address); });
}

}  // namespace jaxsplice::host

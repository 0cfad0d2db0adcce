// The runtime's side of jaxsplice_context.
#ifndef JAXSPLICE_RUNTIME_KERNEL_CONTEXT_H_
#define JAXSPLICE_RUNTIME_KERNEL_CONTEXT_H_

#include "jaxsplice/abi.h"
#include "runtime/execution.h"
#include "runtime/pacer.h"

namespace jaxsplice::runtime {

struct KernelCall;

// What the threads of one kernel call share.
struct KernelRun {
  const char* name;
  Execution& execution;
  const KernelCall* call = nullptr;
  bool is_routine = false;    // generated code, which may call the runtime's own thunks
  bool threads_busy = false;  // the batch already has work for every thread
  uint32_t failed = 0;        // atomic
  Pacer* pacer = nullptr;     // atomic; null while a parallel loop has taken it

  // A profiler follows generated code only. All that a kernel does counts for the call of it.
  ActivityFinder activity() const { return is_routine ? execution.executor.activity : nullptr; }
};

// Holds the lock of serial kernels, if it is wanted.
class SerialGuard {
 public:
  SerialGuard(Executor& executor, bool wanted) : executor_(wanted ? &executor : nullptr) {
    if (executor_ != nullptr) executor_->lock_serial();
  }
  SerialGuard(const SerialGuard&) = delete;
  ~SerialGuard() {
    if (executor_ != nullptr) executor_->unlock_serial();
  }

 private:
  Executor* executor_;
};

// Serves one thread's part of a batch.
class KernelContext : public jaxsplice_context {
 public:
  explicit KernelContext(KernelRun& run)
      : jaxsplice_context{sizeof(jaxsplice_context), 0,          nullptr,          on_fail,
                          on_parallel_for,           on_scratch, on_reset_scratch, nullptr},
        run_(run) {}
  KernelContext(const KernelContext&) = delete;
  ~KernelContext() {
    if (blocks_ != nullptr) release_blocks();
  }

  // Calls body(), which runs the kernel's code, and must itself hold nothing with a destructor.
  template <class Body>
  void run_foreign(Body body) {
    const auto call_body = [](void* raw) { (*static_cast<Body*>(raw))(); };
    run_.execution.executor.run_foreign(this, call_body, &body);
  }

  // For a loop of our own that serves several overloads.
  const KernelCall& call() const { return *run_.call; }

 private:
  struct Block;

  static void on_fail(jaxsplice_context* self, const char* message);
  static void on_parallel_for(jaxsplice_context* self, int64_t count,
                              void (*body)(void*, int64_t, int64_t), void* data);
  static void* on_scratch(jaxsplice_context* self, size_t bytes);
  static void on_reset_scratch(jaxsplice_context* self);

  void run_range(void (*body)(void*, int64_t, int64_t), void* data, int64_t begin, int64_t end);
  Block* take_block(size_t bytes);
  void release_blocks();

  KernelRun& run_;
  Block* blocks_ = nullptr;
  bool locked_ = false;  // atomic; guards blocks_
};

// [0, count) cut into at most `limit` ranges. All but the last are multiples of `grain` long.
struct Chunks {
  Chunks(int64_t total, int64_t limit, int64_t grain)
      : count(total),
        length(((total + limit - 1) / limit + grain - 1) / grain * grain),
        number((total + length - 1) / length) {}

  int64_t begin(int64_t i) const { return i * length; }
  int64_t end(int64_t i) const { return i + 1 < number ? (i + 1) * length : count; }

  int64_t count, length, number;
};

// More chunks than threads even out uneven work and late starts.
inline constexpr int64_t kChunksPerThread = 32;

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_KERNEL_CONTEXT_H_

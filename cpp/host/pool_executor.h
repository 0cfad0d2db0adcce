// Runs a program's parallel work on a thread pool that belongs to someone else.
#ifndef JAXSPLICE_HOST_POOL_EXECUTOR_H_
#define JAXSPLICE_HOST_POOL_EXECUTOR_H_

#include <atomic>

#include "host/sampler.h"
#include "runtime/execution.h"

namespace jaxsplice::host {

class PoolExecutor : public runtime::Executor {
 public:
  void run_tasks(int64_t count, Task task, void* data, bool hesitate) final;
  void* start(Task task, void* data) final;
  void finish(void* handle) final;
  bool interrupted() final;
  void run_foreign(jaxsplice_context* context, void (*body)(void*), void* data) final;
  uint64_t nanoseconds() final;
  void lock_serial() final;
  void unlock_serial() final;
  void* allocate(size_t bytes) final;
  void release(void* memory) final;

 protected:
  PoolExecutor() { activity = Sampler::activity_finder(); }
  ~PoolExecutor() = default;

  // Has the pool call work(data) at some time, perhaps after the run has ended. False if it will
  // not.
  virtual bool schedule(void (*work)(void*), void* data) = 0;

 private:
  std::atomic<int64_t> earlier_interrupts_{-1};  // unknown until the first call of interrupted()
};

// Has no pool, and so runs everything on the calling thread.
class OneThread final : public PoolExecutor {
 public:
  int num_threads() override { return 1; }

 private:
  bool schedule(void (*)(void*), void*) override { return false; }
};

// memcpy, on several threads if there is enough to copy.
void copy_bytes(runtime::Executor& executor, void* to, const void* from, size_t bytes);

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_POOL_EXECUTOR_H_

// Runs a program's parallel work on a thread pool that belongs to someone else.
#ifndef JAXSPLICE_HOST_POOL_EXECUTOR_H_
#define JAXSPLICE_HOST_POOL_EXECUTOR_H_

#include <atomic>

#include "host/sampler.h"
#include "host/team.h"
#include "runtime/execution.h"

namespace jaxsplice::host {

class PoolExecutor : public runtime::Executor, public Pool {
 public:
  void run_tasks(int64_t count, Task task, void* data, bool hesitate) final;
  void run_ranges(int64_t count, Range body, void* data) final;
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
  ~PoolExecutor() {
    if (team_ != nullptr) team_->disband();
  }

 private:
  std::atomic<int64_t> earlier_interrupts_{-1};  // unknown until the first call of interrupted()
  std::atomic<bool> is_team_busy_{false};        // guards team_
  Team* team_ = nullptr;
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

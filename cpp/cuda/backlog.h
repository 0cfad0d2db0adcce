// Host calls that a GPU's stream does not wait for. One thread makes them, in order.
#ifndef JAXSPLICE_CUDA_BACKLOG_H_
#define JAXSPLICE_CUDA_BACKLOG_H_

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "runtime/error.h"

namespace jaxsplice::cuda {

// It must never be destroyed, since its thread never ends.
class Backlog {
 public:
  struct Call {
    virtual ~Call() = default;
    virtual bool run(runtime::Error& error) = 0;
    size_t bytes = 0;  // that it holds
  };

  // Waits only if the calls before it already hold much memory.
  void add(std::unique_ptr<Call> call);
  // Waits for the calls that have been added so far, unless one of them is what asks.
  void drain();
  // Whether the caller is a call in some backlog that `thread` is draining.
  static bool holds_up(pthread_t thread);
  // The message of the first call that failed since this was last asked, if any.
  std::string take_failure();

 private:
  static constexpr size_t kMaxBytes = size_t{256} << 20;

  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::unique_ptr<Call>> calls_;
  size_t bytes_ = 0;
  uint64_t added_ = 0, finished_ = 0;
  std::thread worker_;
  std::multiset<pthread_t> draining_;
  std::string failure_;
};

}  // namespace jaxsplice::cuda

#endif  // JAXSPLICE_CUDA_BACKLOG_H_

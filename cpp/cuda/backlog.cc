#include "cuda/backlog.h"

#include <utility>

#include "host/message.h"

namespace jaxsplice::cuda {
namespace {

thread_local Backlog* served = nullptr;  // by this thread

}  // namespace

void Backlog::add(std::unique_ptr<Call> call) {
  std::unique_lock lock(mutex_);
  if (!worker_.joinable()) worker_ = std::thread(&Backlog::work, this);
  changed_.wait(
      lock, [&] { return bytes_ < kMaxBytes || worker_.get_id() == std::this_thread::get_id(); });
  bytes_ += call->bytes;
  ++added_;
  calls_.push_back(std::move(call));
  changed_.notify_all();
}

void Backlog::drain() {
  std::unique_lock lock(mutex_);
  if (worker_.get_id() == std::this_thread::get_id()) return;
  const auto place = draining_.insert(pthread_self());
  changed_.wait(lock, [&, wanted = added_] { return finished_ >= wanted; });
  draining_.erase(place);
}

bool Backlog::holds_up(pthread_t thread) {
  if (served == nullptr) return false;
  const std::lock_guard lock(served->mutex_);
  return served->draining_.count(thread) != 0;
}

std::string Backlog::take_failure() {
  const std::lock_guard lock(mutex_);
  return std::exchange(failure_, "");
}

void Backlog::work() {
  served = this;
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return !calls_.empty(); });
    std::unique_ptr<Call> call = std::move(calls_.front());
    calls_.pop_front();
    lock.unlock();
    host::Message message;
    try {
      call->run(message);
    } catch (const std::exception& error) {
      message.fail(error.what());
    }
    const size_t bytes = call->bytes;
    call.reset();
    lock.lock();
    if (failure_.empty()) failure_ = message.text();
    bytes_ -= bytes;
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace jaxsplice::cuda

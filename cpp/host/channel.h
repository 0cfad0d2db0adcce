// A bounded queue of arrays between a running computation and other threads.
#ifndef JAXSPLICE_HOST_CHANNEL_H_
#define JAXSPLICE_HOST_CHANNEL_H_

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "host/functions.h"

namespace jaxsplice::host {

// Copies of some arrays. `structure` is the front end's name for how they are put together.
class Item {
 public:
  Item() = default;
  Item(const std::string* structure, const std::vector<runtime::Array>& arrays,
       runtime::Executor& executor);

  const std::string* structure() const { return structure_; }
  const std::vector<runtime::Array>& arrays() const { return arrays_; }

 private:
  const std::string* structure_ = nullptr;
  std::vector<runtime::Array> arrays_;
  std::unique_ptr<int64_t[]> memory_;  // their dimensions and data
};

class Channel {
 public:
  enum class Status { kDone, kClosed, kTimedOut, kInterrupted, kRefused };

  struct Patience {
    std::optional<double> seconds;      // none: for ever
    std::function<bool()> interrupted;  // if set, asked now and then, with no lock held
  };

  Channel(std::string name, size_t capacity) : name_(std::move(name)), capacity_(capacity) {}

  const std::string& name() const { return name_; }
  size_t size();  // with the items that are promised
  bool closed() const { return closed_; }
  // Equal texts give the same address, for as long as the channel lives.
  const std::string* intern(const std::string& structure);

  // Waits for room. Moves from `item` only when done. A computation's item may be a promised one.
  Status put(Item& item, const Patience& patience, bool is_sent = false);
  // An item that is promised before the channel is closed still arrives, and is waited for. False
  // if it is closed already. withdraw() ends one promise, kept or not.
  bool promise();
  void withdraw();
  // Waits for an item, and hands it to `accept`. If that returns false, it stays in the queue.
  Status take(const std::function<bool(Item&)>& accept, const Patience& patience);
  // Wakes all who wait. Items that are queued can still be taken.
  void close();

  // How many compiled ends of each kind there are.
  std::atomic<int> senders{0}, receivers{0};

 private:
  template <class Ready>
  Status wait(std::unique_lock<std::mutex>& lock, std::condition_variable& signal, Ready over,
              const Patience& patience);

  const std::string name_;
  const size_t capacity_;
  std::mutex mutex_;
  std::condition_variable has_room_, has_item_;
  std::deque<Item> items_;
  std::set<std::string> structures_;
  // Written under the lock, and polled without it.
  std::atomic<size_t> size_{0};
  std::atomic<bool> closed_{false};
  std::atomic<size_t> awaited_{0};  // promised, and not yet put
  size_t kept_ = 0;                 // promised and put, but not yet withdrawn
  // How a promised item's wait failed. Those behind it fail alike, or each would wait as long.
  Status stalled_ = Status::kDone;
};

// Says whether this thread is the only one that could serve a channel.
using SolitudeTest = bool (*)();
void set_solitude_test(SolitudeTest test);

// The host functions behind `send` and `recv`. They need no GIL.
FunctionPointer make_sender(std::shared_ptr<Channel> channel, const std::string& structure,
                            std::optional<double> timeout);
FunctionPointer make_receiver(std::shared_ptr<Channel> channel, const std::string& structure,
                              std::optional<double> timeout);

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_CHANNEL_H_

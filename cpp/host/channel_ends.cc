// A computation's two ends of a channel.
#include <sstream>

#include "host/channel.h"
#include "host/narrow.h"
#include "host/pool_executor.h"

namespace jaxsplice::host {
namespace {

using runtime::Array;
using runtime::Execution;
using runtime::Operand;
using Status = Channel::Status;

std::vector<Array> arrays_of(const Operand* operands, uint32_t count, const Execution& execution) {
  std::vector<Array> arrays(count);
  for (uint32_t i = 0; i < count; ++i) arrays[i] = operands[i].in(execution);
  return arrays;
}

// A wait is looked into once it has lasted this long.
constexpr uint64_t kLongWaitNanoseconds = 2'000'000'000;
std::atomic<SolitudeTest> is_alone{nullptr};

// One call's wait. It ends early if the call holds the only thread that could end it otherwise.
class Wait {
 public:
  Wait(Execution& execution, const std::atomic<int>& other_ends)
      : executor_(execution.executor), other_ends_(other_ends) {}

  Channel::Patience patience(std::optional<double> timeout) {
    return {timeout, [this] { return executor_.interrupted() || is_hopeless(); }};
  }

  bool hopeless = false;

 private:
  bool is_hopeless() {
    const uint64_t now = executor_.nanoseconds();
    if (since_ == 0) since_ = now;
    const SolitudeTest test = is_alone;
    return hopeless = now - since_ > kLongWaitNanoseconds && other_ends_ == 0 && test && test();
  }

  runtime::Executor& executor_;
  const std::atomic<int>& other_ends_;
  uint64_t since_ = 0;
};

class End : public runtime::HostFunction {
 public:
  End(std::shared_ptr<Channel> channel, const std::string& structure, std::optional<double> timeout,
      std::atomic<int> Channel::* count)
      : channel_(std::move(channel)),
        structure_(channel_->intern(structure)),
        timeout_(timeout),
        count_((*channel_).*count) {
    ++count_;
  }

 protected:
  ~End() { --count_; }

  bool report(Status status, const Wait& wait, const char* verb, const char* closed,
              const char* remedy, runtime::Error& error) const {
    if (status == Status::kDone || status == Status::kRefused) return status == Status::kDone;
    error.fail(verb, " on the channel '", channel_->name().c_str(), "' ");
    if (wait.hopeless) {
      return error.fail(
          "would wait for ever: the call does not return first, as on any GPU, and there is no "
          "other thread. ",
          remedy, " on a thread that starts before the call");
    }
    if (status == Status::kInterrupted) return error.fail("was interrupted");
    if (status == Status::kClosed) return error.fail("failed: it is closed", closed);
    std::ostringstream seconds;
    seconds << *timeout_;
    return error.fail(
        "timed out after ", seconds.str().c_str(), " s. ", remedy,
        ", or give the Channel a longer timeout. On a GPU, that takes another thread");
  }

  const std::shared_ptr<Channel> channel_;
  const std::string* const structure_;
  const std::optional<double> timeout_;

 private:
  std::atomic<int>& count_;
};

class Sender final : public End {
 public:
  using End::End;

  bool call(const Operand* operands, uint32_t count, uint32_t, Execution& execution) override {
    Item item(structure_, arrays_of(operands, count, execution), execution.executor);
    Wait wait(execution, channel_->receivers);
    const Status status = channel_->put(item, wait.patience(timeout_), /*is_sent=*/true);
    return report(status, wait, "send",
                  ". Wait for the computation, with jax.effects_barrier(), before closing it",
                  "Take items out with get()", execution.error);
  }

  bool promise() override { return channel_->promise(); }
  void withdraw() override { channel_->withdraw(); }
};

class Receiver final : public End {
 public:
  using End::End;

  bool call(const Operand* operands, uint32_t skipped, uint32_t count,
            Execution& execution) override {
    const std::vector<Array> results = arrays_of(operands + skipped, count, execution);
    Item taken;
    const auto accept = [&](Item& item) {
      if (!check(item, results, execution.error)) return false;
      taken = std::move(item);
      return true;
    };
    Wait wait(execution, channel_->senders);
    const Status status = channel_->take(std::cref(accept), wait.patience(timeout_));
    for (size_t i = 0; i < taken.arrays().size(); ++i) {
      const Array& array = taken.arrays()[i];
      if (array.dtype != results[i].dtype) continue;
      copy_bytes(execution.executor, results[i].data, array.data, array.bytes());
    }
    return report(status, wait, "recv", " and empty. Put in an item for every recv",
                  "Feed it with put()", execution.error);
  }

 private:
  // Also stores the arrays that need narrowing, since only that shows whether they fit.
  bool check(const Item& item, const std::vector<Array>& results, runtime::Error& error) const {
    const auto refuse = [&](auto... parts) {
      return error.fail("recv on the channel '", channel_->name().c_str(), "' expects ", parts...,
                        ". The item is still in the channel");
    };
    if (item.structure() != structure_ || item.arrays().size() != results.size()) {
      return refuse(structure_->c_str(), ", but the next item is ", item.structure()->c_str());
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const Array &given = item.arrays()[i], &wanted = results[i];
      const bool convertible = given.dtype == wanted.dtype || narrowed(given.dtype) == wanted.dtype;
      if (!convertible || !wanted.has_shape(given.dims, given.rank)) {
        return refuse(wanted.type(), " as array ", i, ", but the next item has ", given.type());
      }
      if (given.dtype != wanted.dtype && !narrow(given.data, wanted)) {
        return refuse(wanted.type(), " as array ", i, ", but a value in the next item's ",
                      given.type(), " does not fit");
      }
    }
    return true;
  }
};

}  // namespace

void set_solitude_test(SolitudeTest test) { is_alone = test; }

FunctionPointer make_sender(std::shared_ptr<Channel> channel, const std::string& structure,
                            std::optional<double> timeout) {
  return std::make_shared<Sender>(std::move(channel), structure, timeout, &Channel::senders);
}

FunctionPointer make_receiver(std::shared_ptr<Channel> channel, const std::string& structure,
                              std::optional<double> timeout) {
  return std::make_shared<Receiver>(std::move(channel), structure, timeout, &Channel::receivers);
}

}  // namespace jaxsplice::host

#include "runtime/thunk.h"

namespace jaxsplice::runtime {
namespace {

// Asks now and then whether a loop should stop. Reading the clock costs as much as a small trip,
// so it is read less often while the trips are short.
class Watch {
 public:
  bool should_stop(Execution& execution) { return --left_ == 0 && look(execution); }

 private:
  static constexpr uint64_t kLookPeriod = 500'000, kAskPeriod = 10'000'000;  // nanoseconds
  static constexpr uint32_t kMaxStride = 4096;

  bool look(Execution& execution) {
    const uint64_t now = execution.executor.nanoseconds();
    if (asked_ == 0) looked_ = asked_ = now;
    stride_ = now - looked_ > kLookPeriod ? 1 : stride_ < kMaxStride ? stride_ * 2 : stride_;
    left_ = stride_;
    looked_ = now;
    if (execution.error.failed_elsewhere()) return true;
    if (now - asked_ < kAskPeriod) return false;
    asked_ = now;
    return execution.executor.interrupted();
  }

  uint32_t left_ = 1, stride_ = 1;
  uint64_t looked_ = 0, asked_ = 0;
};

class WhileThunk final : public Thunk {
 public:
  WhileThunk(const Operand* flag, const Thunk* test, const Thunk* body)
      : flag_(flag), test_(test), body_(body) {}

  bool run(Execution& execution) const override {
    const auto* flag = static_cast<const uint8_t*>(flag_->in(execution).data);
    for (Watch watch; test_->run(execution);) {
      if (*flag == 0) return true;
      if (!body_->run(execution)) return false;
      if (watch.should_stop(execution)) return execution.error.fail("a loop was interrupted");
    }
    return false;
  }

 private:
  const Operand* flag_;
  const Thunk *test_, *body_;
};

}  // namespace

const Thunk* lower_while(const ThunkSource& source) {
  if (!source.reads_scalar(JAXSPLICE_BOOL) || source.children.count != 2) {
    return source.refuse("is a while, so it needs a bool and two children");
  }
  return source.make<WhileThunk>(source.operands.data, source.children[0], source.children[1]);
}

}  // namespace jaxsplice::runtime

#include "runtime/thunk.h"
#include "runtime/watch.h"

namespace jaxsplice::runtime {
namespace {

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

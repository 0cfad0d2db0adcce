#include "runtime/thunk.h"

namespace jaxsplice::runtime {
namespace {

class TryThunk final : public Thunk {
 public:
  TryThunk(const Thunk* body, const Operand* message) : body_(body), message_(message) {}

  bool run(Execution& execution) const override {
    const Array message = message_->in(execution);
    if (message.bytes() < 2) return execution.error.fail("a try thunk has no room for a message");
    __builtin_memset(message.data, 0, message.bytes());
    StoredError error(static_cast<char*>(message.data), message.bytes());
    Execution inner = {execution.buffers, execution.executor, error};
    body_->run(inner);
    return true;
  }

 private:
  const Thunk* body_;
  const Operand* message_;
};

}  // namespace

const Thunk* lower_try(const ThunkSource& source) {
  if (source.children.count != 1 || source.operands.count != 1 || !source.operands[0].written) {
    return source.refuse("is a try, so it must have one child and write one slice");
  }
  return source.make<TryThunk>(source.children[0], source.operands.data);
}

}  // namespace jaxsplice::runtime

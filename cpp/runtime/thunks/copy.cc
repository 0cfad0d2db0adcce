#include "runtime/thunk.h"

namespace jaxsplice::runtime {
namespace {

class CopyThunk final : public Thunk {
 public:
  explicit CopyThunk(const Operand* operands) : operands_(operands) {}

  bool run(Execution& execution) const override {
    const Operand &from = operands_[0], &to = operands_[1];
    const size_t bytes = from.bytes_in(execution);
    if (bytes != to.bytes_in(execution)) {
      return execution.error.fail("cannot copy ", from.in(execution).type(), " to ",
                                  to.in(execution).type(), ": their sizes differ");
    }
    if (bytes != 0) __builtin_memmove(to.address(execution), from.address(execution), bytes);
    return true;
  }

 private:
  const Operand* operands_;
};

}  // namespace

const Thunk* lower_copy(const ThunkSource& source) {
  const Table<Operand> operands = source.operands;
  if (operands.count != 2 || operands[0].written || !operands[1].written) {
    return source.refuse("is a copy, so it must read one slice and write a second");
  }
  const bool fixed = !operands[0].whole && !operands[1].whole;
  if (fixed && operands[0].bytes != operands[1].bytes) {
    return source.refuse("copies between slices of different sizes");
  }
  return source.make<CopyThunk>(operands.data);
}

}  // namespace jaxsplice::runtime

#include "runtime/fill.h"

#include "runtime/thunk.h"

namespace jaxsplice::runtime {
namespace {

class FillThunk final : public Thunk {
 public:
  FillThunk(const Operand* target, Text element) : target_(target), element_(element) {}

  bool run(Execution& execution) const override {
    const size_t count = target_->bytes_in(execution) >> __builtin_ctzl(element_.size);
    fill(target_->address(execution), element_.data, element_.size, count);
    return true;
  }

 private:
  const Operand* target_;
  Text element_;
};

}  // namespace

const Thunk* lower_fill(const ThunkSource& source) {
  if (source.operands.count != 1 || !source.operands[0].written) {
    return source.refuse("is a fill, so it must write one slice");
  }
  const Text element = source.module.text(source.record.payload);
  if (element.size != dtype_size(source.operands[0].fixed.dtype)) {
    return source.refuse("fills with a value of the wrong size");
  }
  return source.make<FillThunk>(source.operands.data, element);
}

}  // namespace jaxsplice::runtime

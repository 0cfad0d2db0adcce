#include "runtime/thunk.h"

namespace jaxsplice::runtime {
namespace {

class SwitchThunk final : public Thunk {
 public:
  SwitchThunk(const Operand* index, Table<const Thunk*> branches)
      : index_(index), branches_(branches) {}

  bool run(Execution& execution) const override {
    return branches_[choose_branch(index_->in(execution), branches_.count)]->run(execution);
  }

 private:
  const Operand* index_;
  Table<const Thunk*> branches_;
};

}  // namespace

uint32_t choose_branch(const Array& index, uint32_t count) {
  if (index.dtype == JAXSPLICE_BOOL) return *static_cast<const uint8_t*>(index.data) == 0;
  uint32_t chosen;  // a negative index becomes a large one
  __builtin_memcpy(&chosen, index.data, sizeof chosen);
  return chosen < count ? chosen : count - 1;
}

const Thunk* lower_switch(const ThunkSource& source) {
  const uint32_t branches = source.children.count;
  if (!(source.reads_scalar(JAXSPLICE_BOOL) && branches == 2) &&
      !(source.reads_scalar(JAXSPLICE_INT32) && branches > 0)) {
    return source.refuse("is a switch, so it needs a bool and two children, or an int32 and some");
  }
  return source.make<SwitchThunk>(source.operands.data, source.children);
}

}  // namespace jaxsplice::runtime

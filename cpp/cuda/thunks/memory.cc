#include <algorithm>
#include <cstring>

#include "cuda/thunks.h"

namespace jaxsplice::cuda {
namespace {

class CopyThunk final : public Thunk {
 public:
  explicit CopyThunk(const Operand* operands) : operands_(operands) {}

  bool run(Execution& execution) const override {
    const size_t bytes = operands_[0].bytes_in(execution);
    const char* from = operands_[0].address(execution);
    char* to = operands_[1].address(execution);
    if (bytes != operands_[1].bytes_in(execution)) {
      return execution.error.fail("cannot copy between arrays whose sizes differ");
    }
    if (from != to && from < to + bytes && to < from + bytes) {
      return execution.error.fail(
          "a GPU cannot copy between slices that overlap. Lower the program for CUDA");
    }
    return execution.executor.move(to, from, bytes, execution.error);
  }

 private:
  const Operand* operands_;
};

class FillThunk final : public Thunk {
 public:
  FillThunk(const Operand* target, runtime::Text element) : target_(target), size_(element.size) {
    std::memcpy(words_, element.data, element.size);
  }

  bool run(Execution& execution) const override {
    const Driver& cu = driver();
    const Stream stream = StreamExecutor::of(execution).stream();
    const Address to = address(target_->address(execution));
    const size_t count = target_->bytes_in(execution) / size_, words = size_ / 4;
    runtime::Error& error = execution.error;
    if (count == 0) return true;
    if (size_ == 1) return cu.cuMemsetD8Async(error, to, uint8_t(words_[0]), count, stream);
    if (size_ == 2) return cu.cuMemsetD16Async(error, to, uint16_t(words_[0]), count, stream);
    if (std::equal(words_ + 1, words_ + words, words_)) {
      return cu.cuMemsetD32Async(error, to, words_[0], count * words, stream);
    }
    // The driver fills with 4 bytes at most, so each word is a column of a matrix.
    for (size_t k = 0; k < words; ++k) {
      if (!cu.cuMemsetD2D32Async(error, to + 4 * k, size_, words_[k], 1, count, stream))
        return false;
    }
    return true;
  }

 private:
  const Operand* target_;
  size_t size_;
  uint32_t words_[4] = {};
};

}  // namespace

const Thunk* lower_copy(const ThunkSource& source) {
  return source.make<CopyThunk>(source.operands.data);
}

const Thunk* lower_fill(const ThunkSource& source) {
  return source.make<FillThunk>(source.operands.data, source.module.text(source.record.payload));
}

}  // namespace jaxsplice::cuda

// Keeps a module away from the padding that XLA adds to a batch which does not divide evenly.
//
// XLA gives every device arrays of the same shape, so a batch of 7 on 4 devices becomes 4 times 2,
// and the last element is zero or a leftover. Only the device's place in the batch tells which
// elements are real, and XLA does not pass that. So the call has one more operand, its coordinates,
// which XLA cuts along with the others; _call/sharding.py makes it. The padding of the results is
// left unwritten, since XLA never uses it.
#ifndef JAXSPLICE_FFI_PADDING_H_
#define JAXSPLICE_FFI_PADDING_H_

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "host/loaded_module.h"

namespace jaxsplice::ffi {

// One size or index for each axis of a batch.
using Extents = std::vector<int64_t>;

// The batch of a call before XLA cut it.
struct WholeBatch {
  Extents sizes;
  int64_t devices = 1;

  // Whether some way to cut the batch leaves a device with `held` elements and any with padding.
  bool may_be_padded(const int64_t* held) const {
    for (int64_t shards = 2; shards <= devices; ++shards) {
      if (devices % shards != 0) continue;
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        if (sizes[axis] % shards != 0 && sizes[axis] / shards + 1 == held[axis]) return true;
      }
    }
    return false;
  }

  // Returns how many of a device's `held` elements are real, along each axis. The device's part of
  // the coordinates has the shape `lengths`, and begins with the element `first`.
  Extents real_extents(const int64_t* held, const int64_t* lengths, const int32_t* first) const {
    Extents real(sizes.size(), 0);
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (first[axis] < 1) continue;  // the coordinates themselves are padding here
      const int64_t shard = (first[axis] - 1) / lengths[axis];
      real[axis] = std::clamp<int64_t>(sizes[axis] - shard * held[axis], 0, held[axis]);
    }
    return real;
  }
};

// One device's arrays, of which only the first `real` elements along each batch axis count.
class PaddedCall {
 public:
  PaddedCall(const runtime::Program& program, runtime::Execution& execution, Extents real)
      : program_(program), execution_(execution), real_(std::move(real)) {
    const runtime::Array& result = execution.buffers[program.num_operands()];
    for (size_t axis = 0; axis < real_.size(); ++axis) {
      if (real_[axis] != result.dims[axis]) block_axis_ = axis;
    }
    for (uint32_t i = 0; i < program.num_operands() + program.num_results(); ++i) {
      const runtime::Array& array = execution.buffers[i];
      Extents& dims = dims_.emplace_back(array.dims, array.dims + array.rank);
      // An operand that is broadcast along an axis may be shorter than the batch there.
      for (size_t axis = 0; axis < real_.size(); ++axis) {
        dims[axis] = std::min(dims[axis], real_[axis]);
      }
      trimmed_.push_back({array.data, dims.data(), array.rank, array.dtype});
    }
  }

  // Runs the module once, on copies of the arrays if padding lies between their real elements.
  bool run_compacted() {
    if (is_empty()) return true;
    const auto release = [this](void* memory) { execution_.executor.release(memory); };
    std::vector<std::unique_ptr<void, decltype(release)>> copies;
    for (uint32_t i = 0; i < trimmed_.size(); ++i) {
      if (!has_gaps(i)) continue;
      trimmed_[i].data = execution_.executor.allocate(trimmed_[i].bytes());
      if (trimmed_[i].data == nullptr) {
        return execution_.error.fail("out of memory while leaving out a batch's padding");
      }
      copies.emplace_back(trimmed_[i].data, release);
      if (i >= program_.num_operands()) continue;
      for_each_block(
          i, [](char* padded, char* copy, size_t bytes) { std::memcpy(copy, padded, bytes); });
    }
    if (!run_trimmed()) return false;
    for (uint32_t i = program_.num_operands(); i < trimmed_.size(); ++i) {
      if (!has_gaps(i)) continue;
      for_each_block(
          i, [](char* padded, char* copy, size_t bytes) { std::memcpy(padded, copy, bytes); });
    }
    return true;
  }

  // Runs the module once for each block of adjacent real elements, which takes no memory.
  bool run_block_by_block() {
    if (is_empty()) return true;
    for (Extents& dims : dims_) std::fill_n(dims.begin(), block_axis_, 1);
    Extents index(block_axis_, 0);
    do {
      for (uint32_t i = 0; i < trimmed_.size(); ++i) trimmed_[i].data = address(i, index);
      if (!run_trimmed()) return false;
    } while (advance(index, real_));
    return true;
  }

 private:
  bool is_empty() const { return std::count(real_.begin(), real_.end(), 0) != 0; }

  bool run_trimmed() {
    runtime::Execution execution = {trimmed_.data(), execution_.executor, execution_.error};
    return program_.run(execution, program_.num_operands(), program_.num_results());
  }

  bool has_gaps(uint32_t i) const {
    bool has_rows = false;
    for (size_t axis = 0; axis < real_.size(); ++axis) {
      if (has_rows && dims_[i][axis] != execution_.buffers[i].dims[axis]) return true;
      has_rows = has_rows || dims_[i][axis] > 1;
    }
    return false;
  }

  // Steps through `limits` in row-major order. Returns false after the last index.
  static bool advance(Extents& index, const Extents& limits) {
    for (size_t axis = index.size(); axis-- > 0; index[axis] = 0) {
      if (++index[axis] < limits[axis]) return true;
    }
    return false;
  }

  // Returns the bytes that one index of the first `axes` axes selects.
  static size_t bytes_below(const runtime::Array& array, size_t axes) {
    const auto rank = static_cast<uint32_t>(array.rank - axes);
    return runtime::Array{nullptr, array.dims + axes, rank, array.dtype}.bytes();
  }

  // Finds a block in a padded array. Along an axis where that is broadcast, any copy will do.
  char* address(uint32_t i, const Extents& index) const {
    const runtime::Array& array = execution_.buffers[i];
    int64_t block = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      block = block * array.dims[axis] + std::min(index[axis], array.dims[axis] - 1);
    }
    return static_cast<char*>(array.data) +
           static_cast<size_t>(block) * bytes_below(array, index.size());
  }

  // Visits each block of a padded array together with its place in the compact copy.
  template <class Visit>
  void for_each_block(uint32_t i, Visit visit) const {
    const size_t bytes = bytes_below(trimmed_[i], block_axis_);
    char* copy = static_cast<char*>(trimmed_[i].data);
    Extents index(block_axis_, 0);
    do {
      visit(address(i, index), copy, bytes);
      copy += bytes;
    } while (advance(index, dims_[i]));
  }

  const runtime::Program& program_;
  runtime::Execution& execution_;
  const Extents real_;
  size_t block_axis_ = 0;  // the innermost axis with padding; a block spans it and those after it
  std::vector<Extents> dims_;
  std::vector<runtime::Array> trimmed_;
};

}  // namespace jaxsplice::ffi

#endif  // JAXSPLICE_FFI_PADDING_H_

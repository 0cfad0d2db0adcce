#include "runtime/batch.h"

#include "runtime/fill.h"

namespace jaxsplice::runtime {
namespace {

// The stack space in which a dense loop's broadcast operands are laid out. It fits in an L1 cache.
constexpr int64_t kTileBytes = 16384;
// Rows this long are worth a call each.
constexpr int64_t kLongRow = 128;

int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

bool failed(const jaxsplice_context* context) {
  return __atomic_load_n(&context->failed, __ATOMIC_RELAXED) != 0;
}

}  // namespace

// A position in the batch. A row is a run along the innermost axis.
class Batch::Cursor {
 public:
  Cursor(const Batch& batch, int64_t position) : batch_(batch) {
    for (uint32_t axis = 0; axis < batch.rank_; ++axis) {
      index_[axis] = position % batch.dims_[axis];
      position /= batch.dims_[axis];
    }
  }

  int64_t left_in_row() const { return batch_.dims_[0] - index_[0]; }

  char* address(uint32_t param) const {
    char* data = static_cast<char*>(batch_.args_[param].data);
    for (uint32_t axis = 0; axis < batch_.rank_; ++axis) {
      data += index_[axis] * batch_.strides_[axis][param];
    }
    return data;
  }

  // `count` is at most left_in_row().
  void advance(int64_t count) {
    index_[0] += count;
    for (uint32_t axis = 0; axis + 1 < batch_.rank_ && index_[axis] == batch_.dims_[axis]; ++axis) {
      index_[axis] = 0;
      ++index_[axis + 1];
    }
  }

 private:
  const Batch& batch_;
  int64_t index_[kMaxAxes] = {};
};

bool Batch::plan(const Array* buffers, Error& error) {
  const jaxsplice_param* params = call_.overload->params;
  Array shape = call_.operands[call_.result].in(buffers);
  shape.rank -= params[call_.result].rank;
  size_ = 1;
  for (uint32_t k = 0; k < shape.rank; ++k) size_ *= shape.dims[k];

  bool alike = true;
  for (uint32_t i = 0; i < call_.overload->num_params; ++i) {
    const Array array = call_.operands[i].in(buffers);
    const uint32_t leading = array.rank - params[i].rank;
    args_[i] = {array.data, array.dims + leading, 0};
    if (i >= call_.num_arrays) continue;
    args_[i].stride = dtype_size(array.dtype);
    for (uint32_t k = leading; k < array.rank; ++k) args_[i].stride *= array.dims[k];
    alike &= shape.has_shape(array.dims, leading);
  }
  rank_ = 0;
  return (alike && call_.overwritten == 0) || plan_broadcast(buffers, shape, error);
}

bool Batch::plan_broadcast(const Array* buffers, const Array& shape, Error& error) {
  // For each axis of the batch, the parameters that do not vary along it.
  uint64_t constant[format::kMaxRank] = {};
  // For each parameter, the bytes between neighbours along the axis being planned.
  int64_t step[JAXSPLICE_MAX_PARAMS];
  broadcast_ = call_.overwritten;
  for (uint32_t i = 0; i < call_.num_arrays; ++i) {
    const Operand& operand = call_.operands[i];
    const Array array = operand.in(buffers);
    const uint32_t leading = array.rank - call_.overload->params[i].rank;
    bool fits = operand.written ? shape.has_shape(array.dims, leading) : leading <= shape.rank;
    for (uint32_t back = 1; fits && back <= shape.rank; ++back) {
      const int64_t dim = back <= leading ? array.dims[leading - back] : 1;
      if (dim == shape.dims[shape.rank - back]) continue;
      constant[shape.rank - back] |= uint64_t{1} << i;
      fits = dim == 1 || (dim > 1 && dim < shape.dims[shape.rank - back] &&
                          (operand.repeated_axes >> (leading - back) & 1));
    }
    if (!fits) {
      return error.fail("kernel '", call_.name, "' cannot broadcast parameter ", i, ", ",
                        array.type(), ", to its result, ",
                        call_.operands[call_.result].in(buffers).type());
    }
    step[i] = args_[i].stride;
  }
  if (size_ == 0) return true;

  for (uint32_t back = 1; back <= shape.rank; ++back) {
    const uint32_t axis = shape.rank - back;
    int64_t strides[JAXSPLICE_MAX_PARAMS];
    bool merges = rank_ > 0;
    for (uint32_t i = 0; i < call_.num_arrays; ++i) {
      strides[i] = constant[axis] >> i & 1 ? 0 : step[i];
      merges = merges && strides[i] == strides_[rank_ - 1][i] * dims_[rank_ - 1];
      const Array array = call_.operands[i].in(buffers);
      const uint32_t leading = array.rank - call_.overload->params[i].rank;
      if (back <= leading) step[i] *= array.dims[leading - back];
    }
    broadcast_ |= constant[axis];
    if (shape.dims[axis] == 1) continue;
    if (merges) {
      dims_[rank_ - 1] *= shape.dims[axis];
      continue;
    }
    if (rank_ == kMaxAxes) {
      return error.fail("kernel '", call_.name, "' broadcasts over more than ", kMaxAxes,
                        " separate axes. Broadcast or reshape an operand first");
    }
    for (uint32_t i = 0; i < call_.num_arrays; ++i) strides_[rank_][i] = strides[i];
    dims_[rank_++] = shape.dims[axis];
  }
  if (broadcast_ == 0) rank_ = 0;
  return true;
}

void Batch::run_part(jaxsplice_context* context, int64_t begin, int64_t end) const {
  if (rank_ == 0) {
    jaxsplice_arg args[JAXSPLICE_MAX_PARAMS];
    for (uint32_t i = 0; i < call_.overload->num_params; ++i) {
      args[i] = args_[i];
      args[i].data = static_cast<char*>(args_[i].data) + begin * args_[i].stride;
    }
    call_.overload->loop(context, args, end - begin);
  } else if (call_.overload->flags & JAXSPLICE_OVERLOAD_DENSE) {
    run_tiled(context, begin, end);
  } else {
    run_strided(context, begin, end);
  }
}

void Batch::run_strided(jaxsplice_context* context, int64_t begin, int64_t end) const {
  jaxsplice_arg args[JAXSPLICE_MAX_PARAMS];
  for (uint32_t i = 0; i < call_.overload->num_params; ++i) args[i] = args_[i];
  for (Cursor cursor(*this, begin); begin < end && !failed(context);) {
    const int64_t count = min(cursor.left_in_row(), end - begin);
    for (uint32_t i = 0; i < call_.num_arrays; ++i) {
      args[i].data = cursor.address(i);
      args[i].stride = strides_[0][i];
    }
    call_.overload->loop(context, args, count);
    cursor.advance(count);
    begin += count;
  }
}

void Batch::gather(uint32_t param, Cursor cursor, int64_t count, char* tile) const {
  const auto size = static_cast<size_t>(args_[param].stride);
  while (count > 0) {
    const int64_t run = min(cursor.left_in_row(), count);
    if (strides_[0][param] == 0) {
      fill(tile, cursor.address(param), size, static_cast<size_t>(run));
    } else {
      __builtin_memcpy(tile, cursor.address(param), size * static_cast<size_t>(run));
    }
    tile += size * static_cast<size_t>(run);
    cursor.advance(run);
    count -= run;
  }
}

// A dense loop needs adjacent elements, so broadcast operands are laid out a tile at a time.
// It also takes its arrays to be apart, so an operand that it overwrites goes through a tile too.
void Batch::run_tiled(jaxsplice_context* context, int64_t begin, int64_t end) const {
  alignas(64) char space[kTileBytes];
  jaxsplice_arg args[JAXSPLICE_MAX_PARAMS];
  const char* held[JAXSPLICE_MAX_PARAMS];  // the value that fills a parameter's tile
  int64_t element_bytes = 0;
  for (uint32_t i = 0; i < call_.overload->num_params; ++i) {
    args[i] = args_[i];
    held[i] = nullptr;
    if (broadcast_ >> i & 1) element_bytes += args_[i].stride;
  }
  int64_t length = 1024;
  while (length * element_bytes > kTileBytes) length /= 2;
  const bool by_row = rank_ == 1 || dims_[0] >= kLongRow;
  const int64_t longest = min(by_row ? min(length, dims_[0]) : length, end - begin);

  while (begin < end && !failed(context)) {
    const Cursor cursor(*this, begin);
    const int64_t count = min(by_row ? min(length, cursor.left_in_row()) : length, end - begin);
    char* tile = space;
    for (uint32_t i = 0; i < call_.num_arrays; ++i) {
      char* data = cursor.address(i);
      args[i].data = data;
      if (!(broadcast_ >> i & 1)) continue;
      if (!by_row || call_.overwritten >> i & 1) {
        gather(i, cursor, count, tile);
        args[i].data = tile;
      } else if (strides_[0][i] == 0) {
        if (held[i] != data) {
          fill(tile, data, static_cast<size_t>(args_[i].stride), static_cast<size_t>(longest));
        }
        held[i] = data;
        args[i].data = tile;
      }
      tile += length * args_[i].stride;
    }
    call_.overload->loop(context, args, count);
    begin += count;
  }
}

}  // namespace jaxsplice::runtime

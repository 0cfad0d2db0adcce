#include "runtime/program.h"

namespace jaxsplice::runtime {
namespace {

// The values that the dimension variables have taken so far in one call.
class Variables {
 public:
  bool match(int64_t declared, int64_t actual) {
    if (declared >= 0) return declared == actual;
    const int64_t index = -1 - declared;
    if (bound_ >> index & 1) return values_[index] == actual;
    bound_ |= uint64_t{1} << index;
    values_[index] = actual;
    return true;
  }

 private:
  uint64_t bound_ = 0;
  int64_t values_[format::kMaxVariables];
};

bool matches(const format::Buffer& buffer, Table<int64_t> dims, const Array& array,
             Variables& variables) {
  const bool batched = buffer.flags & format::kBufferBatched;
  if (array.dtype != buffer.dtype || array.rank < dims.count || array.rank > format::kMaxRank ||
      (!batched && array.rank != dims.count)) {
    return false;
  }
  const int64_t* core = array.dims + (array.rank - dims.count);
  for (uint32_t k = 0; k < dims.count; ++k) {
    if (!variables.match(dims[k], core[k])) return false;
  }
  return true;
}

}  // namespace

bool Program::load(const void* data, size_t size, Linker& linker, Error& error) {
  if (!parse(data, size, module_, error) || !verify(module_, error)) return false;
  num_operands_ = module_.count(format::Role::kOperand);
  num_aliased_ = module_.count(format::Role::kAliased);
  num_results_ = module_.buffers.count - num_operands_ - module_.count(format::Role::kConstant);
  root_ = lower(module_, linker, error);
  return root_ != nullptr;
}

bool Program::check_arrays(const Execution& execution) const {
  Variables variables;
  for (uint32_t i = 0; i < num_operands_ + num_results_; ++i) {
    const format::Buffer& buffer = module_.buffers[i];
    const Table<int64_t> dims = module_.words[buffer.dims];
    if (matches(buffer, dims, execution.buffers[i], variables)) continue;
    return execution.error.fail(
        i < num_operands_ ? "operand " : "result ", i < num_operands_ ? i : i - num_operands_,
        " is ", execution.buffers[i].type(), ", but the module expects ",
        buffer.flags & format::kBufferBatched ? "a batch of " : "",
        ArrayType{buffer.dtype, dims.data, dims.count}, ". Trace the function for these arrays");
  }
  return true;
}

bool Program::check(Execution& execution, uint32_t num_operands, uint32_t num_results) const {
  if (num_operands != num_operands_ || num_results != num_results_) {
    return execution.error.fail("the call has ", num_operands, " operands and ", num_results,
                                " results, but the module expects ", num_operands_, " and ",
                                num_results_);
  }
  return check_arrays(execution);
}

bool Program::run(Execution& execution, uint32_t num_operands, uint32_t num_results) const {
  if (!check(execution, num_operands, num_results)) return false;
  for (uint32_t i = num_operands_; i < num_operands_ + num_aliased_; ++i) {
    const Array& result = execution.buffers[i];
    const Array& operand = execution.buffers[module_.buffers[i].alias];
    if (result.dtype != operand.dtype || !result.has_shape(operand.dims, operand.rank)) {
      return execution.error.fail("result ", i - num_operands_, " is ", result.type(),
                                  ", but aliases an operand that is ", operand.type());
    }
    // XLA passes the same memory twice. Another caller may keep the two apart.
    if (result.data != operand.data &&
        !execution.executor.move(result.data, operand.data, result.bytes(), execution.error)) {
      return false;
    }
  }
  return root_->run(execution);
}

}  // namespace jaxsplice::runtime

#include "host/c_call.h"

#include <cstring>
#include <stdexcept>
#include <utility>

#include "runtime/dtype.h"

namespace jaxsplice::host {
namespace {

#if defined(__x86_64__)
constexpr size_t kIntegerRegisters = 6;
#else
constexpr size_t kIntegerRegisters = 8;
#endif
// Slots stand in this order: registers for floats, registers for integers, and the stack.
constexpr size_t kFloatRegisters = 8, kRegisters = kFloatRegisters + kIntegerRegisters;

bool is_float(uint8_t dtype) { return dtype == JAXSPLICE_FLOAT32 || dtype == JAXSPLICE_FLOAT64; }
bool is_integer(uint8_t dtype) { return dtype >= JAXSPLICE_BOOL && dtype <= JAXSPLICE_UINT64; }

template <class Type>
Type read(const void* data) {
  Type value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

// A callee may count on an integer's being extended.
int64_t widened(const char* data, uint8_t dtype) {
  switch (dtype) {
    case JAXSPLICE_INT8: return read<int8_t>(data);
    case JAXSPLICE_INT16: return read<int16_t>(data);
    case JAXSPLICE_INT32: return read<int32_t>(data);
    case JAXSPLICE_BOOL:
    case JAXSPLICE_UINT8: return read<uint8_t>(data);
    case JAXSPLICE_UINT16: return read<uint16_t>(data);
    case JAXSPLICE_UINT32:
    case JAXSPLICE_FLOAT32: return read<uint32_t>(data);
    default: return read<int64_t>(data);
  }
}

template <size_t Slot>
using SlotType = std::conditional_t<(Slot < kFloatRegisters), double, int64_t>;

// The function may be variadic, and on x86-64 only a variadic call says how many floats it passes.
template <class Result, size_t... Slot>
__attribute__((no_sanitize("undefined"))) Result call(void* function, const int64_t* slots,
                                                      std::index_sequence<Slot...>) {
  return reinterpret_cast<Result (*)(SlotType<Slot>..., ...)>(function)(
      read<SlotType<Slot>>(slots + Slot)...);
}

template <class Float, size_t>
using Same = Float;

template <class Float, size_t... Place>
__attribute__((no_sanitize("undefined"))) void typed_loop(void* function, const jaxsplice_arg* args,
                                                          int64_t count) {
  const jaxsplice_arg operands[] = {args[Place]...}, result = args[sizeof...(Place)];
  const auto at = [](const jaxsplice_arg& arg, int64_t i) {
    return reinterpret_cast<Float*>(static_cast<char*>(arg.data) + i * arg.stride);
  };
  const auto typed = reinterpret_cast<Float (*)(Same<Float, Place>..., ...)>(function);
  for (int64_t i = 0; i < count; ++i) *at(result, i) = typed(*at(operands[Place], i)...);
}

// By the number of arguments.
template <class Float>
constexpr void (*kTypedLoops[])(void*, const jaxsplice_arg*, int64_t) = {
    nullptr, typed_loop<Float, 0>, typed_loop<Float, 0, 1>, typed_loop<Float, 0, 1, 2>,
    typed_loop<Float, 0, 1, 2, 3>};

}  // namespace

CCall::CCall(void* function, const std::vector<jaxsplice_param>& params,
             const std::vector<Argument>& arguments, bool returns)
    : function_(function) {
#if !defined(__x86_64__) && !defined(__aarch64__)
  throw std::invalid_argument("C functions can be called only on x86-64 and aarch64");
#endif
  if (arguments.size() > kMaxArguments) throw std::invalid_argument("it has over 32 parameters");
  size_t next_float = 0, next_integer = kFloatRegisters, next_on_stack = kRegisters;
  const auto dtype_of_value = [&](size_t param) {
    const uint8_t dtype = params.at(param).dtype;
    if (is_float(dtype) || is_integer(dtype)) return dtype;
    throw std::invalid_argument("only real numbers and integers can be passed by value");
  };
  for (const Argument& argument : arguments) {
    const uint8_t dtype = argument.way == Argument::kValue ? dtype_of_value(argument.param) : 0;
    size_t& next = is_float(dtype) ? next_float : next_integer;
    const size_t end = is_float(dtype) ? kFloatRegisters : kRegisters;
    arguments_.push_back({argument, dtype, next < end ? next++ : next_on_stack++});
  }
  uses_stack_ = next_on_stack > kRegisters;
  if (returns) {
    result_param_ = params.size() - 1;
    result_dtype_ = dtype_of_value(result_param_);
  }
  const size_t count = arguments_.size();
  bool is_usual =
      is_float(result_dtype_) && count == result_param_ && count < std::size(kTypedLoops<float>);
  for (size_t i = 0; i < count; ++i) {
    is_usual = is_usual && arguments_[i].dtype == result_dtype_ && arguments_[i].param == i;
  }
  if (is_usual) {
    typed_loop_ =
        result_dtype_ == JAXSPLICE_FLOAT32 ? kTypedLoops<float>[count] : kTypedLoops<double>[count];
  }
}

template <class Result, size_t Slots>
void CCall::loop(const jaxsplice_arg* args, int64_t count) const {
  int64_t slots[Slots] = {};
  const size_t bytes = result_dtype_ == 0 ? 0 : runtime::dtype_size(result_dtype_);
  for (int64_t i = 0; i < count; ++i) {
    for (const Placed& argument : arguments_) {
      const jaxsplice_arg& arg = args[argument.param];
      const char* data = static_cast<const char*>(arg.data) + i * arg.stride;
      slots[argument.slot] = argument.way == Argument::kValue  ? widened(data, argument.dtype)
                             : argument.way == Argument::kSize ? arg.dims[argument.axis]
                                                               : reinterpret_cast<intptr_t>(data);
    }
    // A narrower result is in the register's low bytes.
    const Result result = call<Result>(function_, slots, std::make_index_sequence<Slots>());
    char* to = static_cast<char*>(args[result_param_].data) + i * args[result_param_].stride;
    if (bytes == 8) {
      std::memcpy(to, &result, 8);
    } else if (bytes == 4) {
      std::memcpy(to, &result, 4);
    } else if (bytes != 0) {
      std::memcpy(to, &result, bytes);
    }
  }
}

template <class Result>
void CCall::loop(const jaxsplice_arg* args, int64_t count) const {
  if (uses_stack_) return loop<Result, kRegisters + kMaxArguments>(args, count);
  loop<Result, kRegisters>(args, count);
}

void CCall::run(const jaxsplice_arg* args, int64_t count) const {
  if (typed_loop_ != nullptr) return typed_loop_(function_, args, count);
  if (is_float(result_dtype_)) return loop<double>(args, count);
  loop<int64_t>(args, count);
}

}  // namespace jaxsplice::host

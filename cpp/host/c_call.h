// Calls a C function whose type is known only at run time, over a run of batch elements.
//
// On Linux, x86-64 and aarch64 both pass integers and floats in two separate sets of registers, and
// the rest in order, in eight-byte slots of the stack. So one call that fills every register and
// slot suits any function of numbers and pointers, and costs far less than libffi's would.
#ifndef JAXSPLICE_HOST_C_CALL_H_
#define JAXSPLICE_HOST_C_CALL_H_

#include <vector>

#include "jaxsplice/abi.h"

namespace jaxsplice::host {

class CCall {
 public:
  static constexpr size_t kMaxArguments = 32;

  // What the function gets for one of its parameters, from a parameter of the kernel.
  struct Argument {
    enum Way : int { kValue = 0, kPointer = 1, kSize = 2 } way;
    uint32_t param;
    uint32_t axis;  // for a size
  };

  // With `returns`, the last of `params` gets what the function returns. Throws
  // std::invalid_argument for what it cannot pass.
  CCall(void* function, const std::vector<jaxsplice_param>& params,
        const std::vector<Argument>& arguments, bool returns);

  void run(const jaxsplice_arg* args, int64_t count) const;

 private:
  struct Placed : Argument {
    uint8_t dtype;
    size_t slot;
  };

  template <class Result, size_t Slots>
  void loop(const jaxsplice_arg* args, int64_t count) const;
  template <class Result>
  void loop(const jaxsplice_arg* args, int64_t count) const;

  void* function_;
  // For the usual function, of a few floats of one type, a loop that knows its prototype.
  void (*typed_loop_)(void* function, const jaxsplice_arg* args, int64_t count) = nullptr;
  std::vector<Placed> arguments_;
  bool uses_stack_ = false;
  size_t result_param_ = 0;
  uint8_t result_dtype_ = 0;  // 0 for void
};

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_C_CALL_H_

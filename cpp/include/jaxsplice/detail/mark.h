// How generated code that is built for a profile says which of its lines has called a function.
//
// The sampler may interrupt a thread inside a micro-kernel or libm, and must then find the caller.
// Unwinding the stack could crash there, because g++ describes frames that it has realigned wrongly
// in their last few instructions. So the caller keeps a Mark, which the sampler searches for.
#ifndef JAXSPLICE_DETAIL_MARK_H_
#define JAXSPLICE_DETAIL_MARK_H_

#include <stdint.h>

namespace jaxsplice::detail {

struct alignas(8) Mark {
  // They are stored apart, so no register that is saved on the stack ever holds both.
  static constexpr uint32_t kMagic[2] = {0x7fa5c3e1, 0xffd29b47};

  // The address escapes so that the compiler keeps the fields together.
  explicit Mark(uint32_t first) : place(first) { __asm__ volatile("" : : "r"(this)); }
  Mark(const Mark&) = delete;
  ~Mark() { magic[0] = 0; }

  volatile uint32_t magic[2] = {kMagic[0], kMagic[1]};
  volatile uint32_t place;  // the number of the latest line that may have called a function
};

}  // namespace jaxsplice::detail

#endif  // JAXSPLICE_DETAIL_MARK_H_

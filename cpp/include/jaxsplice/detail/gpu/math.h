// The math of generated CUDA. It is the CPU's, in detail/tile, except for the functions of
// <math.h>.
//
// A GPU keeps subnormal numbers, which the CPU's versions of those count as zero, and CUDA's own
// versions use its special function units. An overload that is no template wins over the CPU's.
#ifndef JAXSPLICE_DETAIL_GPU_MATH_H_
#define JAXSPLICE_DETAIL_GPU_MATH_H_

#include "../tile/halves.h"
#include "../tile/special.h"

namespace jaxsplice::tile {

#define JAXSPLICE_UNARY(name)                               \
  JAXSPLICE_OP float name(float x) { return ::name##f(x); } \
  JAXSPLICE_OP double name(double x) { return ::name(x); }
#define JAXSPLICE_BINARY(name)                                          \
  JAXSPLICE_OP float name(float x, float y) { return ::name##f(x, y); } \
  JAXSPLICE_OP double name(double x, double y) { return ::name(x, y); }

// clang-format off
JAXSPLICE_UNARY(exp) JAXSPLICE_UNARY(exp2) JAXSPLICE_UNARY(expm1) JAXSPLICE_UNARY(cbrt)
JAXSPLICE_UNARY(log) JAXSPLICE_UNARY(log2) JAXSPLICE_UNARY(log1p) JAXSPLICE_BINARY(pow)
JAXSPLICE_UNARY(sin) JAXSPLICE_UNARY(cos) JAXSPLICE_UNARY(tan) JAXSPLICE_BINARY(atan2)
JAXSPLICE_UNARY(asin) JAXSPLICE_UNARY(acos) JAXSPLICE_UNARY(atan)
JAXSPLICE_UNARY(sinh) JAXSPLICE_UNARY(cosh) JAXSPLICE_UNARY(tanh)
JAXSPLICE_UNARY(asinh) JAXSPLICE_UNARY(acosh) JAXSPLICE_UNARY(atanh)
JAXSPLICE_UNARY(erf) JAXSPLICE_UNARY(erfc) JAXSPLICE_UNARY(lgamma)
JAXSPLICE_UNARY(floor) JAXSPLICE_UNARY(ceil)
#undef JAXSPLICE_UNARY
#undef JAXSPLICE_BINARY

JAXSPLICE_OP float logistic(float x) { return 1 / (1 + exp(-x)); }
JAXSPLICE_OP double logistic(double x) { return 1 / (1 + exp(-x)); }
// clang-format on

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_GPU_MATH_H_

// Lets `#pragma omp simd reduction(+ : sum)` compile when the sum is a Number. g++ needs that
// declared for each type, so these are all the types of a library that carries its derivatives.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_REDUCTIONS_H_
#define JAXSPLICE_DETAIL_AUTODIFF_REDUCTIONS_H_

#pragma GCC system_header  // without OpenMP, the pragma below would draw a warning

#include "tape.h"

namespace jaxsplice::detail::autodiff {

template <class Value, int Lanes>
using Dual = Number<Value, Directions<Value, Lanes>>;
template <class Value>
using Taped = Number<Value, Link<Value>>;

#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define JAXSPLICE_DETAIL_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define JAXSPLICE_DETAIL_SUMS(...) \
  JAXSPLICE_DETAIL_PRAGMA(omp declare reduction(+ : __VA_ARGS__ : omp_out += omp_in))
#define JAXSPLICE_DETAIL_SUMS_OVER(...) \
  JAXSPLICE_DETAIL_SUMS(Dual<__VA_ARGS__, 1>, Dual<__VA_ARGS__, 4>, Taped<__VA_ARGS__>)
JAXSPLICE_DETAIL_SUMS_OVER(float)
JAXSPLICE_DETAIL_SUMS_OVER(double)
JAXSPLICE_DETAIL_SUMS_OVER(Dual<float, 1>)
JAXSPLICE_DETAIL_SUMS_OVER(Dual<double, 1>)
#undef JAXSPLICE_DETAIL_SUMS_OVER
#undef JAXSPLICE_DETAIL_SUMS
#undef JAXSPLICE_DETAIL_PRAGMA
#endif

}  // namespace jaxsplice::detail::autodiff

#endif  // JAXSPLICE_DETAIL_AUTODIFF_REDUCTIONS_H_

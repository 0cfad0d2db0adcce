// The functions that generated code computes one element at a time, most of them in double.
#ifndef JAXSPLICE_DETAIL_TILE_SPECIAL_H_
#define JAXSPLICE_DETAIL_TILE_SPECIAL_H_

#include "trigonometry.h"

extern "C" double lgamma_r(double, int*) noexcept;

namespace jaxsplice::tile {

JAXSPLICE_OP float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
JAXSPLICE_OP double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

template <class T>
inline T lgamma(T x) {
  int sign;  // plain lgamma writes this to a global, which threads would race for
  return T(lgamma_r(x == 0 ? 0.0 : x, &sign));  // a subnormal equals zero here, but not to libm
}

template <class T>
inline T sinpi(T x) {
  const double turns = round_to_even<double>(x), y = sin(kPi * (x - turns));
  return y == 0 ? with_sign_of(T(0), x) : T(rem(turns, 2.0) == 0 ? y : -y);
}

template <class T>
inline T cospi(T x) {
  return T(sinpi(0.5 - rem<double>(abs(x), 2)) + 0.0);
}

template <class T>
inline T digamma(T value) {
  double x = value, sum = 0;
  if (x <= 0) {
    if (x == floor(x)) return T(x == 0 ? -1 / x : kNan);
    sum = -kPi * cospi(x) / sinpi(x);
    x = 1 - x;
  }
  for (; x < 12; ++x) sum -= 1 / x;
  const double z = 1 / (x * x);
  const double tail =
      polynomial(z, 1. / 12, -1. / 120, 1. / 252, -1. / 240, 1. / 132, -691. / 32760);
  return T(sum + log(x) - 0.5 / x - z * tail);
}

// e^-|x| I1(x), by its power series, or for a large x its asymptotic one.
template <class T>
inline T bessel_i1e(T value) {
  const double x = abs(value);
  double term = x < 30 ? x / 2 * exp(-x) : 1 / (sqrt(2 * kPi) * sqrt(x)), sum = term;
  for (double k = 1; abs(term) > 1e-17 * sum; ++k) {
    term *= x < 30 ? x * x / (4 * k * (k + 1)) : ((2 * k - 1) * (2 * k - 1) - 4) / (8 * k * x);
    sum += term;
  }
  return with_sign_of(T(sum), value);
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_SPECIAL_H_

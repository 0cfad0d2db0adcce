// Special functions. lgamma and digamma of positive numbers run on vectors. Everything else is
// computed one element at a time, mostly in double.
#ifndef JAXSPLICE_DETAIL_TILE_SPECIAL_H_
#define JAXSPLICE_DETAIL_TILE_SPECIAL_H_

#include "trigonometry.h"

extern "C" double lgamma_r(double, int*) noexcept;

namespace jaxsplice::tile {

JAXSPLICE_OP float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
JAXSPLICE_OP double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

template <class T>
inline T lgamma_by_libm(T x) {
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
inline T digamma_by_reflection(T value) {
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

// Returns `result` where x is an ordinary positive number, and rare(x) elsewhere.
template <class X, class Rare>
JAXSPLICE_OP X unless_rare(X x, X result, Rare rare) {
  const auto is_ordinary = (x >= kTiny<X>)&(x < kInfinity<X>);
  if constexpr (kLanes<X> == 1) {
    return is_ordinary ? result : rare(x);
  } else {
    return __builtin_expect(all(is_ordinary), 1) ? result
           : is_ordinary                         ? result
                                                 : lane_by_lane(rare, x);
  }
}

// Coefficient k of lgamma(2 + t), which is (-1)^k (zeta(k) - 1) / k from the second on.
constexpr double lgamma_coefficient(int k) {
  if (k == 1) return 0.422784335098467139393;  // 1 - Euler's constant
  const auto power = [k](double n) {
    double product = 1;
    for (int i = 0; i < k; ++i) product *= n;
    return 1 / product;
  };
  // The terms from n on are summed by the Euler-Maclaurin formula.
  const double n = 100, second = k * (k + 1) * (k + 2) / (720 * n * n * n);
  double sum = power(n) *
               (n / (k - 1) + 0.5 + k / (12 * n) - second * (1 - (k + 3) * (k + 4) / (42 * n * n)));
  for (int i = 99; i >= 2; --i) sum += power(i);
  return (k % 2 == 0 ? sum : -sum) / k;
}

#ifndef __CUDACC_RTC__  // CUDA has its own.
// From 8 on, this is Stirling's series. A smaller x is moved to 2 + t with |t| <= 1/2, whose series
// is exact at the zeros. Either way there is one logarithm.
template <class X>
JAXSPLICE_OP X lgamma(X x) {
  const X small = lesser(x, splat<X>(8)), whole = round_to_even(small), t = small - whole;
  X factors = whole == 0 ? small * (small + 1) : whole == 1 ? small : splat<X>(1);
#pragma GCC unroll 6
  for (int k = 2; k < 8; ++k) factors *= whole > Element<X>(k) ? t + Element<X>(k) : splat<X>(1);
  const X logarithm = log(x < 8 ? factors : x);
  const X near_two = t * series<lgamma_coefficient, 1, kSingle<X> ? 12 : 27>(t);

  const X inverse = 1 / x, z = inverse * inverse;
  X tail = polynomial(z, 1. / 12, -1. / 360, 1. / 1260);
  if constexpr (!kSingle<X>) {
    tail = polynomial(z, 1. / 12, -1. / 360, 1. / 1260, -1. / 1680, 1. / 1188, -691. / 360360,
                      1. / 156, -3617. / 122400);
  }
  // The constant is log(2 pi) / 2 - 1/2.
  const X stirling = mul_add(x - Element<X>(0.5), logarithm - 1,
                             mul_add(inverse, tail, splat<X>(0.41893853320467274178)));
  const X result = x < 8 ? (whole < 2 ? near_two - logarithm : near_two + logarithm) : stirling;
  return unless_rare(x, result, [](auto each) { return lgamma_by_libm(each); });
}
#endif

// The asymptotic series, in doubles. A small x is first moved up by kSteps, whose reciprocals are
// summed as one fraction.
template <class X>
JAXSPLICE_OP X digamma(X x) {
  if constexpr (kSingle<X>) {
    return in_doubles(x, [](auto wide) { return digamma(wide); });
  } else {
    constexpr int kSteps = 12;
    const X small = x < kSteps ? x : splat<X>(1);
    X product = small, derivative = splat<X>(1);
#pragma GCC unroll 12
    for (int k = 1; k < kSteps; ++k) {
      derivative = mul_add(derivative, small + double(k), product);
      product *= small + double(k);
    }
    const X moved = x < kSteps ? x + double(kSteps) : x, inverse = 1 / moved, z = inverse * inverse;
    const X tail = polynomial(z, 1. / 12, -1. / 120, 1. / 252, -1. / 240, 1. / 132, -691. / 32760);
    const X series = log(moved) - mul_add(z, tail, 0.5 * inverse);
    const X result = x < kSteps ? series - derivative / product : series;
    return unless_rare(x, result, [](auto each) { return digamma_by_reflection(each); });
  }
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

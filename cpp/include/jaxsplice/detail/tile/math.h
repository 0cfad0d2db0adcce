// Elementary functions that vectorise: they have no branch, table or call, and need no C library.
//
// The bounds are in units in the last place, for float and double, on results that are not
// subnormal. tests/cpp/tile_test.cc holds them.
#ifndef JAXSPLICE_DETAIL_TILE_MATH_H_
#define JAXSPLICE_DETAIL_TILE_MATH_H_

#include "ops.h"

namespace jaxsplice::tile {

// clang-format off
template <class T> inline constexpr bool kSingle = sizeof(T) == 4;
template <class T> inline constexpr int kFraction = kSingle<T> ? 23 : 52;
template <class T> inline constexpr int kBias = kSingle<T> ? 127 : 1023;
template <class T> inline constexpr T kInfinity = T(__builtin_inf());
// clang-format on
inline constexpr double kLn2 = 0.693147180559945309417, kLog2E = 1.44269504088896340736;
// ln 2 in two parts, the first so short that its product with an exponent is exact.
inline constexpr double kLn2High = 0.693359375, kLn2Low = -2.12194440054690582767e-4;

// c[0] + c[1] x + ...
template <class T, class... Rest>
JAXSPLICE_OP T polynomial([[maybe_unused]] T x, double first, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return T(first);
  } else {
    return mul_add(x, polynomial(x, rest...), T(first));
  }
}

// e^r - 1, for |r| <= ln(2) / 2: a minimax polynomial for a float, and Taylor's for a double.
template <class T>
JAXSPLICE_OP T small_expm1(T r) {
  if constexpr (kSingle<T>) {
    return mul_add(
        r * r, polynomial(r, 0.499999982, 0.166665437, 0.0416672003, 0.00836651477, 0.00138824631),
        r);
  } else {
    return mul_add(
        r * r,
        polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                   1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800),
        r);
  }
}

// The integer nearest to a moderate x times `factor`, as a float and in two's complement.
template <class T>
struct Whole {
  // Adding this leaves the integer in the low bits, with an exponent's bias.
  static constexpr T kShift = T(1.5) * T(Bits<T>(1) << kFraction<T>) + kBias<T>;
  JAXSPLICE_OP explicit Whole(T x, T factor = 1) {
    const T shifted = mul_add(x, factor, kShift);
    value = shifted - kShift;
    power = bit_cast<T>(bits(shifted) << kFraction<T>);
    number = bits(shifted) - bits(kShift);
  }
  T value;
  T power;  // of two; 0 and infinity for the exponents just past the normal ones
  Bits<T> number;
};

template <class T>
JAXSPLICE_OP T power_of_two(Bits<T> exponent) {
  return bit_cast<T>((exponent + kBias<T>) << kFraction<T>);
}

// In two steps, so that it overflows and underflows as a product does.
template <class T>
JAXSPLICE_OP T scaled(T x, Bits<T> exponent) {
  const Bits<T> half = Bits<T>(Signed<T>(exponent) >> 1);
  return x * power_of_two<T>(half) * power_of_two<T>(exponent - half);
}

// A NaN passes through.
template <class T>
JAXSPLICE_OP T limited(T x, T least, T most) {
  x = least > x ? least : x;
  return most < x ? most : x;
}

template <class T>
JAXSPLICE_OP T minus_multiple_of_ln2(T x, T n) {
  return mul_add(n, T(-kLn2Low), mul_add(n, T(-kLn2High), x));
}

// 1.5 ULP. Rounding n down puts e^r in [1, 2), so 2^n is out of range just when the result is.
JAXSPLICE_OP float exp(float x) {
  x = limited(x, -88.f, 89.f);
  // The factor is just under log2(e), so that n reaches 128 only past the largest result.
  const Whole<float> n(mul_add(x, 1.4426948f, -0.5f));
  const float r = minus_multiple_of_ln2(x, n.value);
  const float tail =
      polynomial(r, 0.500002743, 0.166627041, 0.0418727125, 0.00784163221, 0.00192690356);
  return (1 + mul_add(r * r, tail, r)) * n.power;
}

// 1.5 ULP.
JAXSPLICE_OP double exp(double x) {
  x = limited(x, -750., 711.);
  const Whole<double> n(x, kLog2E);
  return scaled(1 + small_expm1(minus_multiple_of_ln2(x, n.value)), n.number);
}

// 1.5 ULP, and exact on integers.
template <class T>
JAXSPLICE_OP T exp2(T x) {
  x = limited(x, T(-kBias<T> - 60), T(kBias<T> + 2));
  const Whole<T> n(x);
  return scaled(1 + small_expm1((x - n.value) * T(kLn2)), n.number);
}

// 2.5 ULP.
template <class T>
JAXSPLICE_OP T expm1(T x) {
  const T y = limited(x, T(-40), T(kSingle<T> ? 89 : 710));
  const Whole<T> n(y, T(kLog2E));
  const T small = small_expm1(minus_multiple_of_ln2(y, n.value));
  const T half = power_of_two<T>(n.number - 1);
  return n.value == 0 ? with_sign_of(small, x) : 2 * mul_add(half, small, half - T(0.5));
}

// 3.5 ULP.
template <class T>
JAXSPLICE_OP T tanh(T x) {
  const T twice = 2 * abs(x), y = 40 < twice ? 40 : twice;
  const Whole<T> n(y, T(kLog2E));
  // The result depends ever less on r as n grows, so one step of reduction is enough.
  const T grown = mul_add(n.power, small_expm1(mul_add(n.value, T(-kLn2), y)), n.power - 1);
  return bit_cast<T>(bits(grown / (grown + 2)) | (bits(x) & kSignBit<T>));
}

// 3 ULP.
template <class T>
JAXSPLICE_OP T logistic(T x) {
  return 1 / (1 + exp(-x));
}

// 1.5 ULP. With x = 2^k (1 + f) and s = f / (2 + f), ln(1 + f) is 2 atanh(s).
template <class T>
JAXSPLICE_OP T log(T x) {
  const Bits<T> shifted = bits(x) + (bits(T(1)) - bits(T(0.707106781186547524)));
  const Bits<T> exponent = (shifted >> kFraction<T>)-kBias<T>;
  const T k = bit_cast<T>(bits(Whole<T>::kShift) + exponent) - Whole<T>::kShift;
  const T f = bit_cast<T>(bits(x) - (exponent << kFraction<T>)) - 1;
  const T s = f / (2 + f), z = s * s, half_square = f * f / 2;
  T series = polynomial(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
  if constexpr (!kSingle<T>) {
    series = polynomial(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17,
                        2. / 19, 2. / 21);
  }
  const T small = mul_add(s, mul_add(z, series, half_square), k * T(kLn2Low)) - half_square;
  const T y = mul_add(k, T(kLn2High), f + small);
  constexpr T least = T(kSingle<T> ? 0x1p-126 : 0x1p-1022);  // a subnormal counts as zero
  const T edge = abs(x) < least ? -kInfinity<T> : x < 0 ? T(__builtin_nan("")) : x;
  return ((x >= least) & (x < kInfinity<T>)) ? y : edge;
}

// 2.5 ULP. The quotient puts back what rounding 1 + x lost.
template <class T>
JAXSPLICE_OP T log1p(T x) {
  const T sum = 1 + x, y = log(sum);
  return sum == 1 ? x : ((sum > 0) & (sum < kInfinity<T>)) ? y + (x - (sum - 1)) / sum : y;
}

// 3 ULP. The polynomials interpolate erf(x) / x in x^2 on [0, 1], and ln erfc(1 + t) on [0, 3], at
// Chebyshev's nodes.
JAXSPLICE_OP float erf(float x) {
  const float near = x * polynomial(x * x, 1.12837917, -0.376126267, 0.112835947, -0.026854212,
                                    0.00518908743, -0.00080168643, 7.87587511e-05);
  const float far =
      1 - exp(polynomial(limited(abs(x) - 1, 0.f, 3.f), -1.8496055, -2.63896807, -0.843100849,
                         -0.0415904572, 0.0101048603, -0.0020817321, 0.000336385937, -3.8454646e-05,
                         2.63924396e-06, -7.58268783e-08));
  return abs(x) < 1 ? near : with_sign_of(far, x);
}

JAXSPLICE_OP float sqrt(float x) { return __builtin_sqrtf(x); }
JAXSPLICE_OP double sqrt(double x) { return __builtin_sqrt(x); }

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_MATH_H_

// Exponentials, logarithms and what is made of them, for scalars and vectors. They have no table or
// call, and need no C library.
//
// docs/operations.md states their errors, for results that are not subnormal, and
// tests/python/test_math_bounds.py holds them to those.
#ifndef JAXSPLICE_DETAIL_TILE_MATH_H_
#define JAXSPLICE_DETAIL_TILE_MATH_H_

#include "ops.h"

namespace jaxsplice::tile {

// clang-format off
template <class X> inline constexpr int kFraction = kSingle<X> ? 23 : 52;
template <class X> inline constexpr int kBias = kSingle<X> ? 127 : 1023;
template <class X> inline constexpr Element<X> kInfinity = Element<X>(__builtin_inf());
template <class X> inline constexpr Element<X> kTiny = Element<X>(kSingle<X> ? 0x1p-126 : 0x1p-1022);
// clang-format on
inline constexpr double kLn2 = 0.693147180559945309417, kLog2E = 1.44269504088896340736;
inline constexpr double kPi = 3.14159265358979323846, kNan = __builtin_nan("");
// ln 2 in two parts, the first so short that its product with an exponent is exact.
inline constexpr double kLn2High = 0.693359375, kLn2Low = -2.12194440054690582767e-4;

// x times a constant, plus c.
template <class X>
JAXSPLICE_OP X scale_add(X x, double factor, X c) {
  return mul_add(x, splat<X>(factor), c);
}

// (c[0] + c[1] x) + (c[2] + c[3] x) x^2 + ...
template <class X>
JAXSPLICE_OP X in_pairs(X, X, double last) {
  return splat<X>(last);
}

template <class X, class... Rest>
JAXSPLICE_OP X in_pairs(X x, [[maybe_unused]] X square, double even, double odd, Rest... rest) {
  const X pair = scale_add(x, odd, splat<X>(even));
  if constexpr (sizeof...(Rest) == 0) {
    return pair;
  } else {
    return mul_add(square, in_pairs(x, square, rest...), pair);
  }
}

// c[0] + c[1] x + ... Each step of Horner's rule waits for the last, so a long polynomial takes two
// terms a step. The first term still has its own, since that step's rounding counts most.
template <class X, class... Rest>
JAXSPLICE_OP X polynomial([[maybe_unused]] X x, double first, Rest... rest) {
  constexpr int kFewestInPairs = 7;
  if constexpr (sizeof...(Rest) == 0) {
    return splat<X>(first);
  } else if constexpr (sizeof...(Rest) >= kFewestInPairs) {
    return mul_add(x, in_pairs(x, x * x, rest...), splat<X>(first));
  } else {
    return mul_add(x, polynomial(x, rest...), splat<X>(first));
  }
}

template <double (*Coefficient)(int), int First, class X, int... I>
JAXSPLICE_OP X series(X x, Indices<I...>) {
  constexpr double coefficients[] = {Coefficient(First + I)...};
  return polynomial(x, coefficients[I]...);
}

// Terms `First` to `Last` of a power series, divided by x^First.
template <double (*Coefficient)(int), int First, int Last, class X>
JAXSPLICE_OP X series(X x) {
  return series<Coefficient, First>(x, Upto<Last - First + 1>{});
}

constexpr double inverse_factorial(int k) {
  double product = 1;
  for (int i = 2; i <= k; ++i) product *= i;
  return 1 / product;
}

// e^r - 1, for |r| <= ln(2) / 2: a minimax polynomial for a float, and Taylor's for a double.
template <class X>
JAXSPLICE_OP X small_expm1(X r) {
  if constexpr (kSingle<X>) {
    return mul_add(
        r * r, polynomial(r, 0.499999982, 0.166665437, 0.0416672003, 0.00836651477, 0.00138824631),
        r);
  } else {
    return mul_add(r * r, series<inverse_factorial, 2, 13>(r), r);
  }
}

// The integer nearest to a moderate x times `factor`, as a float and in two's complement.
template <class X>
struct Whole {
  // Adding this leaves the integer in the low bits, with an exponent's bias.
  static constexpr Element<X> kShift = 1.5 * double(uint64_t(1) << kFraction<X>) + kBias<X>;
  JAXSPLICE_OP explicit Whole(X x, double factor = 1) {
    const X shifted = factor == 1 ? x + kShift : scale_add(x, factor, splat<X>(kShift));
    value = shifted - kShift;
    power = bit_cast<X>(bits(shifted) << kFraction<X>);
    number = bits(shifted) - bits(kShift);
  }
  X value;
  X power;  // of two; 0 and infinity for the exponents just past the normal ones
  Bits<X> number;
};

template <class X>
JAXSPLICE_OP X power_of_two(Bits<X> exponent) {
  return bit_cast<X>((exponent + kBias<X>) << kFraction<X>);
}

// In two steps, so that it overflows and underflows as a product does.
template <class X>
JAXSPLICE_OP X scaled(X x, Bits<X> exponent) {
  // AVX2 has no signed shift of 64 bits, so the exponent is made positive for halving.
  const Bits<X> half = ((exponent + 4096) >> 1) - 2048;
  return x * power_of_two<X>(half) * power_of_two<X>(exponent - half);
}

// A NaN passes through.
template <class X>
JAXSPLICE_OP X limited(X x, double least, double most) {
  return lesser(splat<X>(most), greater(splat<X>(least), x));
}

template <class X>
JAXSPLICE_OP X minus_multiple_of_ln2(X x, X n) {
  return scale_add(n, -kLn2Low, scale_add(n, -kLn2High, x));
}

// e^(x + rest), for a rest within x's last few places.
template <class X>
JAXSPLICE_OP X exp_of_sum(X x, X rest) {
  const X y = limited(x, kSingle<X> ? -110 : -750, kSingle<X> ? 90 : 711);
  const Whole<X> n(y, kLog2E);
  return scaled(1 + small_expm1(minus_multiple_of_ln2(y, n.value) + (y == x ? rest : X{})),
                n.number);
}

template <class X>
JAXSPLICE_OP X exp(X x) {
  if constexpr (kSingle<X>) {
    // Rounding n down puts e^r in [1, 2), so 2^n is out of range just when the result is. The
    // factor is just under log2(e), so that n reaches 128 only past the largest result.
    x = limited(x, -88, 89);
    const Whole<X> n(scale_add(x, 1.4426948f, splat<X>(-0.5)));
    const X r = minus_multiple_of_ln2(x, n.value);
    const X tail =
        polynomial(r, 0.500002743, 0.166627041, 0.0418727125, 0.00784163221, 0.00192690356);
    return (1 + mul_add(r * r, tail, r)) * n.power;
  } else {
    x = limited(x, -750, 711);
    const Whole<X> n(x, kLog2E);
    return scaled(1 + small_expm1(minus_multiple_of_ln2(x, n.value)), n.number);
  }
}

// Exact on integers.
template <class X>
JAXSPLICE_OP X exp2(X x) {
  x = limited(x, -kBias<X> - 60, kBias<X> + 2);
  const Whole<X> n(x);
  return scaled(1 + small_expm1((x - n.value) * Element<X>(kLn2)), n.number);
}

template <class X>
JAXSPLICE_OP X expm1(X x) {
  const X y = limited(x, -40, kSingle<X> ? 89 : 710);
  const Whole<X> n(y, kLog2E);
  const X small = small_expm1(minus_multiple_of_ln2(y, n.value));
  const X half = power_of_two<X>(n.number - 1);
  return n.value == 0 ? with_sign_of(small, x) : 2 * mul_add(half, small, half - Element<X>(0.5));
}

template <class X>
JAXSPLICE_OP X tanh(X x) {
  const X y = lesser(splat<X>(40), 2 * abs(x));
  const Whole<X> n(y, kLog2E);
  // The result depends ever less on r as n grows, so one step of reduction is enough.
  const X grown = mul_add(n.power, small_expm1(scale_add(n.value, -kLn2, y)), n.power - 1);
  return bit_cast<X>(bits(grown / (grown + 2)) | (bits(x) & kSignBit<X>));
}

template <class X>
JAXSPLICE_OP X logistic(X x) {
  return 1 / (1 + exp(-x));
}

// e^a / 2, which is finite a little longer than e^a is.
template <class X>
JAXSPLICE_OP X half_of_exp(X a) {
  a = lesser(splat<X>(kSingle<X> ? 91 : 712), a);
  const Whole<X> n(a, kLog2E);
  return scaled(1 + small_expm1(minus_multiple_of_ln2(a, n.value)), n.number - 1);
}

template <class X>
JAXSPLICE_OP X cosh(X x) {
  const X half = half_of_exp(abs(x));
  return half + Element<X>(0.25) / half;
}

constexpr double sinh_term(int k) { return inverse_factorial(2 * k + 1); }

template <class X>
JAXSPLICE_OP X sinh(X x) {
  const X a = abs(x), half = half_of_exp(a), z = a * a;
  const X near = mul_add(a * z, series<sinh_term, 1, kSingle<X> ? 5 : 8>(z), a);
  return with_sign_of(a < 1 ? near : half - Element<X>(0.25) / half, x);
}

// x = 2^k (1 + f), with 1 + f within a factor of the root of two from one.
template <class X>
struct Binade {
  JAXSPLICE_OP explicit Binade(X x) {
    const Bits<X> shifted =
        bits(x) + (bits(Element<X>(1)) - bits(Element<X>(0.707106781186547524)));
    const Bits<X> exponent = (shifted >> kFraction<X>)-kBias<X>;
    k = bit_cast<X>(bits(Whole<X>::kShift) + exponent) - Whole<X>::kShift;
    f = bit_cast<X>(bits(x) - (exponent << kFraction<X>)) - 1;
  }
  X k, f;
};

constexpr double atanh_term(int k) { return 2. / (2 * k + 1); }

// ln(1 + f) - f + c. With s = f / (2 + f), ln(1 + f) is 2 atanh(s).
template <class X>
JAXSPLICE_OP X log_correction(X f, X c) {
  const X s = f / (2 + f), z = s * s, half_square = f * f / 2;
  return mul_add(s, mul_add(z, series<atanh_term, 1, kSingle<X> ? 4 : 10>(z), half_square), c) -
         half_square;
}

// The logarithm `y` where x is a positive number. A subnormal counts as zero.
template <class X>
JAXSPLICE_OP X with_edges_of_log(X x, X y) {
  const X edge = abs(x) < kTiny<X> ? splat<X>(-kInfinity<X>) : x < 0 ? splat<X>(kNan) : x;
  return ((x >= kTiny<X>)&(x < kInfinity<X>)) ? y : edge;
}

template <class X>
JAXSPLICE_OP X log(X x) {
  const Binade<X> parts(x);
  const X small = log_correction(parts.f, parts.k * Element<X>(kLn2Low));
  return with_edges_of_log(x, scale_add(parts.k, kLn2High, parts.f + small));
}

template <class X>
JAXSPLICE_OP X log2(X x) {
  const Binade<X> parts(x);
  return with_edges_of_log(x, scale_add(parts.f + log_correction(parts.f, X{}), kLog2E, parts.k));
}

// The quotient puts back what rounding 1 + x lost.
template <class X>
JAXSPLICE_OP X log1p(X x) {
  const X sum = 1 + x, y = log(sum);
  return sum == 1 ? x : ((sum > 0) & (sum < kInfinity<X>)) ? y + (x - (sum - 1)) / sum : y;
}

// Past this size, the root of x^2 + 1 is x.
inline constexpr float kHuge = 0x1p28;

template <class X>
JAXSPLICE_OP X asinh(X x) {
  const X a = abs(x), z = a * a;
  const X y = log1p(a < kHuge ? a + z / (1 + sqrt(1 + z)) : a - 1);
  return with_sign_of(a < kHuge ? y : y + Element<X>(kLn2), x);
}

template <class X>
JAXSPLICE_OP X acosh(X x) {
  const X t = x - 1, y = log1p(x < kHuge ? t + sqrt(mul_add(t, t, 2 * t)) : t);
  return x < 1 ? splat<X>(kNan) : x < kHuge ? y : y + Element<X>(kLn2);
}

template <class X>
JAXSPLICE_OP X atanh(X x) {
  const X a = abs(x);
  return with_sign_of(log1p(2 * a / (1 - a)) / 2, x);
}

// A step of Newton's method, from a first guess by logarithms.
template <class X>
JAXSPLICE_OP X cbrt(X x) {
  const X a = abs(x), guess = exp2(log2(a) * Element<X>(1. / 3));
  const X root = scale_add(a / (guess * guess) - guess, 1. / 3, guess);
  return with_sign_of(((a >= kTiny<X>)&(a < kInfinity<X>)) ? root : guess, x);
}

// What rounding took from a b, exactly. Without a fused multiply-add, each factor is cut in two.
template <class X>
JAXSPLICE_OP X rest_of_product(X a, X b, X product) {
  if constexpr (kFuses<X>) {
    return mul_add(a, b, -product);
  } else {
    constexpr Element<Bits<X>> high = ~Element<Bits<X>>(0) << (kFraction<X> / 2 + 1);
    const X a1 = bit_cast<X>(bits(a) & high), b1 = bit_cast<X>(bits(b) & high);
    return (((a1 * b1 - product) + a1 * (b - b1)) + (a - a1) * b1) + (a - a1) * (b - b1);
  }
}

// A number to twice the precision.
template <class X>
struct Pair {
  X high, low;
  // Adds a number that is smaller, unless this is zero.
  JAXSPLICE_OP Pair plus(Pair other) const {
    const X sum = high + other.high;
    return {sum, ((high - sum) + other.high) + (low + other.low)};
  }
  JAXSPLICE_OP Pair times(Pair other) const {
    const X product = high * other.high;
    return {product, mul_add(high, other.low,
                             mul_add(low, other.high, rest_of_product(high, other.high, product)))};
  }
};

template <class X>
JAXSPLICE_OP Pair<X> pair(double high, double low) {
  return {splat<X>(high), splat<X>(high - double(Element<X>(high)) + low)};
}

// ln x = k ln 2 + 2 s + 2/3 s^3 + ..., of a positive normal x, with a dozen more bits than X has.
template <class X>
JAXSPLICE_OP Pair<X> long_log(X x) {
  const Binade<X> parts(x);
  const X f = parts.f, sum = 2 + f, s = f / sum, back = s * sum;
  const X miss = ((f - back) - rest_of_product(s, sum, back)) - s * (f - (sum - 2));
  const Pair<X> ratio = {s, miss / sum}, square = ratio.times(ratio);
  const X tail = square.high * series<atanh_term, 2, kSingle<X> ? 6 : 13>(square.high);
  const Pair<X> cubic =
      square.times(ratio).times(pair<X>(2. / 3, 0x1.5555555555555p-55).plus({tail, X{}}));
  const Pair<X> whole = pair<X>(kLn2, 0x1.abc9e3b39803fp-56).times({parts.k, X{}});
  return whole.plus({2 * s, 2 * ratio.low}).plus(cubic);
}

template <class X>
JAXSPLICE_OP X pow(X x, X y) {
  const X a = abs(x), one = splat<X>(1);
  const Pair<X> logarithm = long_log(a);
  const Pair<X> exponent =
      Pair<X>{with_edges_of_log(a, logarithm.high), logarithm.low}.times({y, X{}});
  const X size = a == 1 ? one : exp_of_sum(exponent.high, exponent.low);
  const X half = y / 2, sign = round_to_even(half) == half ? one : x;
  const X of_fraction = ((x < 0) & (a < kInfinity<X>)) ? splat<X>(kNan) : size;
  return y == 0 ? one : round_to_even(y) == y ? with_sign_of(size, sign) : of_fraction;
}

// With t = (a - 3) / (a + 3), the polynomials interpolate (1 + 2 a) e^(a^2) erfc(a) at Chebyshev's
// nodes, as far as the result is a normal number.
template <class X>
JAXSPLICE_OP X erfc(X x) {
  const X a = lesser(splat<X>(kSingle<X> ? 10.1 : 27.3), abs(x)), t = (a - 3) / (a + 3),
          square = a * a;
  X fit;
  if constexpr (kSingle<X>) {
    fit = polynomial(t, 1.2530081, -0.135621047, -0.0475659081, 0.129642294, -0.119221337,
                     0.0683584813, -0.0240149454, 0.00221972387, 0.00222495104, -0.0001686366);
  } else {
    fit = polynomial(t, 1.2530080582697296, -0.13562110612458067, -0.047562294353446849,
                     0.12964515870270403, -0.11927366341550478, 0.068308027345855742,
                     -0.023770514914689325, 0.002529391787439232, 0.001888690316398722,
                     -0.00077983203042845542, -0.00010515951430802023, 0.00012509811046590528,
                     4.9482252431883122e-6, -2.0096488951806805e-5, -7.2773316931892043e-7,
                     3.4636901087184283e-6, 3.4913253432206376e-7, -6.0459806713366933e-7,
                     -1.3114298770307866e-7, 9.1562442314349853e-8, 3.2852433981759874e-8,
                     -8.4057218052148843e-9, -4.1709678137948289e-9);
  }
  const X y =
      fit / scale_add(a, 2, splat<X>(1)) * exp_of_sum(-square, -rest_of_product(a, a, square));
  return x < 0 ? 2 - y : y;
}

constexpr double erf_term(int k) {
  return (k % 2 ? -1.12837916709551257390 : 1.12837916709551257390) * inverse_factorial(k) /
         (2 * k + 1);
}

// For a float, the polynomials interpolate erf(x) / x in x^2 on [0, 1], and ln erfc(1 + t) on
// [0, 3], at Chebyshev's nodes.
template <class X>
JAXSPLICE_OP X erf(X x) {
  X near, far;
  if constexpr (kSingle<X>) {
    near = polynomial(x * x, 1.12837917, -0.376126267, 0.112835947, -0.026854212, 0.00518908743,
                      -0.00080168643, 7.87587511e-05);
    far = exp(polynomial(limited(abs(x) - 1, 0, 3), -1.8496055, -2.63896807, -0.843100849,
                         -0.0415904572, 0.0101048603, -0.0020817321, 0.000336385937, -3.8454646e-05,
                         2.63924396e-06, -7.58268783e-08));
  } else {
    near = series<erf_term, 0, 17>(x * x);
    far = erfc(abs(x));
  }
  return abs(x) < 1 ? x * near : with_sign_of(1 - far, x);
}

// The polynomials interpolate erfinv(x) / x at Chebyshev's nodes: in w = -ln(1 - x^2) up to 5, and
// then in its root. Few values are in that tail, so it is skipped unless some lane is.
template <class X>
JAXSPLICE_OP X erf_inv(X x) {
  const X w = -log((1 - x) * (1 + x));
  X ratio;
  if constexpr (kSingle<X>) {
    ratio = polynomial(w - 2.5f, 1.50140936, 0.246640279, -0.00417739288, -0.00125272639,
                       0.000218349386, -4.97241969e-6, -3.46398527e-6, 4.68131348e-7, 2.33359672e-8,
                       -8.93192597e-9);
  } else {
    ratio = polynomial(w - 2.5, 1.5014093511107919, 0.24664027674416699, -0.0041773177243828868,
                       -0.0012527079078109065, 0.00021825026433935944, -4.9960795992797911e-6,
                       -3.4166195848623937e-6, 4.7872521919875401e-7, 1.3416788811913558e-8,
                       -1.0861169521763927e-8, 9.0731478387391749e-10, 1.1960729171935375e-10,
                       -3.1107959744847308e-11, 9.1146697833636684e-13, 5.3717803411669007e-13,
                       -7.6106265301918069e-14, -3.1770775841749872e-15, 1.8941456297431501e-15,
                       -1.0138086192836234e-16, -2.6645648809770094e-17, 2.5382038688454633e-18,
                       1.6453379943087201e-19);
  }
  if (__builtin_expect(any(w > 5), 0)) {
    const X root = sqrt(w);
    X tail;
    if constexpr (kSingle<X>) {
      tail = polynomial(root - 3, 2.83297681, 1.00167491, 0.00944499211, -0.00763648964,
                        0.00568921629, -0.00360090033, 0.00147970395, -5.04588529e-5,
                        -0.000305525051, 0.000111538581);
    } else {
      tail =
          root < 4
              ? polynomial(root - 3, 2.8329767987282708, 1.0016752766933995, 0.0094455220119593753,
                           -0.0076438055700203979, 0.0056851824194926044, -0.0035587940176466435,
                           0.0014837373114940027, -0.00014889806849835104, -0.00028312409264800472,
                           0.00020551622195879786, -4.6462282193138571e-5, -2.2870768911258315e-5,
                           2.1940761395901387e-5, -5.9565290921514719e-6, -1.6647165233881569e-6,
                           2.0205910397024052e-6, -6.3122580758282785e-7, -1.0859743604749493e-7,
                           1.6393284422099782e-7, -4.180548363755388e-8, -7.7788582125067921e-9,
                           4.1928175937464646e-9)
              : polynomial(root - 5, 4.8499064014085841, 1.0103004648645426,
                           -0.00013871931834952771, -0.00021503011969087501, 7.5995277308547596e-5,
                           -1.9681772654935912e-5, 4.5260603652715699e-6, -9.9301692313558091e-7,
                           2.2901363499526238e-7, -6.7598153541322725e-8, 2.9129007073666908e-8,
                           -1.5175188555284073e-8, 7.6383134221713003e-9, -3.557730522871102e-9,
                           1.4935823940503668e-9, -3.8806371749974257e-10, -2.3546689955135949e-11,
                           3.1208374223252913e-11);
    }
    ratio = abs(x) == 1 ? w : w > 5 ? tail : ratio;
  }
  return x * ratio;
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_MATH_H_

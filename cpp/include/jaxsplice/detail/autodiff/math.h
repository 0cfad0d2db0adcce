// The elementary functions of <cmath>, and min, max and clamp, for Numbers. Where one has no
// derivative, it gives what JAX does.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_MATH_H_
#define JAXSPLICE_DETAIL_AUTODIFF_MATH_H_

// These two put the overloads for float in the global namespace. Without them, an unqualified
// exp(x) would compute in double, and abs(x) in int.
#include <math.h>
#include <stdlib.h>

#include <algorithm>
#include <cmath>

#include "overloads.h"
#include "rules.h"

// `partial` is an expression in the argument x and the result y.
#define JAXSPLICE_DETAIL_CHAIN(name, from, partial)                                \
  using from::name;                                                                \
  template <class Value, class Slope>                                              \
  JAXSPLICE_HOST_DEVICE Number<Value, Slope> name(const Number<Value, Slope>& a) { \
    const Value x = a.value, y = static_cast<Value>(name(x));                      \
    return {y, through(a, [&] { return static_cast<Value>(partial); })};           \
  }
#define JAXSPLICE_DETAIL_UNARY(name, partial) \
  JAXSPLICE_DETAIL_CHAIN(name, std, partial) JAXSPLICE_DETAIL_SHARE(name)

// A function whose derivative is zero, or whose result is no float.
#define JAXSPLICE_DETAIL_FLAT(name, Result)                                  \
  template <class First, class... Rest, class Type = Common<First, Rest...>> \
  JAXSPLICE_HOST_DEVICE Result name(const First& x, const Rest&... rest) {   \
    return std::name(static_cast<ScalarOf<Type>>(scalar(x)),                 \
                     static_cast<ScalarOf<Type>>(scalar(rest))...);          \
  }                                                                          \
  JAXSPLICE_DETAIL_SHARE(name)

// Begins a function of two arguments, of which one may be plain.
#define JAXSPLICE_DETAIL_BINARY(name) JAXSPLICE_DETAIL_BINARY_WITH(name, JAXSPLICE_DETAIL_SHARE)
#define JAXSPLICE_DETAIL_BINARY_WITH(name, share)                                 \
  template <class Value, class Slope>                                             \
  JAXSPLICE_HOST_DEVICE Number<Value, Slope> name(const Number<Value, Slope>& a,  \
                                                  const Number<Value, Slope>& b); \
  template <class First, class Second, class Type = Common<First, Second>,        \
            std::enable_if_t<!std::is_same_v<First, Second>, int> = 0>            \
  JAXSPLICE_HOST_DEVICE Type name(const First& a, const Second& b) {              \
    return name(Type(a), Type(b));                                                \
  }                                                                               \
  share(name) template <class Value, class Slope>                                 \
  JAXSPLICE_HOST_DEVICE Number<Value, Slope> name(const Number<Value, Slope>& a,  \
                                                  const Number<Value, Slope>& b)

namespace jaxsplice::detail::autodiff::math {

inline constexpr double kPi = 3.14159265358979323846, kTwoOverRootPi = 1.12837916709551257390;
inline constexpr double kLn2 = 0.693147180559945309417, kLn10 = 2.30258509299404568402;

// x with its derivatives, but with another value.
template <class Given, class Plain>
JAXSPLICE_HOST_DEVICE Given with_value([[maybe_unused]] const Given& x, Plain value) {
  if constexpr (kIsNumber<Given>) {
    return {with_value(x.value, value), x.slope};
  } else {
    return static_cast<Given>(value);
  }
}

JAXSPLICE_DETAIL_FLAT(ceil, Type)
JAXSPLICE_DETAIL_FLAT(floor, Type)
JAXSPLICE_DETAIL_FLAT(trunc, Type)
JAXSPLICE_DETAIL_FLAT(round, Type)
JAXSPLICE_DETAIL_FLAT(rint, Type)
JAXSPLICE_DETAIL_FLAT(nearbyint, Type)
JAXSPLICE_DETAIL_FLAT(logb, Type)
JAXSPLICE_DETAIL_FLAT(ilogb, int)
JAXSPLICE_DETAIL_FLAT(lround, long)
JAXSPLICE_DETAIL_FLAT(lrint, long)
JAXSPLICE_DETAIL_FLAT(llround, long long)
JAXSPLICE_DETAIL_FLAT(llrint, long long)
JAXSPLICE_DETAIL_FLAT(fpclassify, int)
JAXSPLICE_DETAIL_FLAT(isfinite, bool)
JAXSPLICE_DETAIL_FLAT(isinf, bool)
JAXSPLICE_DETAIL_FLAT(isnan, bool)
JAXSPLICE_DETAIL_FLAT(isnormal, bool)
JAXSPLICE_DETAIL_FLAT(signbit, bool)
JAXSPLICE_DETAIL_FLAT(isgreater, bool)
JAXSPLICE_DETAIL_FLAT(isgreaterequal, bool)
JAXSPLICE_DETAIL_FLAT(isless, bool)
JAXSPLICE_DETAIL_FLAT(islessequal, bool)
JAXSPLICE_DETAIL_FLAT(islessgreater, bool)
JAXSPLICE_DETAIL_FLAT(isunordered, bool)

// A partial derivative may call a function that stands below it. For plain floats, these find it.
using std::cos;
using std::cosh;

// The slope at zero is that on the right.
template <class Value, class Slope>
JAXSPLICE_HOST_DEVICE Number<Value, Slope> fabs(const Number<Value, Slope>& x) {
  return with_value(x * ScalarOf<Value>(x >= 0 ? 1 : -1), std::fabs(scalar(x)));
}
JAXSPLICE_DETAIL_SHARE(fabs)

template <class Value, class Slope>
JAXSPLICE_HOST_DEVICE Number<Value, Slope> abs(const Number<Value, Slope>& x) {
  return fabs(x);
}
JAXSPLICE_DETAIL_SHARE(abs)

// The slopes of equal arguments count half each.
template <class Type>
JAXSPLICE_HOST_DEVICE Type tie(const Type& a, const Type& b) {
  return with_value((a + b) / 2, scalar(a));
}

JAXSPLICE_DETAIL_BINARY_WITH(max, JAXSPLICE_DETAIL_SHARE_CXX) {
  return a == b ? tie(a, b) : a < b ? b : a;
}
JAXSPLICE_DETAIL_BINARY_WITH(min, JAXSPLICE_DETAIL_SHARE_CXX) {
  return a == b ? tie(a, b) : b < a ? b : a;
}
JAXSPLICE_DETAIL_BINARY(fmax) { return isnan(a) ? b : max(a, b); }
JAXSPLICE_DETAIL_BINARY(fmin) { return isnan(a) ? b : min(a, b); }
JAXSPLICE_DETAIL_BINARY(fdim) { return max(a - b, 0); }
JAXSPLICE_DETAIL_BINARY(copysign) { return signbit(b) ? -fabs(a) : fabs(a); }
JAXSPLICE_DETAIL_BINARY(nextafter) { return with_value(a, nextafter(scalar(a), scalar(b))); }

template <class Value, class Slope, class Toward>
JAXSPLICE_HOST_DEVICE Number<Value, Slope> nexttoward(const Number<Value, Slope>& x,
                                                      const Toward& toward) {
  return with_value(x, std::nexttoward(scalar(x), static_cast<long double>(scalar(toward))));
}
JAXSPLICE_DETAIL_SHARE(nexttoward)

// `rest`, which is a less some whole multiple of b.
template <class Type>
JAXSPLICE_HOST_DEVICE Type less_multiple(const Type& a, const Type& b, ScalarOf<Type> rest) {
  return with_value(a - b * round((scalar(a) - rest) / scalar(b)), rest);
}

JAXSPLICE_DETAIL_BINARY(fmod) { return less_multiple(a, b, fmod(scalar(a), scalar(b))); }
JAXSPLICE_DETAIL_BINARY(remainder) { return less_multiple(a, b, remainder(scalar(a), scalar(b))); }

template <class First, class Second, class Type = Common<First, Second>>
JAXSPLICE_HOST_DEVICE Type remquo(const First& first, const Second& second, int* quotient) {
  const Type a = first, b = second;
  return less_multiple(a, b, std::remquo(scalar(a), scalar(b), quotient));
}
JAXSPLICE_DETAIL_SHARE(remquo)

template <class Value, class Slope>
JAXSPLICE_HOST_DEVICE Number<Value, Slope> modf(Number<Value, Slope> x,
                                                Number<Value, Slope>* whole) {
  ScalarOf<Value> plain;
  x = with_value(x, std::modf(scalar(x), &plain));
  *whole = plain;
  return x;
}
JAXSPLICE_DETAIL_SHARE(modf)

// The factor is applied in halves, since 2^exponent alone may be out of range.
#define JAXSPLICE_DETAIL_SCALE(name, Exponent)                                                 \
  template <class Value, class Slope>                                                          \
  JAXSPLICE_HOST_DEVICE Number<Value, Slope> name(const Number<Value, Slope>& x, Exponent n) { \
    const ScalarOf<Value> one = 1;                                                             \
    return with_value(x * std::name(one, n / 2) * std::name(one, n - n / 2),                   \
                      std::name(scalar(x), n));                                                \
  }                                                                                            \
  JAXSPLICE_DETAIL_SHARE(name)
JAXSPLICE_DETAIL_SCALE(ldexp, int)
JAXSPLICE_DETAIL_SCALE(scalbn, int)
JAXSPLICE_DETAIL_SCALE(scalbln, long)
#undef JAXSPLICE_DETAIL_SCALE

template <class Value, class Slope>
JAXSPLICE_HOST_DEVICE Number<Value, Slope> frexp(const Number<Value, Slope>& x, int* exponent) {
  const auto fraction = std::frexp(scalar(x), exponent);
  return with_value(ldexp(x, -*exponent), fraction);
}
JAXSPLICE_DETAIL_SHARE(frexp)

template <class First, class Second, class Third, class Type = Common<First, Second, Third>>
JAXSPLICE_HOST_DEVICE Type fma(const First& a, const Second& b, const Third& c) {
  return with_value(Type(a * b + c), std::fma(scalar(a), scalar(b), scalar(c)));
}
JAXSPLICE_DETAIL_SHARE(fma)

#ifdef __cpp_lib_interpolate
template <class First, class Second, class Third, class Type = Common<First, Second, Third>>
Type lerp(const First& a, const Second& b, const Third& t) {
  return with_value(Type(a + t * (b - a)), std::lerp(scalar(a), scalar(b), scalar(t)));
}
JAXSPLICE_DETAIL_SHARE_CXX(lerp)
#endif

JAXSPLICE_DETAIL_UNARY(sqrt, 0.5f / y)
JAXSPLICE_DETAIL_UNARY(cbrt, 1 / (3 * y * y))
JAXSPLICE_DETAIL_UNARY(exp, y)
JAXSPLICE_DETAIL_UNARY(exp2, y* ScalarOf<Value>(kLn2))
JAXSPLICE_DETAIL_UNARY(expm1, x < -1 ? exp(x) : y + 1)
JAXSPLICE_DETAIL_UNARY(log, 1 / x)
JAXSPLICE_DETAIL_UNARY(log2, ScalarOf<Value>(1 / kLn2) / x)
JAXSPLICE_DETAIL_UNARY(log10, ScalarOf<Value>(1 / kLn10) / x)
JAXSPLICE_DETAIL_UNARY(log1p, 1 / (1 + x))
JAXSPLICE_DETAIL_UNARY(sin, cos(x))
JAXSPLICE_DETAIL_UNARY(cos, -sin(x))
JAXSPLICE_DETAIL_UNARY(tan, 1 + y * y)
JAXSPLICE_DETAIL_UNARY(asin, 1 / sqrt((1 - x) * (1 + x)))
JAXSPLICE_DETAIL_UNARY(acos, -1 / sqrt((1 - x) * (1 + x)))
JAXSPLICE_DETAIL_UNARY(atan, 1 / (1 + x * x))
JAXSPLICE_DETAIL_UNARY(sinh, cosh(x))
JAXSPLICE_DETAIL_UNARY(cosh, sinh(x))
JAXSPLICE_DETAIL_UNARY(tanh, (1 - y) * (1 + y))
JAXSPLICE_DETAIL_UNARY(asinh, 1 / cosh(y))
JAXSPLICE_DETAIL_UNARY(acosh, 1 / (sqrt(x - 1) * sqrt(x + 1)))
JAXSPLICE_DETAIL_UNARY(atanh, 1 / ((1 - x) * (1 + x)))
JAXSPLICE_DETAIL_UNARY(erf, ScalarOf<Value>(kTwoOverRootPi) * exp(-x * x))
JAXSPLICE_DETAIL_UNARY(erfc, ScalarOf<Value>(-kTwoOverRootPi) * exp(-x * x))

// By reflection, recurrence and the asymptotic series, all of which can be differentiated again.
template <class Type>
JAXSPLICE_HOST_DEVICE Type digamma(Type x) {
  Type sum = 0;
  if (x < 0) {
    const Type angle = ScalarOf<Type>(kPi) * (x - round(x));
    sum = ScalarOf<Type>(-kPi) * cos(angle) / sin(angle);
    x = 1 - x;
  }
  for (; x < 16; x += 1) sum -= 1 / x;
  const Type inverse = 1 / x, z = inverse * inverse;
  const double series[] = {-691. / 32760, 1. / 132, -1. / 240, 1. / 252, -1. / 120, 1. / 12};
  Type tail = 0;
  for (double coefficient : series) tail = (tail + ScalarOf<Type>(coefficient)) * z;
  return sum + log(x) - inverse / 2 - tail;
}

JAXSPLICE_DETAIL_UNARY(lgamma, digamma(x))
JAXSPLICE_DETAIL_UNARY(tgamma, y* digamma(x))

JAXSPLICE_DETAIL_BINARY(pow) {
  const Value x = a.value, p = b.value;
  if (!moves(b)) {
    if (p == 0) return 1;
    if (p == 2) return a * a;
  }
  const Value y = pow(x, p);
  const auto by_base = [&]() -> Value {
    if (x == 0 && p == 0) return 0;
    if constexpr (!kIsNumber<Value>) {
      if (isfinite(y) && y != 0) return p * (y / x);
    }
    return p * pow(x, p - 1);
  };
  return {y, through(a, by_base) + through(b, [&] { return x == 0 ? Value(0) : y * log(x); })};
}

template <class First, class Second, class Third, class Type = Common<First, Second, Third>>
JAXSPLICE_HOST_DEVICE Type hypot(const First& a, const Second& b, const Third& c) {
  return hypot(hypot(Type(a), Type(b)), Type(c));
}

JAXSPLICE_DETAIL_BINARY(hypot) {
  if (a == 0 && b == 0) return tie(fabs(a), fabs(b));
  const Value y = hypot(a.value, b.value);
  return {y, a.slope.times(a.value / y) + b.slope.times(b.value / y)};
}

JAXSPLICE_DETAIL_BINARY(atan2) {
  // Scaled, since the squares may be out of range.
  const auto scale = 1 / std::fmax(std::fabs(scalar(a)), std::fabs(scalar(b)));
  const Value y = a.value * scale, x = b.value * scale, inverse = scale / (x * x + y * y);
  return {atan2(a.value, b.value), a.slope.times(x * inverse) + b.slope.times(-y * inverse)};
}

template <class Given, class Low, class High, class Type = Common<Given, Low, High>,
          std::enable_if_t<!std::is_same_v<Given, Low> || !std::is_same_v<Low, High>, int> = 0>
JAXSPLICE_HOST_DEVICE Type clamp(const Given& x, const Low& low, const High& high) {
  return min(max(Type(x), Type(low)), Type(high));
}
// Of two overloads that fit equally well, this one is more special than that of <algorithm>.
template <class Value, class Slope>
JAXSPLICE_HOST_DEVICE Number<Value, Slope> clamp(const Number<Value, Slope>& x,
                                                 const Number<Value, Slope>& low,
                                                 const Number<Value, Slope>& high) {
  return min(max(x, low), high);
}
JAXSPLICE_DETAIL_SHARE_CXX(clamp)

// What T needs as a plain float, for the calls that are unqualified. Any other function of one of
// these names is preferred, since it is more special.
namespace unqualified {

template <class... Given>
using Widest = std::enable_if_t<(std::is_arithmetic_v<Given> && ...), std::common_type_t<Given...>>;

template <class First, class Second>
JAXSPLICE_HOST_DEVICE constexpr Widest<First, Second> max(First a, Second b) {
  return a < b ? b : a;
}
template <class First, class Second>
JAXSPLICE_HOST_DEVICE constexpr Widest<First, Second> min(First a, Second b) {
  return b < a ? b : a;
}
template <class Given, class Low, class High>
JAXSPLICE_HOST_DEVICE constexpr Widest<Given, Low, High> clamp(Given x, Low low, High high) {
  return x < low ? low : high < x ? high : x;
}

}  // namespace unqualified
}  // namespace jaxsplice::detail::autodiff::math

using namespace jaxsplice::detail::autodiff::math::unqualified;

#endif  // JAXSPLICE_DETAIL_AUTODIFF_MATH_H_

// The type that stands for T in a derivative: a value, and a slope that says how the value moves.
//
// A slope is a member of a linear space, with `times` and `+`. Directions gives forward mode, and
// Link gives reverse mode. The value may itself be a Number, which gives the next order.
//
// A slope knows whether it `moves` at all. One that does not stays zero even times infinity, as
// JAX's symbolic zeros do, so that a constant such as sqrt(T(0)) cannot spoil a derivative.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_NUMBER_H_
#define JAXSPLICE_DETAIL_AUTODIFF_NUMBER_H_

#include <iosfwd>
#include <limits>
#include <type_traits>

#include "../../host_device.h"

// Whether derivatives are checked as audit.h says. A standalone library runs no code when it is
// loaded, and a GPU has no exceptions.
#if defined(__cpp_exceptions) && !defined(JAXSPLICE_DETAIL_STANDALONE) && !defined(__CUDACC__)
#define JAXSPLICE_DETAIL_AUDITS
#endif

namespace jaxsplice::detail::autodiff {

template <class Value, class Slope>
struct Number;

template <class Given>
struct Innermost {
  using Type = Given;
};
template <class Value, class Slope>
struct Innermost<Number<Value, Slope>> : Innermost<Value> {};
template <class Given>
using ScalarOf = typename Innermost<Given>::Type;

template <class Given>
inline constexpr bool kIsNumber = !std::is_same_v<ScalarOf<Given>, Given>;
template <class Given>
inline constexpr bool kIsPlain =
    std::conjunction_v<std::is_same<ScalarOf<Given>, Given>, std::is_convertible<Given, double>>;
template <class Given>
using IfPlain = std::enable_if_t<kIsPlain<Given>, int>;
template <class>
inline constexpr bool kNever = false;

template <class Given>
JAXSPLICE_HOST_DEVICE constexpr ScalarOf<Given> scalar(const Given& x) {
  if constexpr (kIsNumber<Given>) {
    return scalar(x.value);
  } else {
    return x;
  }
}

// Whether a derivative of any order passes through x.
template <class Given>
JAXSPLICE_HOST_DEVICE constexpr bool moves([[maybe_unused]] const Given& x) {
  if constexpr (kIsNumber<Given>) {
    return x.slope.moves() || moves(x.value);
  } else {
    return false;
  }
}

#define JAXSPLICE_DETAIL_FRIEND JAXSPLICE_HOST_DEVICE friend constexpr
#define JAXSPLICE_DETAIL_MIXED               \
  template <class Plain, IfPlain<Plain> = 0> \
  JAXSPLICE_DETAIL_FRIEND

template <class Value, class Slope>
struct Number {
  Value value = Value();
  Slope slope = Slope();

  Number() = default;
  JAXSPLICE_HOST_DEVICE constexpr Number(const Value& its_value, const Slope& its_slope)
      : value(its_value), slope(its_slope) {}
  template <class Plain, IfPlain<Plain> = 0>
  JAXSPLICE_HOST_DEVICE constexpr Number(const Plain& constant)
      : value(static_cast<Value>(constant)) {}

  template <class Whole, std::enable_if_t<std::is_integral_v<Whole>, int> = 0>
  JAXSPLICE_HOST_DEVICE explicit constexpr operator Whole() const {
    return static_cast<Whole>(value);
  }

  // These two exist for their messages. Only the rarest float converts implicitly, or else
  // `c ? x : 0.0` would be ambiguous; that is enough to catch a call of an overloaded function.
  template <class Float,
            std::enable_if_t<std::is_floating_point_v<Float> && !std::is_same_v<Float, long double>,
                             long> = 0>
  JAXSPLICE_HOST_DEVICE explicit operator Float() const {
    static_assert(kNever<Float>,
                  "a kernel that is differentiable casts a T to float or double, which would lose "
                  "its derivative. Keep it a T, or write js::value(x) to drop the derivative. A "
                  "rule of js::with_derivatives must get a T as an argument, and not capture it");
    return 0;
  }
  template <class Float, std::enable_if_t<std::is_same_v<Float, long double>, char> = 0>
  operator Float() const {
    static_assert(kNever<Float>,
                  "a kernel that is differentiable passes a T to a function of plain floats. For "
                  "<cmath>, write exp(x) and not std::exp(x), or include <jaxsplice/autodiff.h> "
                  "before your own headers. For another function, use js::with_derivatives, or if "
                  "its result needs no derivative, js::value(x)");
    return 0;
  }

  JAXSPLICE_DETAIL_FRIEND Number operator+(const Number& a) { return a; }
  JAXSPLICE_DETAIL_FRIEND Number operator-(const Number& a) {
    return {-a.value, a.slope.times(ScalarOf<Value>(-1))};
  }

  JAXSPLICE_DETAIL_FRIEND Number operator+(const Number& a, const Number& b) {
    return {a.value + b.value, a.slope + b.slope};
  }
  JAXSPLICE_DETAIL_FRIEND Number operator-(const Number& a, const Number& b) { return a + -b; }
  JAXSPLICE_DETAIL_FRIEND Number operator*(const Number& a, const Number& b) {
    return {a.value * b.value, a.slope.times(b.value) + b.slope.times(a.value)};
  }
  JAXSPLICE_DETAIL_FRIEND Number operator/(const Number& a, const Number& b) {
    const Value quotient = a.value / b.value, inverse = 1 / b.value;
    return {quotient, a.slope.times(inverse) + b.slope.times(-quotient * inverse)};
  }

  // A double meets a float in double, as it does in the function itself.
  JAXSPLICE_DETAIL_MIXED Number operator+(const Number& a, const Plain& b) {
    return {static_cast<Value>(a.value + b), a.slope};
  }
  JAXSPLICE_DETAIL_MIXED Number operator-(const Number& a, const Plain& b) {
    return {static_cast<Value>(a.value - b), a.slope};
  }
  JAXSPLICE_DETAIL_MIXED Number operator*(const Number& a, const Plain& b) {
    return {static_cast<Value>(a.value * b), a.slope.times(b)};
  }
  JAXSPLICE_DETAIL_MIXED Number operator/(const Number& a, const Plain& b) {
    return {static_cast<Value>(a.value / b), a.slope.times(ScalarOf<Value>(1) / b)};
  }
  JAXSPLICE_DETAIL_MIXED Number operator+(const Plain& a, const Number& b) { return b + a; }
  JAXSPLICE_DETAIL_MIXED Number operator-(const Plain& a, const Number& b) { return -b + a; }
  JAXSPLICE_DETAIL_MIXED Number operator*(const Plain& a, const Number& b) { return b * a; }
  JAXSPLICE_DETAIL_MIXED Number operator/(const Plain& a, const Number& b) {
    const auto quotient = static_cast<Value>(a / b.value);
    return {quotient, b.slope.times(-quotient / b.value)};
  }

#define JAXSPLICE_DETAIL_UPDATE(op)                                              \
  template <class Other>                                                         \
  JAXSPLICE_HOST_DEVICE constexpr Number& operator op## = (const Other& other) { \
    return *this = *this op other;                                               \
  }
  JAXSPLICE_DETAIL_UPDATE(+)
  JAXSPLICE_DETAIL_UPDATE(-)
  JAXSPLICE_DETAIL_UPDATE(*)
  JAXSPLICE_DETAIL_UPDATE(/)
#undef JAXSPLICE_DETAIL_UPDATE

  JAXSPLICE_HOST_DEVICE constexpr Number& operator++() { return *this += 1; }
  JAXSPLICE_HOST_DEVICE constexpr Number& operator--() { return *this -= 1; }
  JAXSPLICE_HOST_DEVICE constexpr Number operator++(int) {
    const Number before = *this;
    ++*this;
    return before;
  }
  JAXSPLICE_HOST_DEVICE constexpr Number operator--(int) {
    const Number before = *this;
    --*this;
    return before;
  }

#define JAXSPLICE_DETAIL_COMPARE(op)                                           \
  JAXSPLICE_DETAIL_FRIEND bool operator op(const Number& a, const Number& b) { \
    return a.value op b.value;                                                 \
  }                                                                            \
  JAXSPLICE_DETAIL_MIXED bool operator op(const Number& a, const Plain& b) {   \
    return a.value op b;                                                       \
  }                                                                            \
  JAXSPLICE_DETAIL_MIXED bool operator op(const Plain& a, const Number& b) { return a op b.value; }
  JAXSPLICE_DETAIL_COMPARE(==)
  JAXSPLICE_DETAIL_COMPARE(!=)
  JAXSPLICE_DETAIL_COMPARE(<)
  JAXSPLICE_DETAIL_COMPARE(<=)
  JAXSPLICE_DETAIL_COMPARE(>)
  JAXSPLICE_DETAIL_COMPARE(>=)
#undef JAXSPLICE_DETAIL_COMPARE

  template <class Char, class Traits>
  friend std::basic_ostream<Char, Traits>& operator<<(std::basic_ostream<Char, Traits>& stream,
                                                      const Number& x) {
    return stream << x.value;
  }
};

#undef JAXSPLICE_DETAIL_MIXED
#undef JAXSPLICE_DETAIL_FRIEND

// The Number among some arguments, if the others are plain.
template <class... Given>
struct Among {};
template <class First, class... Rest>
struct Among<First, Rest...> : std::conditional_t<kIsPlain<First>, Among<Rest...>, Among<>> {};
template <class Value, class Slope, class... Rest>
struct Among<Number<Value, Slope>, Rest...>
    : std::enable_if<((kIsPlain<Rest> || std::is_same_v<Rest, Number<Value, Slope>>) && ...),
                     Number<Value, Slope>> {};
template <class... Given>
using Common = typename Among<Given...>::type;

#ifdef JAXSPLICE_DETAIL_AUDITS
// Whether any code in the library calls numeric_limits<Given>::min(), as all of Eigen's
// factorisations do that skip zeros. That function names the second variable, which sets the first.
template <class Given>
inline bool asks_for_least __attribute__((visibility("hidden"))) = false;
template <class Given>
inline const bool kNotesLeast __attribute__((visibility("hidden"))) =
    (asks_for_least<Given> = true);
#endif

}  // namespace jaxsplice::detail::autodiff

template <class Value, class Slope>
struct std::numeric_limits<jaxsplice::detail::autodiff::Number<Value, Slope>>
    : std::numeric_limits<jaxsplice::detail::autodiff::ScalarOf<Value>> {
  using Number = jaxsplice::detail::autodiff::Number<Value, Slope>;
  static constexpr auto k_min =
      std::numeric_limits<jaxsplice::detail::autodiff::ScalarOf<Value>>::min();
  JAXSPLICE_HOST_DEVICE static constexpr Number min() {
#ifdef JAXSPLICE_DETAIL_AUDITS
    [[maybe_unused]] const bool* const noted = &jaxsplice::detail::autodiff::kNotesLeast<Number>;
#endif
    return +k_min;
  }

#define JAXSPLICE_DETAIL_LIMIT(name)                                             \
  static constexpr auto k_##name =                                               \
      std::numeric_limits<jaxsplice::detail::autodiff::ScalarOf<Value>>::name(); \
  JAXSPLICE_HOST_DEVICE static constexpr Number name() { return +k_##name; }
  JAXSPLICE_DETAIL_LIMIT(max)
  JAXSPLICE_DETAIL_LIMIT(lowest)
  JAXSPLICE_DETAIL_LIMIT(epsilon)
  JAXSPLICE_DETAIL_LIMIT(round_error)
  JAXSPLICE_DETAIL_LIMIT(infinity)
  JAXSPLICE_DETAIL_LIMIT(quiet_NaN)
  JAXSPLICE_DETAIL_LIMIT(signaling_NaN)
  JAXSPLICE_DETAIL_LIMIT(denorm_min)
#undef JAXSPLICE_DETAIL_LIMIT
};

#endif  // JAXSPLICE_DETAIL_AUTODIFF_NUMBER_H_

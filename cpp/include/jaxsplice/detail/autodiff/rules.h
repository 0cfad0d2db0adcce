// The chain rule, for a function whose partial derivatives are given.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_RULES_H_
#define JAXSPLICE_DETAIL_AUTODIFF_RULES_H_

#include <cstddef>

#include "../params.h"
#include "number.h"

namespace jaxsplice::detail::autodiff {

// The slope of x times a partial derivative, which is not computed unless x moves.
template <class Value, class Slope, class Partial>
JAXSPLICE_HOST_DEVICE Slope through(const Number<Value, Slope>& x, Partial partial) {
  return x.slope.moves() ? x.slope.times(partial()) : Slope();
}

// Fails the call. Code that cannot throw gets a NaN for its derivative.
JAXSPLICE_HOST_DEVICE inline float refuse([[maybe_unused]] const char* message) {
#if defined(__cpp_exceptions) && !defined(__CUDA_ARCH__)
  throw message;
#else
  return __builtin_nanf("");
#endif
}

// An argument without its outermost slope.
template <class Given>
JAXSPLICE_HOST_DEVICE const auto& lowered(const Given& x) {
  if constexpr (kIsNumber<Given>) {
    return x.value;
  } else {
    return x;
  }
}

// The first Number among any arguments, or void.
template <class... Given>
struct FirstNumber {
  using Type = void;
};
template <class First, class... Rest>
struct FirstNumber<First, Rest...> : FirstNumber<Rest...> {};
template <class Value, class Slope, class... Rest>
struct FirstNumber<Number<Value, Slope>, Rest...> {
  using Type = Number<Value, Slope>;
};

template <int Place, class Rule>
struct Partial {
  Rule rule;
};

template <class Function, class Order, class... Rule>
struct Ruled;

template <class Function, int... Place, class... Rule>
struct Ruled<Function, Indices<Place...>, Rule...> : Partial<Place, Rule>... {
  Function function;

  template <class... Argument>
  JAXSPLICE_HOST_DEVICE auto operator()(const Argument&... x) const {
    static_assert(sizeof...(Argument) == sizeof...(Rule),
                  "a kernel must give js::with_derivatives one rule for each argument of the "
                  "function; nullptr stands for none");
    using Result = typename FirstNumber<Argument...>::Type;
    if constexpr (std::is_void_v<Result>) {
      return function(x...);
    } else {
      Result y;
      y.value = static_cast<decltype(y.value)>((*this)(lowered(x)...));
      ((y.slope = y.slope + term(Partial<Place, Rule>::rule, x, y, lowered(x)...)), ...);
      return y;
    }
  }

 private:
  template <class Its, class Argument, class Value, class Slope, class... Lowered>
  JAXSPLICE_HOST_DEVICE static Slope term([[maybe_unused]] const Its& rule,
                                          [[maybe_unused]] const Argument& argument,
                                          const Number<Value, Slope>& y,
                                          [[maybe_unused]] const Lowered&... x) {
    if constexpr (kIsNumber<Argument>) {
      if (argument.slope.moves()) return argument.slope.times(apply(rule, y.value, x...));
    }
    return Slope();
  }

  template <class Its, class Value, class... Lowered>
  JAXSPLICE_HOST_DEVICE static Value apply([[maybe_unused]] const Its& rule,
                                           [[maybe_unused]] const Value& y,
                                           [[maybe_unused]] const Lowered&... x) {
    if constexpr (std::is_same_v<Its, std::nullptr_t>) {
      return refuse(
          "it needs the derivative in an argument that js::with_derivatives has no rule for. Give "
          "the rule, or pass the argument through js::stop_gradient");
    } else if constexpr (std::is_invocable_v<Its, Lowered...>) {
      return static_cast<Value>(rule(x...));
    } else if constexpr (std::is_invocable_v<Its, Lowered..., Value>) {
      return static_cast<Value>(rule(x..., y));
    } else {
      static_assert(kIsNumber<Value>,
                    "a kernel must give js::with_derivatives rules that take the function's "
                    "arguments, and optionally then its result");
      if (!(moves(x) || ...)) return apply(rule, scalar(y), scalar(x)...);
      return refuse(
          "a higher derivative needs that of a rule of js::with_derivatives, which takes only "
          "plain floats. Give the rule `auto` parameters, and call only what is differentiable");
    }
  }
};

}  // namespace jaxsplice::detail::autodiff

#endif  // JAXSPLICE_DETAIL_AUTODIFF_RULES_H_

// Compares the C++ declaration of a Fortran procedure with the prototype that gfortran gives it.
// _toolchain/declarations.py writes the assertions that use this.
#ifndef JAXSPLICE_DETAIL_FORTRAN_CHECK_H_
#define JAXSPLICE_DETAIL_FORTRAN_CHECK_H_

#include <complex>
#include <type_traits>

namespace jaxsplice::detail::fortran {

struct Undeclared {};  // the type of a name that the source does not declare
struct Unknown {};     // stands for a type of Fortran's that is not compared

template <class Number>
struct PartOf {
  using Type = Number;
};
template <class Part>
struct PartOf<std::complex<Part>> {
  using Type = Part;
};

// A struct or a void may stand for anything, and an array of floats for one of complex numbers.
template <class Declared, class True>
constexpr bool is_same_number() {
  using Mine = typename PartOf<std::remove_cv_t<std::remove_all_extents_t<Declared>>>::Type;
  using Theirs = typename PartOf<True>::Type;
  if constexpr (std::is_arithmetic_v<Mine> && std::is_arithmetic_v<Theirs>) {
    return sizeof(Mine) == sizeof(Theirs) && std::is_integral_v<Mine> == std::is_integral_v<Theirs>;
  }
  return true;
}

template <class Declared, class True>
constexpr bool is_same_parameter() {
  if constexpr (std::is_same_v<True, Unknown>) {
    return true;
  } else if constexpr (std::is_reference_v<Declared>) {
    return std::is_pointer_v<True> &&
           is_same_number<std::remove_reference_t<Declared>, std::remove_pointer_t<True>>();
  } else {
    return std::is_pointer_v<Declared> == std::is_pointer_v<True> &&
           is_same_number<std::remove_pointer_t<Declared>, std::remove_pointer_t<True>>();
  }
}

template <class... Type>
struct Types {};

// After the parameters come the hidden lengths of `Strings` strings, which may be left out.
template <int Strings, class... Declared>
constexpr bool are_same(Types<Declared...>, Types<>) {
  return sizeof...(Declared) <= Strings;
}
template <int Strings, class True, class... More>
constexpr bool are_same(Types<>, Types<True, More...>) {
  return false;
}
template <int Strings, class Declared, class... Others, class True, class... More>
constexpr bool are_same(Types<Declared, Others...>, Types<True, More...>) {
  return is_same_parameter<Declared, True>() &&
         are_same<Strings>(Types<Others...>(), Types<More...>());
}

// A subroutine is often declared to return an int, which does no harm.
template <int Strings, class TrueResult, class... True, class Result, class... Declared>
constexpr bool matches(Result (*)(Declared...), Types<TrueResult, True...>) {
  return is_same_number<Result, TrueResult>() &&
         are_same<Strings>(Types<Declared...>(), Types<True...>());
}
template <int Strings>
constexpr bool matches(...) {
  return true;
}

}  // namespace jaxsplice::detail::fortran

#endif  // JAXSPLICE_DETAIL_FORTRAN_CHECK_H_

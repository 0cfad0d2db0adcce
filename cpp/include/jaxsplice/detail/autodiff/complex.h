// sqrt and pow of std::complex<T>. The library's own single out the axes, and lose derivatives
// there.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_COMPLEX_H_
#define JAXSPLICE_DETAIL_AUTODIFF_COMPLEX_H_

#include "math.h"

// <complex> itself would double the time that a small template takes to build.
#if defined(__GLIBCXX__)
namespace std {
_GLIBCXX_BEGIN_NAMESPACE_VERSION
template <class>
class complex;
_GLIBCXX_END_NAMESPACE_VERSION
}  // namespace std
#elif __has_include(<__fwd/complex.h>)
#include <__fwd/complex.h>
#else
#include <complex>
#endif

namespace jaxsplice::detail::autodiff::complexes {

template <class Value, class Slope>
using Complex = std::complex<Number<Value, Slope>>;

template <class Value, class Slope>
std::complex<Value> lowered(const Complex<Value, Slope>& z) {
  return {z.real().value, z.imag().value};
}

// `y`, with the slope of `z` times a derivative.
template <class Value, class Slope>
Complex<Value, Slope> chain(const std::complex<Value>& y, const Complex<Value, Slope>& z,
                            const std::complex<Value>& by) {
  const Slope real = z.real().slope, imag = z.imag().slope;
  return {Number<Value, Slope>(y.real(), real.times(by.real()) + imag.times(-by.imag())),
          Number<Value, Slope>(y.imag(), real.times(by.imag()) + imag.times(by.real()))};
}

template <class Value, class Slope>
Complex<Value, Slope> sqrt(const Complex<Value, Slope>& z) {
  const std::complex<Value> y = sqrt(lowered(z));
  return chain(y, z, Value(0.5) / y);
}

template <class Value, class Slope>
Complex<Value, Slope> pow(const Complex<Value, Slope>& base, const Complex<Value, Slope>& power) {
  const std::complex<Value> z = lowered(base), p = lowered(power), zero, one(1);
  if (p == zero && !moves(power.real()) && !moves(power.imag())) return Number<Value, Slope>(1);
  const std::complex<Value> y = pow(z, p);
  const std::complex<Value> by_base = z == zero && p == one ? one : p * pow(z, p - one);
  return chain(y, base, by_base) + chain(zero, power, z == zero ? zero : y * log(z));
}
template <class Value, class Slope>
Complex<Value, Slope> pow(const Complex<Value, Slope>& base, const Number<Value, Slope>& power) {
  return pow(base, Complex<Value, Slope>(power));
}
template <class Value, class Slope>
Complex<Value, Slope> pow(const Number<Value, Slope>& base, const Complex<Value, Slope>& power) {
  return pow(Complex<Value, Slope>(base), power);
}

}  // namespace jaxsplice::detail::autodiff::complexes

namespace std {
using ::jaxsplice::detail::autodiff::complexes::pow;
using ::jaxsplice::detail::autodiff::complexes::sqrt;
}  // namespace std

#endif  // JAXSPLICE_DETAIL_AUTODIFF_COMPLEX_H_

// Turns a function template into a JAX operation with exact derivatives of every order.
//
//   #include <jaxsplice/autodiff.h>
//
//   template <class T>
//   void decay(js::In<T, 1> p, T t, T& y, int terms) {
//     y = 0;
//     for (int k = 0; k < terms; ++k) y += p[2 * k] * exp(-p[2 * k + 1] * t);
//   }
//   JAXSPLICE_DIFFERENTIABLE(decay, "(k),()->(); terms", decay);
//
// The function itself has T as float and as double. In a derivative, T is a class that behaves like
// one of those. Operands and results of type T have derivatives, and no others do.
#ifndef JAXSPLICE_AUTODIFF_H_
#define JAXSPLICE_AUTODIFF_H_

#include "detail/autodiff/complex.h"
#include "detail/autodiff/eigen.h"
#include "detail/autodiff/kernels.h"
#include "detail/autodiff/special.h"
#include "kernel.h"

namespace jaxsplice {

// The float or the double behind T.
template <class Type>
using Plain = detail::autodiff::ScalarOf<Type>;

// x as a plain float or double. No derivative passes through it.
template <class Type>
JAXSPLICE_HOST_DEVICE constexpr Plain<Type> value(const Type& x) {
  return detail::autodiff::scalar(x);
}

// The same, but still a T.
template <class Type>
JAXSPLICE_HOST_DEVICE constexpr Type stop_gradient(const Type& x) {
  return value(x);
}

// Makes a function of plain floats callable on T, given its partial derivative in each argument:
//
//   js::with_derivatives(gsl_sf_bessel_K0, [](auto x) { return -bessel_k1(x); })(x)
//
// A rule takes the function's arguments, and optionally then its result. Higher derivatives need it
// to take them as `auto`. An argument that has no derivative, such as an integer, gets nullptr.
template <class Function, class... Rule>
JAXSPLICE_HOST_DEVICE constexpr auto with_derivatives(Function function, Rule... rule) {
  using Order = typename detail::MakeIndices<sizeof...(Rule)>::Type;
  return detail::autodiff::Ruled<Function, Order, Rule...>{{rule}..., function};
}

}  // namespace jaxsplice

namespace js = jaxsplice;

// Defines the kernel `name` from a signature, as for JAXSPLICE_KERNEL, and the name of a template
// with the one parameter T. Use it at namespace scope.
#define JAXSPLICE_DIFFERENTIABLE(name, signature, function) \
  JAXSPLICE_DIFFERENTIABLE_DOC(name, signature, nullptr, function)

// The same, with a text for Python's help().
#define JAXSPLICE_DIFFERENTIABLE_DOC(name, signature, doc, function)                       \
  namespace {                                                                              \
  struct jaxsplice_family_##name {                                                         \
    template <class JaxspliceType>                                                         \
    using Adapter =                                                                        \
        ::jaxsplice::detail::AdapterFor<decltype(&function<JaxspliceType>),                \
                                        ::jaxsplice::detail::count_attributes(signature)>; \
    template <class JaxspliceType>                                                         \
    static constexpr auto kGiven = &function<JaxspliceType>;                               \
    JAXSPLICE_DETAIL_DECLARED(signature);                                                  \
    static constexpr int kAttributes = Adapter<float>::kAttributes;                        \
  };                                                                                       \
  }                                                                                        \
  JAXSPLICE_DETAIL_DIFFERENTIABLE(jaxsplice_family_##name, jaxsplice_kernel_##name,        \
                                  jaxsplice_kernel_##name##__derivative, #name, signature, doc)

#define JAXSPLICE_DETAIL_FUNCTION(Family, symbol, name, signature, doc) \
  JAXSPLICE_DETAIL_DEFINE(                                              \
      symbol, ::jaxsplice::detail::autodiff::describe<                  \
                  ::jaxsplice::detail::autodiff::Differentiable<Family>>(name, signature, doc))

// js.cpp.load builds the function alone, and later each derivative that it needs. It then names the
// kernel in JAXSPLICE_DETAIL_OF, and gives the arguments of Requested in JAXSPLICE_DETAIL_REQUEST.
#if defined(JAXSPLICE_DETAIL_REQUEST)
#define JAXSPLICE_DETAIL_DIFFERENTIABLE(Family, symbol, companion, name, signature, doc)          \
  JAXSPLICE_DETAIL_DEFINE(                                                                        \
      companion,                                                                                  \
      ::jaxsplice::detail::autodiff::describe_if<                                                 \
          ::jaxsplice::detail::autodiff::equal(name, JAXSPLICE_DETAIL_TEXT(JAXSPLICE_DETAIL_OF)), \
          ::jaxsplice::detail::autodiff::Requested<Family, JAXSPLICE_DETAIL_REQUEST>>(            \
          name "__derivative"))
#elif defined(JAXSPLICE_DETAIL_ON_DEMAND)
#define JAXSPLICE_DETAIL_DIFFERENTIABLE(Family, symbol, companion, name, signature, doc) \
  JAXSPLICE_DETAIL_FUNCTION(Family, symbol, name, signature, doc)
#else
#include "detail/autodiff/reductions.h"
#define JAXSPLICE_DETAIL_DIFFERENTIABLE(Family, symbol, companion, name, signature, doc)         \
  JAXSPLICE_DETAIL_FUNCTION(Family, symbol, name, signature, doc);                               \
  JAXSPLICE_DETAIL_DEFINE(                                                                       \
      companion,                                                                                 \
      ::jaxsplice::detail::autodiff::describe<::jaxsplice::detail::autodiff::TwoOrders<Family>>( \
          name "__derivative", "", nullptr))
#endif

#endif  // JAXSPLICE_AUTODIFF_H_

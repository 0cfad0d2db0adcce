// The special functions of <cmath> and of POSIX, for Numbers. The value is always the library's.
// The derivatives come from a recurrence, or from an algorithm that holds at every point.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_SPECIAL_H_
#define JAXSPLICE_DETAIL_AUTODIFF_SPECIAL_H_

#include "math.h"

namespace jaxsplice::detail::autodiff::math {

#define JAXSPLICE_DETAIL_BESSEL(name)                                                             \
  using ::name##n;                                                                                \
  template <class Value, class Slope>                                                             \
  JAXSPLICE_HOST_DEVICE Number<Value, Slope> name##n(int n, const Number<Value, Slope>& x) {      \
    return {static_cast<Value>(name##n(n, x.value)),                                              \
            through(x, [&] { return (name##n(n - 1, x.value) - name##n(n + 1, x.value)) / 2; })}; \
  }                                                                                               \
  JAXSPLICE_DETAIL_CHAIN(name##0, , -name##n(1, x))                                               \
  JAXSPLICE_DETAIL_CHAIN(name##1, , (name##0(x) - name##n(2, x)) / 2)                             \
  JAXSPLICE_DETAIL_SHARE_POSIX(name##n)                                                           \
  JAXSPLICE_DETAIL_SHARE_POSIX(name##0) JAXSPLICE_DETAIL_SHARE_POSIX(name##1)
#if defined(_XOPEN_SOURCE) || defined(_GNU_SOURCE)
JAXSPLICE_DETAIL_BESSEL(j)
JAXSPLICE_DETAIL_BESSEL(y)
#endif
#undef JAXSPLICE_DETAIL_BESSEL

#ifdef _GNU_SOURCE
JAXSPLICE_DETAIL_CHAIN(exp10, , y* ScalarOf<Value>(kLn10))
JAXSPLICE_DETAIL_SHARE_POSIX(exp10)
#endif

// libc++ lacks these. They are for the CPU alone.
#if defined(__STDCPP_MATH_SPEC_FUNCS__) || defined(__cpp_lib_math_special_functions)

// A stand-in lets a float be passed without std::, and gives way to a function of the user's.
#define JAXSPLICE_DETAIL_SPECIAL(name)                                                       \
  JAXSPLICE_DETAIL_IN_STD(name) JAXSPLICE_DETAIL_BY_ARGUMENT(name, ) namespace unqualified { \
    template <class... Given, class = Widest<Given...>>                                      \
    auto name(Given... x) {                                                                  \
      return std::name(x...);                                                                \
    }                                                                                        \
  }

// Not for unqualified calls, since many programs have a constant of this name.
template <class First, class Second, class Type = Common<First, Second>>
Type beta(const First& a, const Second& b) {
  const Type logarithm = lgamma(Type(a)) + lgamma(Type(b)) - lgamma(Type(a + b));
  return exp(with_value(logarithm, 0)) * std::beta(scalar(a), scalar(b));
}
JAXSPLICE_DETAIL_IN_STD(beta)

JAXSPLICE_DETAIL_CHAIN(expint, std, exp(x) / x)
JAXSPLICE_DETAIL_SPECIAL(expint)

// C'(nu) = (down C(nu - 1) + up C(nu + 1)) / 2. The library has no negative orders, so below 1 a
// form with nu / x takes its place.
#define JAXSPLICE_DETAIL_CYLINDER(name, down, up)                                             \
  using std::name;                                                                            \
  template <class Order, class Argument, class Type = Common<Order, Argument>>                \
  Type name(const Order& order, const Argument& argument) {                                   \
    if (moves(order)) {                                                                       \
      return Type(order) * refuse("it needs the derivative of " #name                         \
                                  " in its order. Pass the order through js::stop_gradient"); \
    }                                                                                         \
    const Type a = argument;                                                                  \
    const auto nu = scalar(Type(order));                                                      \
    const auto x = a.value, y = name(nu, x);                                                  \
    return {y, through(a, [&] {                                                               \
              const auto above = up * name(nu + 1, x);                                        \
              if (nu == 0) return above;                                                      \
              return nu < 1 ? nu / x * y + above : (down * name(nu - 1, x) + above) / 2;      \
            })};                                                                              \
  }                                                                                           \
  JAXSPLICE_DETAIL_SPECIAL(name)
JAXSPLICE_DETAIL_CYLINDER(cyl_bessel_j, 1, -1)
JAXSPLICE_DETAIL_CYLINDER(cyl_neumann, 1, -1)
JAXSPLICE_DETAIL_CYLINDER(cyl_bessel_i, 1, 1)
JAXSPLICE_DETAIL_CYLINDER(cyl_bessel_k, -1, -1)
#undef JAXSPLICE_DETAIL_CYLINDER

// `partial` is an expression in the degree n and the argument x.
#define JAXSPLICE_DETAIL_DEGREE(name, partial)                           \
  using std::name;                                                       \
  template <class Value, class Slope>                                    \
  Number<Value, Slope> name(unsigned n, const Number<Value, Slope>& a) { \
    const Value x = a.value;                                             \
    return {name(n, x), through(a, [&] { return Value(partial); })};     \
  }                                                                      \
  JAXSPLICE_DETAIL_SPECIAL(name)
#define JAXSPLICE_DETAIL_SPHERE(name) \
  JAXSPLICE_DETAIL_DEGREE(name,       \
                          ((n ? n * name(n - 1, x) : 0) - (n + 1) * name(n + 1, x)) / (2 * n + 1))
JAXSPLICE_DETAIL_SPHERE(sph_bessel)
JAXSPLICE_DETAIL_SPHERE(sph_neumann)
JAXSPLICE_DETAIL_DEGREE(hermite, n ? 2 * n * hermite(n - 1, x) : 0)
#undef JAXSPLICE_DETAIL_SPHERE
#undef JAXSPLICE_DETAIL_DEGREE

using std::assoc_laguerre;
template <class Value, class Slope>
Number<Value, Slope> assoc_laguerre(unsigned n, unsigned m, const Number<Value, Slope>& x) {
  return {assoc_laguerre(n, m, x.value),
          through(x, [&] { return n ? -assoc_laguerre(n - 1, m + 1, x.value) : 0; })};
}
JAXSPLICE_DETAIL_SPECIAL(assoc_laguerre)

template <class Value, class Slope>
Number<Value, Slope> laguerre(unsigned n, const Number<Value, Slope>& x) {
  return assoc_laguerre(n, 0, x);
}
JAXSPLICE_DETAIL_SPECIAL(laguerre)

// The function of this degree and order m, from `first`, which is that of degree m.
template <class Type>
Type raise_legendre(unsigned degree, unsigned m, const Type& x, const Type& first) {
  Type below = 0, current = degree < m ? Type(0) : first;
  for (unsigned l = m; l < degree; ++l) {
    const Type above = ((2 * l + 1) * x * current - (l + m) * below) / (l - m + 1);
    below = current;
    current = above;
  }
  return current;
}

template <class Value, class Slope>
Number<Value, Slope> assoc_legendre(unsigned degree, unsigned m, const Number<Value, Slope>& x) {
  const auto first = pow((1 - x) * (1 + x), m / 2.0f) * std::assoc_legendre(m, m, 0.0);
  return with_value(raise_legendre(degree, m, x, first), std::assoc_legendre(degree, m, scalar(x)));
}
JAXSPLICE_DETAIL_SPECIAL(assoc_legendre)

template <class Value, class Slope>
Number<Value, Slope> legendre(unsigned degree, const Number<Value, Slope>& x) {
  return assoc_legendre(degree, 0, x);
}
JAXSPLICE_DETAIL_SPECIAL(legendre)

// The ladder operators give the derivative from the two neighbouring orders. Like the library,
// this takes the angle into [0, pi].
using std::sph_legendre;
template <class Value, class Slope>
Number<Value, Slope> sph_legendre(unsigned degree, unsigned m, const Number<Value, Slope>& angle) {
  const auto neighbour = [&](unsigned order, double product) {
    return order > degree ? 0 : sqrt(product) * sph_legendre(degree, order, angle.value);
  };
  return {sph_legendre(degree, m, angle.value), through(angle, [&] {
            if (m > degree) return Value(0);
            const Value up(neighbour(m + 1, (degree - m) * (degree + m + 1.0)));
            if (m == 0) return sin(scalar(angle)) < 0 ? -up : up;
            const Value down(neighbour(m - 1, (degree + m) * (degree - m + 1.0)));
            return (up - down) / (sin(scalar(angle)) < 0 ? -2 : 2);
          })};
}
JAXSPLICE_DETAIL_SPECIAL(sph_legendre)

// By reflection and Euler-Maclaurin summation.
template <class Value, class Slope>
Number<Value, Slope> riemann_zeta(const Number<Value, Slope>& s) {
  using Type = Number<Value, Slope>;
  const auto exact = std::riemann_zeta(scalar(s));
  if (s < -0.5) {
    const Type size = exp(s * log(2 * kPi) + lgamma(1 - s)) / kPi;
    return with_value(size * sin(s * (kPi / 2)) * riemann_zeta(1 - s), exact);
  }
  constexpr int kTerms = 12;
  const Type last = pow(kTerms, -s);
  Type sum = last * kTerms / (s - 1) + last / 2, term = last * s / (2 * kTerms);
  for (int k = 2; k < kTerms; ++k) sum += pow(k, -s);
  const double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
  int k = 2;
  for (double number : bernoulli) {
    sum += number * term;
    term *= (s + k - 1) * (s + k) / ((k + 1) * (k + 2) * kTerms * kTerms);
    k += 2;
  }
  return with_value(sum, exact);
}
JAXSPLICE_DETAIL_SPECIAL(riemann_zeta)

// Carlson's R_C(x, y). Arguments that are equal may still move apart, so it takes at least `steps`.
template <class Type>
Type carlson_c(Type x, Type y, int steps) {
  for (; steps > 0 || fabs(scalar(x) - scalar(y)) > 0.002 * scalar(y); --steps) {
    const Type shift = 2 * sqrt(x * y) + y;
    x = (x + shift) / 4, y = (y + shift) / 4;
  }
  const Type mean = (x + 2 * y) / 3, s = y / mean - 1;
  return (1 + s * s * (3. / 10 + s * (1. / 7 + s * (3. / 8 + s * (9. / 22))))) / sqrt(mean);
}

// The integral of (1 + factor sin^2 / (1 - n sin^2)) / sqrt(1 - k^2 sin^2), up to an acute angle.
// All three kinds of elliptic integral have this form, which is made of Carlson's R_F and R_J. Each
// duplication brings their arguments four times closer, until the mean can stand for them all.
template <class Type>
Type elliptic(const Type& k, const Type& n, const Type& factor, const Type& sine,
              const Type& cosine) {
  const Type square = sine * sine;
  Type x = cosine * cosine, y = 1 - k * k * square, z = 1, p = 1 - n * square, third = 0;
  ScalarOf<Type> weight = 1;
  for (int step = 0; step < (sizeof(weight) == 4 ? 10 : 17); ++step, weight /= 4) {
    const Type a = step == 0 ? cosine : sqrt(x), b = sqrt(y), c = sqrt(z);
    const Type shift = a * b + b * c + c * a, alpha = p * (a + b + c) + a * b * c;
    const bool is_simple = n == 0 && !moves(n);
    third +=
        3 * weight *
        (is_simple ? 1 / alpha : carlson_c(alpha * alpha, p * (p + shift) * (p + shift), 6 - step));
    x = (x + shift) / 4, y = (y + shift) / 4, z = (z + shift) / 4, p = (p + shift) / 4;
  }
  third += weight * pow((x + y + z + 2 * p) / 5, -1.5f);
  return sine * (1 / sqrt((x + y + z) / 3) + factor * square * third / 3);
}

template <class Type>
Type elliptic(const Type& k, const Type& n, const Type& factor) {
  return elliptic<Type>(k, n, factor, 1, 0);
}

template <class Type>
Type elliptic(const Type& k, const Type& n, const Type& factor, const Type& angle) {
  const double turns = round(scalar(angle) / kPi);
  const Type rest = angle - turns * kPi, part = elliptic(k, n, factor, sin(rest), cos(rest));
  return turns == 0 ? part : part + 2 * turns * elliptic(k, n, factor);
}

#define JAXSPLICE_DETAIL_ELLIPTIC(name, factor)                                    \
  template <class Modulus, class... Angle, class Type = Common<Modulus, Angle...>> \
  Type name(const Modulus& k, const Angle&... angle) {                             \
    return with_value(elliptic<Type>(k, 0, factor, angle...),                      \
                      std::name(scalar(k), scalar(angle)...));                     \
  }                                                                                \
  JAXSPLICE_DETAIL_SPECIAL(name)
JAXSPLICE_DETAIL_ELLIPTIC(comp_ellint_1, 0)
JAXSPLICE_DETAIL_ELLIPTIC(ellint_1, 0)
JAXSPLICE_DETAIL_ELLIPTIC(comp_ellint_2, -k* k)
JAXSPLICE_DETAIL_ELLIPTIC(ellint_2, -k* k)
#undef JAXSPLICE_DETAIL_ELLIPTIC

#define JAXSPLICE_DETAIL_ELLIPTIC(name)                                   \
  template <class Modulus, class Second, class... Angle,                  \
            class Type = Common<Modulus, Second, Angle...>>               \
  Type name(const Modulus& k, const Second& n, const Angle&... angle) {   \
    return with_value(elliptic<Type>(k, n, n, angle...),                  \
                      std::name(scalar(k), scalar(n), scalar(angle)...)); \
  }                                                                       \
  JAXSPLICE_DETAIL_SPECIAL(name)
JAXSPLICE_DETAIL_ELLIPTIC(comp_ellint_3)
JAXSPLICE_DETAIL_ELLIPTIC(ellint_3)
#undef JAXSPLICE_DETAIL_ELLIPTIC
#undef JAXSPLICE_DETAIL_SPECIAL

#endif

}  // namespace jaxsplice::detail::autodiff::math

#endif  // JAXSPLICE_DETAIL_AUTODIFF_SPECIAL_H_

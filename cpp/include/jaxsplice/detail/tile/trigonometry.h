// Trigonometry for scalars and vectors, by Taylor's series on a reduced argument. Only an angle of
// over 1e13 goes to the C library, which knows enough digits of pi.
#ifndef JAXSPLICE_DETAIL_TILE_TRIGONOMETRY_H_
#define JAXSPLICE_DETAIL_TILE_TRIGONOMETRY_H_

#include "math.h"

namespace jaxsplice::tile {

constexpr double sine_term(int k) { return (k % 2 ? -1 : 1) * inverse_factorial(2 * k + 1); }
constexpr double cosine_term(int k) { return (k % 2 ? -1 : 1) * inverse_factorial(2 * k); }
constexpr double atan_term(int k) { return (k % 2 ? -1. : 1.) / (2 * k + 1); }

// c - n factor, where that cancels most digits.
template <class X>
JAXSPLICE_OP X minus_multiple(X c, X n, double factor) {
  if constexpr (kFuses<X>) return scale_add(n, -factor, c);
  const X product = n * Element<X>(factor);
  return (c - product) - rest_of_product(n, splat<X>(factor), product);
}

// x = turns pi / 2 + r, with the sine and the cosine of r.
template <class X>
struct Quadrant {
  JAXSPLICE_OP explicit Quadrant(X x) {
    const Whole<X> n(x, 2 / kPi);
    X r = minus_multiple(x, n.value, kSingle<X> ? 0x1.921fb6p+0 : 0x1.921fb54442d18p+0);
    r = minus_multiple(r, n.value, kSingle<X> ? -0x1.777a5cp-25 : 0x1.1a62633145c07p-54);
    r = scale_add(n.value, kSingle<X> ? 0x1.ee59dap-50 : 0x1.f1976b7ed8fbcp-110, r);
    const X z = r * r;
    turns = n.number;
    sine = mul_add(r * z, series<sine_term, 1, kSingle<X> ? 4 : 8>(z), r);
    cosine = series<cosine_term, 0, kSingle<X> ? 5 : 8>(z);
  }
  // Of x plus so many quarter turns.
  JAXSPLICE_OP X sine_after(int more) const {
    const Bits<X> quadrant = turns + more;
    return bit_cast<X>(bits((quadrant & 1) != 0 ? cosine : sine) ^ (quadrant & 2)
                                                                       << (kWidth<X> - 2));
  }
  Bits<X> turns;
  X sine, cosine;
};

// Returns function(x), computed in doubles. A wide vector goes by halves, which each fill a
// register.
template <class X, class Function>
JAXSPLICE_OP X in_doubles(X x, Function function) {
  if constexpr (kSingle<X> && kLanes<X> > 2) {
    Vector<float, kLanes<X> / 2> halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
#pragma GCC unroll 1
    for (auto& half : halves) half = cast<float>(function(cast<double>(half)));
    __builtin_memcpy(&x, halves, sizeof x);
    return x;
  } else {
    return cast<Element<X>>(function(cast<double>(x)));
  }
}

template <class X, class Function>
__attribute__((noinline)) X rarely_in_doubles(X x, Function function) {
  return in_doubles(x, function);
}

// `y`, but for the angles that are too large for Quadrant. Vectors of floats first try `again`.
template <class X, class Again, class Exact>
JAXSPLICE_OP X unless_large(X x, X y, Again again, Exact exact) {
  const auto is_large = abs(x) > Element<X>(kSingle<X> ? 1e5 : 1e13);
  if (__builtin_expect(!any(is_large), 1)) return y;
  if constexpr (kSingle<X> && kLanes<X> > 1) {
    return is_large ? rarely_in_doubles(x, again) : y;
  } else {
    return is_large ? lane_by_lane(exact, x) : y;
  }
}

// The size of x is reduced, so that -0 keeps its sign.
template <class X>
JAXSPLICE_OP X odd_function(X of_size, X x) {
  return bit_cast<X>(bits(of_size) ^ (bits(x) & kSignBit<X>));
}

template <class X>
JAXSPLICE_OP X sin(X x) {
  const X y = odd_function(Quadrant<X>(abs(x)).sine_after(0), x);
  return unless_large(
      x, y, [](auto wide) { return sin(wide); },
      [](Element<X> each) { return Element<X>(__builtin_sin(each)); });
}

template <class X>
JAXSPLICE_OP X cos(X x) {
  const X y = Quadrant<X>(abs(x)).sine_after(1);
  return unless_large(
      x, y, [](auto wide) { return cos(wide); },
      [](Element<X> each) { return Element<X>(__builtin_cos(each)); });
}

template <class X>
JAXSPLICE_OP X tan(X x) {
  const Quadrant<X> angle(abs(x));
  const auto is_odd = (angle.turns & 1) != 0;
  const X top = is_odd ? -angle.cosine : angle.sine, bottom = is_odd ? angle.sine : angle.cosine;
  const X y = odd_function(top / bottom, x);
  return unless_large(
      x, y, [](auto wide) { return tan(wide); },
      [](Element<X> each) { return Element<X>(__builtin_tan(each)); });
}

// The angle of (x, y) for y >= 0, from the nearest multiple of pi / 4.
template <class X>
JAXSPLICE_OP X upper_angle(X y, X x) {
  const X a = abs(x), one = splat<X>(1);
  const auto is_flat = y * Element<X>(2) <= a, is_steep = a * Element<X>(2) < y;
  const X top = is_flat ? y : is_steep ? -a : y - a, bottom = is_flat ? a : is_steep ? y : y + a;
  const X t = top == 0 ? X{} : top / bottom, z = t * t;
  const X rest = mul_add(t * z, series<atan_term, 1, kSingle<X> ? 10 : 24>(z), t);
  const X eighths = is_flat ? X{} : is_steep ? 2 * one : one;
  const auto is_left = Signed<X>(bits(x)) < 0;
  const Pair<X> eighth = pair<X>(kPi / 4, 0x1.1a62633145c07p-55);
  const X count = is_left ? 4 - eighths : eighths;
  return mul_add(count, eighth.high, mul_add(count, eighth.low, is_left ? -rest : rest));
}

template <class X>
JAXSPLICE_OP X atan2(X y, X x) {
  // Two infinities count as equal, and a sum of two large numbers must not overflow.
  const X one = splat<X>(1), larger = greater(abs(x), abs(y));
  const auto are_infinite = (abs(x) == kInfinity<X>)&(abs(y) == kInfinity<X>);
  const X scale = larger > Element<X>(0x1p100) ? one / 4 : one;
  const X angle = upper_angle(are_infinite ? one : abs(y) * scale,
                              are_infinite ? with_sign_of(one, x) : x * scale);
  return with_sign_of(angle, y);
}

template <class X>
JAXSPLICE_OP X atan(X x) {
  return with_sign_of(upper_angle(abs(x), splat<X>(1)), x);
}

template <class X>
JAXSPLICE_OP X other_side(X x) {
  return sqrt(kFuses<X> ? mul_add(-x, x, splat<X>(1)) : (1 - x) * (1 + x));
}

template <class X>
JAXSPLICE_OP X asin(X x) {
  return with_sign_of(upper_angle(abs(x), abs(other_side(x))), x);
}

template <class X>
JAXSPLICE_OP X acos(X x) {
  return upper_angle(other_side(x), x);
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_TRIGONOMETRY_H_

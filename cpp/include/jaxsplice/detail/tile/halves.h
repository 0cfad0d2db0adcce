// 16-bit floats for generated code, which keeps their bits in a uint16_t and computes in float.
// They round as the classes of jaxsplice/half.h do, and tests/cpp/tile_test.cc holds them to that.
#ifndef JAXSPLICE_DETAIL_TILE_HALVES_H_
#define JAXSPLICE_DETAIL_TILE_HALVES_H_

#include "ops.h"

namespace jaxsplice::tile {

// The nearest float that a bfloat16 can hold.
template <class X>
JAXSPLICE_OP X round_as_bfloat16(X x) {
  const Bits<X> nearest = bits(x) + 0x7fff + (bits(x) >> 16 & 1);
  return bit_cast<X>((x != x ? bits(x) | 0x400000 : nearest) & 0xffff0000);
}

template <class X>
JAXSPLICE_OP Like<uint16_t, X> to_bfloat16(X x) {
  return cast<uint16_t>(bits(round_as_bfloat16(x)) >> 16);
}

template <class X>
JAXSPLICE_OP Like<float, X> from_bfloat16(X x) {
  return bit_cast<Like<float, X>>(cast<uint32_t>(x) << 16);
}

#ifdef __F16C__
template <class Floats>
inline constexpr bool kConvertsFloat16 = kLanes<Floats> >= 8 && kMaskable<Floats>;
#else
template <class Floats>
inline constexpr bool kConvertsFloat16 = false;
#endif

// Neither direction makes a subnormal float, because XLA's threads flush those to zero.
template <class X>
JAXSPLICE_OP Like<uint16_t, X> to_float16(X x) {
  if constexpr (kConvertsFloat16<X>) {
    Like<uint16_t, X> result;
    JAXSPLICE_AVX("vcvtps2ph $0,", result, x);
    return result;
  } else {
    const Bits<X> size = bits(abs(x)), infinity = splat<Bits<X>>(0x7c00);
    // Adding 0.5 leaves a small value's count of 2^-24 in the low bits, correctly rounded.
    const Bits<X> tiny = bits(abs(x) + 0.5f) - 0x3f000000;
    const Bits<X> normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    const Bits<X> finite = abs(x) < 0x1p-14f ? tiny : abs(x) < 0x1p16f ? normal : infinity;
    return cast<uint16_t>((bits(x) >> 16 & 0x8000) | (x != x ? infinity | 0x200 : finite));
  }
}

template <class X>
JAXSPLICE_OP Like<float, X> from_float16(X x) {
  using Floats = Like<float, X>;
  if constexpr (kConvertsFloat16<Floats>) {
    Floats result;
    JAXSPLICE_AVX("vcvtph2ps", result, x);
    return result;
  } else {
    const Bits<Floats> word = cast<uint32_t>(x);
    const auto size = Signed<Floats>(word & 0x7fff);
    const Bits<Floats> tiny = bits(cast<float>(size) * 0x1p-24f);
    const Bits<Floats> moved = bits(size) << 13;
    const Bits<Floats> normal = size < 0x7c00 ? moved + 0x38000000 : moved + 0x70000000;
    return bit_cast<Floats>((word & 0x8000) << 16 | (size < 0x400 ? tiny : normal));
  }
}

template <class X>
JAXSPLICE_OP X round_as_float16(X x) {
  return from_float16(to_float16(x));
}

// The first of two steps from a double or a wide integer to a 16-bit float. The bits that do not
// fit are dropped, and the last is set if any of them was, so it never lands half-way between two.
template <class X>
JAXSPLICE_OP Like<float, X> round_to_odd(X x) {
  const auto odd = [](auto word, uint64_t dropped) {
    return (word | ((word & dropped) + dropped)) & ~dropped;
  };
  if constexpr (sizeof(Element<X>) == 8 && !kFloat<X>) {
    x = bits(abs(x)) >> 53 != 0 ? X(odd(bits(x), (1 << 11) - 1)) : x;
  }
  return cast<float>(bit_cast<Like<double, X>>(odd(bits(cast<double>(x)), (1 << 29) - 1)));
}

JAXSPLICE_OP uint16_t nextafter_float16(uint16_t a, uint16_t b) {
  return next_bits<uint16_t>(a, b, 0x7c00);
}
JAXSPLICE_OP uint16_t nextafter_bfloat16(uint16_t a, uint16_t b) {
  return next_bits<uint16_t>(a, b, 0x7f80);
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_HALVES_H_

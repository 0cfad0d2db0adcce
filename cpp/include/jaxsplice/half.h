// 16-bit floating-point types. They convert to and from float, where arithmetic takes place.
#ifndef JAXSPLICE_HALF_H_
#define JAXSPLICE_HALF_H_

#include <stdint.h>

#include "host_device.h"

namespace jaxsplice {
namespace detail {

template <class To, class From>
JAXSPLICE_HOST_DEVICE inline To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Both codecs round to nearest, ties to even. They use no subnormal float, because XLA's threads
// flush those to zero.
struct Float16Codec {
  JAXSPLICE_HOST_DEVICE __attribute__((always_inline)) static uint16_t encode(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value), size = bits & 0x7fffffff;
    // Adding 0.5 leaves a small value's count of 2^-24 in the low bits, correctly rounded.
    const uint32_t tiny = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t finite = size < 0x38800000 ? tiny : size < 0x47800000 ? normal : 0x7c00;
    return static_cast<uint16_t>((bits >> 16 & 0x8000) | (size > 0x7f800000 ? 0x7e00 : finite));
  }
  JAXSPLICE_HOST_DEVICE __attribute__((always_inline)) static float decode(uint16_t bits) {
    const uint32_t size = bits & 0x7fffu;
    const uint32_t tiny = bit_cast<uint32_t>(static_cast<float>(size & 0x3ff) * 0x1p-24f);
    const uint32_t normal = (size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000);
    return bit_cast<float>((bits & 0x8000u) << 16 | (size < 0x400 ? tiny : normal));
  }
};

struct BFloat16Codec {
  JAXSPLICE_HOST_DEVICE __attribute__((always_inline)) static uint16_t encode(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const bool nan = (bits & 0x7fffffff) > 0x7f800000;
    return static_cast<uint16_t>((nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
  JAXSPLICE_HOST_DEVICE __attribute__((always_inline)) static float decode(uint16_t bits) {
    return bit_cast<float>(uint32_t{bits} << 16);
  }
};

// A float that rounds to the same 16-bit float as `value` does. It drops the bits that do not fit,
// and sets its last bit if any was set, so that it never lands half-way between two.
JAXSPLICE_HOST_DEVICE __attribute__((always_inline)) inline float round_to_odd(double value) {
  const uint64_t bits = bit_cast<uint64_t>(value), dropped = (uint64_t{1} << 29) - 1;
  return static_cast<float>(bit_cast<double>((bits | ((bits & dropped) + dropped)) & ~dropped));
}

template <class Number>
struct OnlyDouble {};
template <>
struct OnlyDouble<double> {
  using Type = int;
};

template <class Codec>
struct Half {
  uint16_t bits;

  Half() = default;
  JAXSPLICE_HOST_DEVICE Half(float value) : bits(Codec::encode(value)) {}
  // A template, so that an integer still has only one constructor to go to.
  template <class Number, typename OnlyDouble<Number>::Type = 0>
  JAXSPLICE_HOST_DEVICE Half(Number value) : Half(round_to_odd(value)) {}
  JAXSPLICE_HOST_DEVICE operator float() const { return Codec::decode(bits); }

  JAXSPLICE_HOST_DEVICE Half& operator+=(float other) { return *this = *this + other; }
  JAXSPLICE_HOST_DEVICE Half& operator-=(float other) { return *this = *this - other; }
  JAXSPLICE_HOST_DEVICE Half& operator*=(float other) { return *this = *this * other; }
  JAXSPLICE_HOST_DEVICE Half& operator/=(float other) { return *this = *this / other; }
};

}  // namespace detail

using float16 = detail::Half<detail::Float16Codec>;
using bfloat16 = detail::Half<detail::BFloat16Codec>;

}  // namespace jaxsplice

#endif  // JAXSPLICE_HALF_H_

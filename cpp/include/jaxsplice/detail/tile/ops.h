// Scalar operations for generated code, with XLA's results at the edges and no undefined behaviour.
// None branches, so a loop over them vectorises.
#ifndef JAXSPLICE_DETAIL_TILE_OPS_H_
#define JAXSPLICE_DETAIL_TILE_OPS_H_

#include "../../half.h"

#define JAXSPLICE_OP inline __attribute__((always_inline))

namespace jaxsplice::tile {

using detail::bit_cast;

// The bits of a 16-bit float. A loop over the classes of half.h would not vectorise.
enum class float16 : uint16_t {};
enum class bfloat16 : uint16_t {};

template <int Size>
struct Sized;
// clang-format off
template <> struct Sized<1> { using Signed = int8_t; using Bits = uint8_t; using Wrapping = uint32_t; };
template <> struct Sized<2> { using Signed = int16_t; using Bits = uint16_t; using Wrapping = uint32_t; };
template <> struct Sized<4> { using Signed = int32_t; using Bits = uint32_t; using Wrapping = uint32_t; };
template <> struct Sized<8> { using Signed = int64_t; using Bits = uint64_t; using Wrapping = uint64_t; };

template <class T> using Bits = typename Sized<sizeof(T)>::Bits;
template <class T> using Signed = typename Sized<sizeof(T)>::Signed;
template <class T> inline constexpr bool kFloat = __is_same(T, float) || __is_same(T, double);
template <class T> inline constexpr bool kSigned = T(-1) < T(0);
template <class T> inline constexpr Bits<T> kWidth = 8 * sizeof(T);
template <class T> inline constexpr Bits<T> kSignBit = Bits<T>(1) << (kWidth<T> - 1);
template <class T> inline constexpr T kLeast = kSigned<T> ? T(kSignBit<T>) : T(0);
template <class T> inline constexpr T kMost = T(~kLeast<T>);

template <class T> JAXSPLICE_OP Bits<T> bits(T x) { return bit_cast<Bits<T>>(x); }
template <class T> JAXSPLICE_OP T select(bool c, T a, T b) { return c ? a : b; }

// The type in which arithmetic on T wraps.
template <class T> JAXSPLICE_OP auto wrapping(T x) {
  if constexpr (kFloat<T>) return x; else return static_cast<typename Sized<sizeof(T)>::Wrapping>(x);
}
template <class T> JAXSPLICE_OP T add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
template <class T> JAXSPLICE_OP T sub(T a, T b) { return T(wrapping(a) - wrapping(b)); }
template <class T> JAXSPLICE_OP T mul(T a, T b) { return T(wrapping(a) * wrapping(b)); }
template <class T> JAXSPLICE_OP T neg(T a) { return T(-wrapping(a)); }
template <class T> JAXSPLICE_OP T bit_and(T a, T b) { return T(a & b); }
template <class T> JAXSPLICE_OP T bit_or(T a, T b) { return T(a | b); }
template <class T> JAXSPLICE_OP T bit_xor(T a, T b) { return T(a ^ b); }
template <class T> JAXSPLICE_OP T bit_not(T a) { return T(~a); }
JAXSPLICE_OP bool bit_not(bool a) { return !a; }
template <class T> JAXSPLICE_OP bool eq(T a, T b) { return a == b; }
template <class T> JAXSPLICE_OP bool ne(T a, T b) { return a != b; }
template <class T> JAXSPLICE_OP bool lt(T a, T b) { return a < b; }
template <class T> JAXSPLICE_OP bool le(T a, T b) { return a <= b; }
// clang-format on

// a b + c, rounded once where the processor can do that. Generated code is built with contraction
// off, so nothing else is fused, and a function gives the same bits wherever it is inlined.
#if defined(__FMA__) || defined(__AVX512F__) || defined(__aarch64__)
JAXSPLICE_OP float mul_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
JAXSPLICE_OP double mul_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
#elif defined(__hexagon__)
JAXSPLICE_OP float mul_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
JAXSPLICE_OP double mul_add(double a, double b, double c) { return a * b + c; }
#else
JAXSPLICE_OP float mul_add(float a, float b, float c) { return a * b + c; }
JAXSPLICE_OP double mul_add(double a, double b, double c) { return a * b + c; }
#endif

template <class T>
JAXSPLICE_OP T with_sign_of(T size, T sign) {
  return bit_cast<T>((bits(size) & ~kSignBit<T>) | (bits(sign) & kSignBit<T>));
}

template <class T>
JAXSPLICE_OP T abs(T a) {
  if constexpr (kFloat<T>) return bit_cast<T>(bits(a) & ~kSignBit<T>);
  return a < T(0) ? neg(a) : a;
}

template <class T>
JAXSPLICE_OP T sign(T a) {
  return a > T(0) ? T(1) : a < T(0) ? T(-1) : a;
}

// A NaN wins, and 0 is greater than -0.
template <class T>
JAXSPLICE_OP T max(T a, T b) {
  if constexpr (kFloat<T>) {
    const T either = bit_cast<T>(bits(a > b ? a : b) & bits(b > a ? b : a));
    return __builtin_isunordered(a, b) ? a + b : either;
  }
  return a > b ? a : b;
}

template <class T>
JAXSPLICE_OP T min(T a, T b) {
  if constexpr (kFloat<T>) return bit_cast<T>(bits(a < b ? a : b) | bits(b < a ? b : a));
  return a < b ? a : b;
}

template <class T>
JAXSPLICE_OP T safe_divisor(T a, T b) {
  return ((b == 0) | (kSigned<T> & (a == kLeast<T>)&(b == T(-1)))) ? T(1) : b;
}

template <class T>
JAXSPLICE_OP T div(T a, T b) {
  if constexpr (kFloat<T>) {
    return a / b;
  } else {
    return b == 0 ? T(-1) : T(a / safe_divisor(a, b));
  }
}

template <class T>
JAXSPLICE_OP T rem(T a, T b) {
  if constexpr (kFloat<T>) {
    return T(__builtin_fmod(a, b));
  } else {
    return b == 0 ? a : T(a % safe_divisor(a, b));
  }
}

template <class T>
JAXSPLICE_OP T shift_left(T a, T b) {
  return bits(b) < kWidth<T> ? T(wrapping(a) << (bits(b) % kWidth<T>)) : T(0);
}

template <class T>
JAXSPLICE_OP T shift_right_logical(T a, T b) {
  return bits(b) < kWidth<T> ? T(bits(a) >> (bits(b) % kWidth<T>)) : T(0);
}

template <class T>
JAXSPLICE_OP T shift_right_arithmetic(T a, T b) {
  return T(Signed<T>(a) >> (bits(b) < kWidth<T> ? bits(b) : kWidth<T> - 1));
}

template <class T>
JAXSPLICE_OP T population_count(T a) {
  return T(__builtin_popcountll(bits(a)));
}

template <class T>
JAXSPLICE_OP T clz(T a) {
  return a == 0 ? T(kWidth<T>) : T(__builtin_clzll(bits(a)) - (64 - kWidth<T>));
}

template <class T>
JAXSPLICE_OP T mulhi(T a, T b) {
  if constexpr (sizeof(T) < 8) {
    return T(uint64_t(int64_t(a)) * uint64_t(int64_t(b)) >> kWidth<T>);
  } else {
    const uint64_t x = bits(a), y = bits(b), low = 0xffffffff;
    const uint64_t middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32);
    const uint64_t carry = ((x & low) * (y >> 32) + (middle & low)) >> 32;
    return T((x >> 32) * (y >> 32) + (middle >> 32) + carry - (a < T(0) ? y : 0) -
             (b < T(0) ? x : 0));
  }
}

template <class T>
inline constexpr bool kHalf = __is_same(T, float16) || __is_same(T, bfloat16);

// The nearest float that a Half can hold, without leaving 32-bit lanes.
template <class Half>
JAXSPLICE_OP float rounded(float x) {
  if constexpr (__is_same(Half, bfloat16)) {
    const uint32_t nearest = bits(x) + 0x7fff + (bits(x) >> 16 & 1);
    return bit_cast<float>((x != x ? bits(x) | 0x400000 : nearest) & 0xffff0000);
  } else {
    // Adding 2^13 times its own power of two leaves a float eleven bits.
    const uint32_t exponent = min(max(bits(x) & 0x7f800000, bits(0x1p-14f)), bits(0x1p16f));
    const float step = bit_cast<float>(exponent + (13 << 23)), size = (abs(x) + step) - step;
    return bit_cast<float>(bits(size * 0x1p112f * 0x1p-112f) |
                           (bits(x) & kSignBit<float>));  // overflows as a Half
  }
}

template <class Half>
JAXSPLICE_OP Half to_half(float x) {
  if constexpr (__is_same(Half, bfloat16)) return Half(bits(rounded<Half>(x)) >> 16);
  return Half(detail::Float16Codec::encode(x));
}

JAXSPLICE_OP float from_half(bfloat16 x) { return detail::BFloat16Codec::decode(bits(x)); }
JAXSPLICE_OP float from_half(float16 x) { return detail::Float16Codec::decode(bits(x)); }

// The first of two steps from a double or a wide integer to a 16-bit float.
template <class T>
JAXSPLICE_OP float round_to_odd(T x) {
  if constexpr (sizeof(T) == 8 && !kFloat<T>) {
    constexpr uint64_t dropped = (1 << 11) - 1;  // the bits that a double may lack
    const T odd = T((bits(x) | ((bits(x) & dropped) + dropped)) & ~dropped);
    x = bits(abs(x)) >> 53 ? odd : x;
  }
  return detail::round_to_odd(double(x));
}

// From a float to an integer it saturates, and a NaN gives 0. A half goes only to or from a float.
template <class To, class From>
JAXSPLICE_OP To convert(From x) {
  if constexpr (kHalf<To>) {
    return to_half<To>(x);
  } else if constexpr (kHalf<From>) {
    return from_half(x);
  } else if constexpr (__is_same(To, bool)) {
    return x != From(0);
  } else if constexpr (__is_same(From, bool)) {
    return x ? To(1) : To(0);
  } else if constexpr (kFloat<From> && !kFloat<To>) {
    constexpr From least = From(kLeast<To>), past = From(kMost<To> / 2 + 1) * 2;
    const To inside = To(((x > least) & (x < past)) ? x : From(0));
    return x >= past ? kMost<To> : x <= least ? kLeast<To> : inside;
  } else {
    return To(x);
  }
}

// Adding and subtracting 2^23 leaves a float no bits for a fraction.
template <class T>
JAXSPLICE_OP T round_to_even(T x) {
  constexpr T whole = sizeof(T) == 4 ? 0x1p23 : 0x1p52;
  return abs(x) < whole ? with_sign_of((abs(x) + whole) - whole, x) : x;
}

template <class T>
JAXSPLICE_OP T floor(T x) {
  const T nearest = round_to_even(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class T>
JAXSPLICE_OP T ceil(T x) {
  return -floor(-x);
}

template <class T>
JAXSPLICE_OP T round_away(T x) {
  const T down = floor(abs(x));
  return with_sign_of(abs(x) - down >= T(0.5) ? down + 1 : down, x);
}

// For any float type, the 16-bit ones too.
template <class T>
JAXSPLICE_OP T nextafter(T a, T b) {
  using U = Bits<T>;
  constexpr U size = U(~kSignBit<T>);
  if constexpr (kHalf<T>) {
    if (__builtin_isunordered(from_half(a), from_half(b)))
      return to_half<T>(from_half(a) + from_half(b));
  } else {
    if (__builtin_isunordered(a, b)) return a + b;
  }
  if ((bits(a) & size) == 0)
    return (bits(b) & size) == 0 ? b : bit_cast<T>(U((bits(b) & ~size) | 1));
  if (bits(a) == bits(b)) return b;
  const bool shrinks = ((bits(a) ^ bits(b)) & ~size) || (bits(a) & size) > (bits(b) & size);
  return bit_cast<T>(U(shrinks ? bits(a) - 1 : bits(a) + 1));
}

// Replaces *address by update(*address) in one step, and returns the old value.
template <class T, class Update>
inline T atomic_update(T* address, Update update) {
  auto* word = reinterpret_cast<Bits<T>*>(address);
  Bits<T> old = __atomic_load_n(word, __ATOMIC_ACQUIRE);
  while (!__atomic_compare_exchange_n(word, &old, bits(T(update(bit_cast<T>(old)))), true,
                                      __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
  }
  return bit_cast<T>(old);
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_OPS_H_

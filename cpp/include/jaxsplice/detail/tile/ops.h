// Operations for generated code, with XLA's results at the edges and no undefined behaviour.
#ifndef JAXSPLICE_DETAIL_TILE_OPS_H_
#define JAXSPLICE_DETAIL_TILE_OPS_H_

#include "casts.h"

namespace jaxsplice::tile {

// clang-format off
template <class X> inline constexpr Element<Bits<X>> kWidth = 8 * sizeof(Element<X>);
template <class X> inline constexpr Element<Bits<X>> kSignBit = Element<Bits<X>>(1) << (kWidth<X> - 1);
template <class X> inline constexpr Element<Bits<X>> kSizeBits = kSignBit<X> - 1;
template <class X> inline constexpr Element<X> kLeast = kSigned<X> ? Element<X>(kSignBit<X>) : Element<X>(0);
template <class X> inline constexpr Element<X> kMost = Element<X>(~kLeast<X>);

// In a type whose arithmetic wraps.
template <class X> JAXSPLICE_OP auto wrapping(X x) {
  if constexpr (kFloat<X>) return x;
  else if constexpr (sizeof(X) < 4 && kLanes<X> == 1) return uint32_t(x);
  else return bits(x);
}
template <class X> JAXSPLICE_OP X add(X a, X b) { return X(wrapping(a) + wrapping(b)); }
template <class X> JAXSPLICE_OP X sub(X a, X b) { return X(wrapping(a) - wrapping(b)); }
template <class X> JAXSPLICE_OP X mul(X a, X b) { return X(wrapping(a) * wrapping(b)); }
template <class X> JAXSPLICE_OP X neg(X a) { return X(-wrapping(a)); }
template <class X> JAXSPLICE_OP X bit_and(X a, X b) { return X(a & b); }
template <class X> JAXSPLICE_OP X bit_or(X a, X b) { return X(a | b); }
template <class X> JAXSPLICE_OP X bit_xor(X a, X b) { return X(a ^ b); }
// clang-format on

template <class X>
JAXSPLICE_OP X with_sign_of(X size, X sign) {
  return bit_cast<X>((bits(size) & kSizeBits<X>) | (bits(sign) & kSignBit<X>));
}

template <class X>
JAXSPLICE_OP X abs(X a) {
  if constexpr (kFloat<X>) {
    return bit_cast<X>(bits(a) & kSizeBits<X>);
  } else {
    return a < 0 ? neg(a) : a;
  }
}

template <class X>
JAXSPLICE_OP X sign(X a) {
  return a > 0 ? splat<X>(1) : a < 0 ? splat<X>(-1) : a;
}

// One instruction each, which gives `b` if either is a NaN or both are zeros.
template <class X>
JAXSPLICE_OP X greater(X a, X b) {
#if defined(__AVX__) && !defined(__clang__)  // g++ 12 would compare and blend
  if constexpr (kLanes<X> > 1 && kFloat<X> && kMaskable<X>) {
    if constexpr (kSingle<X>) __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    if constexpr (!kSingle<X>) __asm__("vmaxpd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a > b ? a : b;
}

template <class X>
JAXSPLICE_OP X lesser(X a, X b) {
#if defined(__AVX__) && !defined(__clang__)
  if constexpr (kLanes<X> > 1 && kFloat<X> && kMaskable<X>) {
    if constexpr (kSingle<X>) __asm__("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    if constexpr (!kSingle<X>) __asm__("vminpd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a < b ? a : b;
}

// g++ would clamp an index in a vector register, which delays the load at it by ten cycles.
template <class X>
JAXSPLICE_OP X in_general_register(X x) {
#if defined(__x86_64__) && !defined(__clang__)
  if constexpr (kLanes<X> == 1 && !kFloat<X> && sizeof(X) >= 4) __asm__("" : "+r"(x));
#endif
  return x;
}

// A NaN wins, and 0 is greater than -0.
template <class X>
JAXSPLICE_OP X min(X a, X b) {
  if constexpr (kFloat<X>) return bit_cast<X>(bits(lesser(a, b)) | bits(lesser(b, a)));
  return in_general_register(lesser(in_general_register(a), b));
}

template <class X>
JAXSPLICE_OP X max(X a, X b) {
  if constexpr (kFloat<X>) {
    // The two orders differ only for a NaN or for zeros of both signs, so their common sign bit and
    // all of their other bits are right.
    const Bits<X> one = bits(greater(a, b)), other = bits(greater(b, a));
    return bit_cast<X>((one | other) ^ ((one ^ other) & kSignBit<X>));
  }
  return in_general_register(greater(in_general_register(a), b));
}

template <class X>
JAXSPLICE_OP X safe_divisor(X a, X b) {
  if constexpr (kSigned<X>) b = ((a == kLeast<X>)&(b == -1)) ? splat<X>(1) : b;
  return b == 0 ? splat<X>(1) : b;
}

// Of integers. Floats have the operator.
template <class X>
JAXSPLICE_OP X div(X a, X b) {
  return b == 0 ? splat<X>(-1) : X(a / safe_divisor(a, b));
}

// No processor divides vectors of integers, so those of up to 32 bits go through doubles. The
// reciprocal leaves a loop if the divisor does not change. It is made a little too large, so that
// an exact quotient is not rounded down; any other is too far from the next integer to reach it.
template <class X>
JAXSPLICE_OP X div_in_doubles(X a, X b) {
  const auto reciprocal = (1 + 0x1p-40) / cast<double>(b == 0 ? splat<X>(1) : b);
  const auto quotient = cast<double>(a) * reciprocal;
  if constexpr (kSigned<X>) {  // The least number over -1 wraps, which a conversion would not do.
    return b == 0 ? splat<X>(-1) : b == -1 ? neg(a) : cast<Element<X>>(quotient);
  } else {
    return b == 0 ? splat<X>(-1) : cast<Element<X>>(quotient);
  }
}

template <class X>
JAXSPLICE_OP X rem_in_doubles(X a, X b) {
  return X(bits(a) - bits(div_in_doubles(a, b)) * bits(b));
}

template <class X>
JAXSPLICE_OP X shift_left(X a, X b) {
  return bits(b) < kWidth<X> ? X(wrapping(a) << (bits(b) % kWidth<X>)) : X{};
}

template <class X>
JAXSPLICE_OP X shift_right_logical(X a, X b) {
  return bits(b) < kWidth<X> ? X(bits(a) >> (bits(b) % kWidth<X>)) : X{};
}

template <class X>
JAXSPLICE_OP X shift_right_arithmetic(X a, X b) {
  return X(Signed<X>(a) >> Signed<X>(lesser(bits(b), splat<Bits<X>>(kWidth<X> - 1))));
}

// From a float to an integer it saturates, and a NaN gives 0.
template <class T, class X>
JAXSPLICE_OP Like<T, X> convert(X x) {
  using Result = Like<T, X>;
  if constexpr (kFloat<X> && __is_same(T, int32_t) && kResizable<X> && sizeof(Result) >= 16) {
    // x86 gives the least integer for whatever is out of range, which is right for half of that.
    Result result;
    x = x == x ? x : X{};
    if constexpr (kSingle<X>) {
      JAXSPLICE_AVX("vcvttps2dq", result, x);
      return result ^ (x >= 0x1p31f);
    } else {
      JAXSPLICE_AVX("vcvttpd2dq", result, lesser(x, splat<X>(kMost<T>)));
      return result;
    }
  } else if constexpr (kFloat<X> && !kFloat<T>) {
    constexpr Element<X> least = kLeast<T>, past = Element<X>(kMost<T> / 2 + 1) * 2;
    const Result inside = cast<T>(((x > least) & (x < past)) ? x : X{});
    return select(x >= past, splat<Result>(kMost<T>),
                  select(x <= least, splat<Result>(kLeast<T>), inside));
  } else {
    return cast<T>(x);
  }
}

#if defined(__AVX__) && !defined(__CUDACC__)
// Whether x86 has an instruction that rounds an X to whole numbers.
template <class X>
inline constexpr bool kRounds = kLanes<X> == 1 || kMaskable<X>;
#else
template <class X>
inline constexpr bool kRounds = false;
#endif

// The instruction's operands, with the bit that keeps it from signalling an inexact result.
enum class Rounding { kToEven = 8, kDown = 9 };

template <Rounding kHow, class X>
JAXSPLICE_OP X round_by_instruction(X x) {
#ifdef __AVX__
  constexpr int how = int(kHow);
  if constexpr (sizeof(X) == 64) {
    if constexpr (kSingle<X>) __asm__("vrndscaleps %2, %1, %0" : "=v"(x) : "v"(x), "i"(how));
    if constexpr (!kSingle<X>) __asm__("vrndscalepd %2, %1, %0" : "=v"(x) : "v"(x), "i"(how));
  } else {
    if constexpr (kSingle<X>) __asm__("vroundps %2, %1, %0" : "=x"(x) : "x"(x), "i"(how));
    if constexpr (!kSingle<X>) __asm__("vroundpd %2, %1, %0" : "=x"(x) : "x"(x), "i"(how));
  }
#endif
  return x;
}

template <class X>
JAXSPLICE_OP X round_to_even(X x) {
  if constexpr (kRounds<X>) return round_by_instruction<Rounding::kToEven>(x);
  // Adding and subtracting 2^23 leaves a float no bits for a fraction.
  constexpr Element<X> whole = kSingle<X> ? 0x1p23 : 0x1p52;
  return abs(x) < whole ? with_sign_of((abs(x) + whole) - whole, x) : x;
}

template <class X>
JAXSPLICE_OP X floor(X x) {
  if constexpr (kRounds<X>) return round_by_instruction<Rounding::kDown>(x);
  const X nearest = round_to_even(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class X>
JAXSPLICE_OP X ceil(X x) {
  return -floor(-x);
}

template <class X>
JAXSPLICE_OP X rem(X a, X b) {
  if constexpr (kFloat<X>) {
    // While the quotient is a whole number that a float holds, one fused multiply-add is exact.
    // Rounding can only make the quotient one too large. No remainder of such a `b` is subnormal.
    constexpr Element<X> whole = kSingle<X> ? 0x1p23 : 0x1p52, least = 0x1p-60, most = 0x1p60;
    const X size = abs(b), quotient = abs(a) / size;
    const auto is_ordinary = (quotient < whole) & (size > least) & (size < most);
    bool are_all_ordinary;
    if constexpr (kLanes<X> == 1) {
      are_all_ordinary = is_ordinary;
    } else {
      are_all_ordinary = all(is_ordinary);
    }
    if (!kFuses<X> || __builtin_expect(!are_all_ordinary, 0)) {
      return lane_by_lane([](auto x, auto y) { return decltype(x)(__builtin_fmod(x, y)); }, a, b);
    }
    const X rest = mul_add(-floor(quotient), size, abs(a));
    return abs(a) < size ? a : with_sign_of(rest < 0 ? rest + size : rest, a);
  } else {
    return b == 0 ? a : X(a % safe_divisor(a, b));
  }
}

template <class X>
JAXSPLICE_OP X round_away(X x) {
  const X down = floor(abs(x));
  return with_sign_of(abs(x) - down >= Element<X>(0.5) ? down + 1 : down, x);
}

// The rest are for scalars only.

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

// On the bits of two floats of any size, given those of infinity.
template <class U>
JAXSPLICE_OP U next_bits(U a, U b, U infinity) {
  constexpr U size = kSizeBits<U>;
  if ((a & size) > infinity || (b & size) > infinity) return size;
  if ((a & size) == 0) return (b & size) == 0 ? b : U((b & ~size) | 1);
  if (a == b) return b;
  const bool shrinks = ((a ^ b) & ~size) || (a & size) > (b & size);
  return U(shrinks ? a - 1 : a + 1);
}

template <class T>
JAXSPLICE_OP T nextafter(T a, T b) {
  return bit_cast<T>(next_bits(bits(a), bits(b), bits(T(__builtin_inf()))));
}

// C++ lets a compiler assume that a loop without effects ends.
JAXSPLICE_OP void next_trip(int64_t& trip) {
  asm volatile("");
  ++trip;
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_OPS_H_

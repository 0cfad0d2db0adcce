// Vectors for generated code, on the compiler's vector extensions. A type X is a scalar or a
// vector, and the other headers are written once for both. A comparison gives a bool or a mask.
//
// Only what the extensions cannot say uses an instruction by name, and each such function also has
// a portable form. <immintrin.h> would double the time to build a small kernel.
#ifndef JAXSPLICE_DETAIL_TILE_VECTOR_H_
#define JAXSPLICE_DETAIL_TILE_VECTOR_H_

#ifdef __CUDACC_RTC__
#include "../gpu/builtins.h"
#else
#include <stdint.h>
#endif

#define JAXSPLICE_OP inline __attribute__((always_inline))
// For a generated function, which another file of the same library may call. Equal functions are
// shared already, unless their source lines differ, and then a profile must tell them apart.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define JAXSPLICE_APART __attribute__((noinline, no_icf, visibility("hidden")))
#else
#define JAXSPLICE_APART __attribute__((noinline, visibility("hidden")))
#endif

// An instruction with one operand. For another processor, clang would reject its registers even in
// a template that is never used.
#ifdef __AVX__
#define JAXSPLICE_AVX(instruction, result, x) __asm__(instruction " %1, %0" : "=v"(result) : "v"(x))
#else
#define JAXSPLICE_AVX(instruction, result, x) (void)0
#endif

namespace jaxsplice::tile {

// clang-format off
template <class T, int N> struct VectorOf { typedef T Type __attribute__((vector_size(N * sizeof(T)))); };
template <class T> struct VectorOf<T, 1> { using Type = T; };
template <class T, int N> using Vector = typename VectorOf<T, N>::Type;

template <class T> T by_value(T);
template <class X> auto element_of(X x, int) -> decltype(by_value(x[0]));
template <class X> X element_of(X, long);
template <class X> using Element = decltype(element_of(X{}, 0));
template <class X> inline constexpr int kLanes = sizeof(X) / sizeof(Element<X>);
// As many lanes of T as X has.
template <class T, class X> using Like = Vector<T, kLanes<X>>;

template <int Size> struct Sized;
template <> struct Sized<1> { using Signed = int8_t; using Bits = uint8_t; };
template <> struct Sized<2> { using Signed = int16_t; using Bits = uint16_t; };
template <> struct Sized<4> { using Signed = int32_t; using Bits = uint32_t; };
template <> struct Sized<8> { using Signed = int64_t; using Bits = uint64_t; };
template <class X> using Bits = Like<typename Sized<sizeof(Element<X>)>::Bits, X>;
template <class X> using Signed = Like<typename Sized<sizeof(Element<X>)>::Signed, X>;

template <class X> inline constexpr bool kSingle = __is_same(Element<X>, float);
template <class X> inline constexpr bool kFloat = kSingle<X> || __is_same(Element<X>, double);
template <class X> inline constexpr bool kSigned = Element<X>(-1) < Element<X>(0);

template <int... I> struct Indices {};
template <int N, int... I> struct Upto : Upto<N - 1, N - 1, I...> {};
template <int... I> struct Upto<0, I...> : Indices<I...> {};
// clang-format on

template <class To, class From>
JAXSPLICE_OP To bit_cast(From x) {
  if constexpr (kLanes<From> > 1) {
    return (To)x;
  } else {
    To result;
    __builtin_memcpy(&result, &x, sizeof result);
    return result;
  }
}

template <class X>
JAXSPLICE_OP Bits<X> bits(X x) {
  return bit_cast<Bits<X>>(x);
}

template <class X, class T>
JAXSPLICE_OP X splat(T value) {
  return Element<X>(value) - X{};
}

template <class X, int... I>
JAXSPLICE_OP X iota(int first, Indices<I...>) {
  return X{Element<X>(first + I)...};
}

template <class X>
JAXSPLICE_OP X iota(int first) {
  return iota<X>(first, Upto<kLanes<X>>{});
}

template <class Function, class X, class... Rest>
__attribute__((noinline)) X lane_by_lane(Function function, X x, Rest... rest) {
  if constexpr (kLanes<X> == 1) {
    return function(x, rest...);
  } else {
    for (int i = 0; i < kLanes<X>; ++i) x[i] = function(Element<X>(x[i]), Element<X>(rest[i])...);
    return x;
  }
}

template <auto Function, class... X>
__attribute__((noinline)) auto not_inlined(X... x) {
  return Function(x...);
}

// Folds the lanes, by halves.
template <class Function, class X>
JAXSPLICE_OP Element<X> across(Function function, X x) {
  if constexpr (kLanes<X> == 1) {
    return x;
  } else {
    Vector<Element<X>, kLanes<X> / 2> halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return across(function, function(halves[0], halves[1]));
  }
}

#if defined(__AVX512F__)
#define JAXSPLICE_HAS_BYTES(size) ((size) == 16 || (size) == 32 || (size) == 64)
#elif defined(__AVX__)
#define JAXSPLICE_HAS_BYTES(size) ((size) == 16 || (size) == 32)
#else
#define JAXSPLICE_HAS_BYTES(size) false
#endif
// Whether x86 has instructions with masks for it.
template <class X>
inline constexpr bool kMaskable = sizeof(Element<X>) >= 4 && JAXSPLICE_HAS_BYTES(sizeof(X));
#undef JAXSPLICE_HAS_BYTES

#ifdef __AVX__
// A bit for each four bytes of a mask.
template <class Mask>
JAXSPLICE_OP unsigned mask_bits(Mask mask) {
#ifdef __AVX512F__
  if constexpr (sizeof(Mask) == 64) {
    using Words = Vector<int, 16>;
    return __builtin_ia32_cmpd512_mask((Words)mask, Words{}, /*not equal*/ 4, 0xffff);
  }
#endif
  if constexpr (sizeof(Mask) == 32) return __builtin_ia32_movmskps256((Vector<float, 8>)mask);
  if constexpr (sizeof(Mask) == 16) return __builtin_ia32_movmskps((Vector<float, 4>)mask);
}
#endif

template <class Mask>
JAXSPLICE_OP bool any(Mask mask) {
#ifdef __AVX__
  if constexpr (kMaskable<Mask>) return mask_bits(mask) != 0;
#endif
  return across([](auto a, auto b) { return decltype(a)(a | b); }, mask) != 0;
}

template <class Mask>
JAXSPLICE_OP bool all(Mask mask) {
  return !any(~mask);
}

#if defined(__FMA__) || defined(__aarch64__) || defined(__CUDACC_RTC__)
template <class X>
inline constexpr bool kFuses = true;
#elif defined(__hexagon__)
template <class X>
inline constexpr bool kFuses = kSingle<X>;
#else
template <class X>
inline constexpr bool kFuses = false;
#endif

// a b + c, rounded once if kFuses. Generated code is built with contraction off, so nothing else is
// fused, and a function gives the same bits wherever it is inlined, in a vector or not.
template <class X>
JAXSPLICE_OP X mul_add(X a, X b, X c) {
  if constexpr (!kFloat<X> || !kFuses<X>) {
    return a * b + c;
  } else if constexpr (kLanes<X> == 1) {
    if constexpr (kSingle<X>) return __builtin_fmaf(a, b, c);
    return __builtin_fma(a, b, c);
  } else {
#if defined(__clang__)
#pragma clang fp contract(on)
    return a * b + c;
#else
#ifdef __AVX512F__
    if constexpr (sizeof(X) == 64 && kSingle<X>)
      return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
    if constexpr (sizeof(X) == 64 && !kSingle<X>)
      return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
#ifdef __FMA__
    if constexpr (sizeof(X) == 32 && kSingle<X>) return __builtin_ia32_vfmaddps256(a, b, c);
    if constexpr (sizeof(X) == 32 && !kSingle<X>) return __builtin_ia32_vfmaddpd256(a, b, c);
    if constexpr (sizeof(X) == 16 && kSingle<X>) return __builtin_ia32_vfmaddps(a, b, c);
    if constexpr (sizeof(X) == 16 && !kSingle<X>) return __builtin_ia32_vfmaddpd(a, b, c);
#endif
#ifdef __aarch64__
    if constexpr (sizeof(X) == 16 && kSingle<X>)
      __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    if constexpr (sizeof(X) == 16 && !kSingle<X>)
      __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    if constexpr (sizeof(X) == 16) return c;
#endif
    return lane_by_lane([](auto... xs) { return mul_add(xs...); }, a, b, c);
#endif
  }
}

template <class X>
JAXSPLICE_OP X sqrt(X x) {
  if constexpr (kLanes<X> == 1) {
    if constexpr (kSingle<X>) return __builtin_sqrtf(x);
    return __builtin_sqrt(x);
  } else {
#if defined(__AVX__)
    if constexpr (kMaskable<X>) {
      if constexpr (kSingle<X>) JAXSPLICE_AVX("vsqrtps", x, x);
      if constexpr (!kSingle<X>) JAXSPLICE_AVX("vsqrtpd", x, x);
      return x;
    }
#elif defined(__aarch64__)
    if constexpr (sizeof(X) == 16) {
      if constexpr (kSingle<X>) __asm__("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
      if constexpr (!kSingle<X>) __asm__("fsqrt %0.2d, %1.2d" : "=w"(x) : "w"(x));
      return x;
    }
#endif
    return lane_by_lane([](auto each) { return sqrt(each); }, x);
  }
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_VECTOR_H_

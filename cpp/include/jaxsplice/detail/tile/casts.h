// Changes the type of a vector's lanes, and selects by a mask of any lane size.
//
// g++ 12 changes a lane's size only by halves, and takes each vector apart to do so. It would spend
// 20 instructions on loading four bools as a mask for doubles, so x86's own are named here.
#ifndef JAXSPLICE_DETAIL_TILE_CASTS_H_
#define JAXSPLICE_DETAIL_TILE_CASTS_H_

#include "vector.h"

namespace jaxsplice::tile {

#if defined(__AVX2__) && !defined(__clang__)
// Whether X is a vector that fills one register, so that an instruction can widen to or narrow it.
template <class X>
#if defined(__AVX512BW__) && defined(__AVX512VL__)
inline constexpr bool kResizable = sizeof(X) == 16 || sizeof(X) == 32 || sizeof(X) == 64;
#else
inline constexpr bool kResizable = sizeof(X) == 16 || sizeof(X) == 32;
#endif

// The least register has 16 bytes. These two move a shorter vector into and out of its low end.
template <class X>
JAXSPLICE_OP auto in_register(X x) {
  if constexpr (sizeof(X) >= 16) {
    return x;
  } else {
    using Word = typename Sized<sizeof(X)>::Bits;
    return Vector<Word, 16 / sizeof(X)>{(Word)x};
  }
}

template <class X, class Register>
JAXSPLICE_OP X low_end(Register all) {
  X x;
  __builtin_memcpy(&x, &all, sizeof x);
  return x;
}

#define JAXSPLICE_RESIZE(from, to, instruction)                    \
  if constexpr (sizeof(Element<X>) == (from) && sizeof(T) == (to)) \
  JAXSPLICE_AVX(instruction, result, in_register(x))
#define JAXSPLICE_EXTEND(instruction)       \
  JAXSPLICE_RESIZE(1, 2, instruction "bw"); \
  JAXSPLICE_RESIZE(1, 4, instruction "bd"); \
  JAXSPLICE_RESIZE(1, 8, instruction "bq"); \
  JAXSPLICE_RESIZE(2, 4, instruction "wd"); \
  JAXSPLICE_RESIZE(2, 8, instruction "wq"); \
  JAXSPLICE_RESIZE(4, 8, instruction "dq")

// From an integer to a larger one, or from a float or an int32_t to a double.
template <class T, class X>
JAXSPLICE_OP Like<T, X> widen(X x) {
  Like<T, X> result;
  if constexpr (kFloat<X>) {
    JAXSPLICE_RESIZE(4, 8, "vcvtps2pd");
  } else if constexpr (kFloat<T>) {
    JAXSPLICE_RESIZE(4, 8, "vcvtdq2pd");
  } else if constexpr (kSigned<X>) {
    JAXSPLICE_EXTEND("vpmovsx");
  } else {
    JAXSPLICE_EXTEND("vpmovzx");
  }
  return result;
}

// From an integer to a smaller one, which keeps its low bits.
template <class T, class X>
JAXSPLICE_OP Like<T, X> narrow(X x) {
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  decltype(in_register(Like<T, X>{})) result;
  JAXSPLICE_RESIZE(2, 1, "vpmovwb");
  JAXSPLICE_RESIZE(4, 1, "vpmovdb");
  JAXSPLICE_RESIZE(4, 2, "vpmovdw");
  JAXSPLICE_RESIZE(8, 1, "vpmovqb");
  JAXSPLICE_RESIZE(8, 2, "vpmovqw");
  JAXSPLICE_RESIZE(8, 4, "vpmovqd");
#else
  // A shuffle picks the low part of each lane from the vector's two halves. Only floats have one
  // instruction for that.
  using Part = typename Sized<sizeof(T)>::Signed;
  using Parts = Vector<Part, 16 / sizeof(T)>;
  const Parts places = iota<Parts>(0) * Part(sizeof(Element<X>) / sizeof(T));
  Parts halves[2] = {}, result;
  __builtin_memcpy(halves, &x, sizeof x);
  if constexpr (sizeof(T) == 4) {
    using Floats = Vector<float, 4>;
    result = (Parts)__builtin_shuffle((Floats)halves[0], (Floats)halves[sizeof x / 32], places);
  } else {
    result = __builtin_shuffle(halves[0], halves[sizeof x / 32], places);
  }
#endif
  return low_end<Like<T, X>>(result);
}
#undef JAXSPLICE_EXTEND
#undef JAXSPLICE_RESIZE
#else
// clang-format off
template <class X> inline constexpr bool kResizable = false;
template <class T, class X> Like<T, X> widen(X x);
template <class T, class X> Like<T, X> narrow(X x);
// clang-format on
#endif

// Converts each lane as C++ would.
template <class T, class X>
JAXSPLICE_OP Like<T, X> cast(X x) {
  constexpr int from = sizeof(Element<X>), to = sizeof(T);
  constexpr bool are_integers = !kFloat<X> && !kFloat<T>;
  constexpr bool is_signed_word = from == 4 && kSigned<X>;
  if constexpr (kLanes<X> == 1) {
    return T(x);
  } else if constexpr (from < to && kResizable<Like<T, X>> &&
                       (are_integers || (kFloat<T> && is_signed_word))) {
    return widen<T>(x);
  } else if constexpr (from > to && kResizable<X> && are_integers) {
    return narrow<T>(x);
  } else if constexpr (!kFloat<X> && kFloat<T> && from < 4) {
    return cast<T>(cast<int32_t>(x));
  } else if constexpr (kFloat<X> && !kFloat<T> && to < 4) {
    return cast<T>(cast<int32_t>(x));
  } else if constexpr (are_integers && to > 2 * from) {
    using Wider = Sized<2 * from>;
    if constexpr (kSigned<X>) return cast<T>(cast<typename Wider::Signed>(x));
    if constexpr (!kSigned<X>) return cast<T>(cast<typename Wider::Bits>(x));
  } else if constexpr (are_integers && from > 2 * to) {
    return cast<T>(cast<typename Sized<from / 2>::Signed>(x));
  } else {
    return __builtin_convertvector(x, Like<T, X>);
  }
}

template <class Mask, class Other>
JAXSPLICE_OP Mask to_mask(Other mask) {
  return cast<Element<Mask>>(mask);
}

// Memory holds a bool as a byte, of which any value but zero is true.
template <class Mask, class Bytes>
JAXSPLICE_OP Mask bytes_to_mask(Bytes bytes) {
  return (Mask)(cast<Element<Mask>>(bytes) > 0);
}

// One where the mask is set, and otherwise zero.
template <class X, class Mask>
JAXSPLICE_OP X mask_to_number(Mask mask) {
  return (X)(to_mask<Signed<X>>(mask) & (Signed<X>)splat<X>(1));
}

template <class Mask, class X>
JAXSPLICE_OP X select(Mask mask, X a, X b) {
  if constexpr (kLanes<Mask> == 1) {
    return mask ? a : b;
  } else {
    return to_mask<Signed<X>>(mask) < 0 ? a : b;  // x86 selects by the sign, without comparing
  }
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_CASTS_H_

// Loads and stores of vectors. A place is a pointer, strided() or scattered(). Under a mask, the
// lanes that are off touch no memory, and load zero.
#ifndef JAXSPLICE_DETAIL_TILE_MEMORY_H_
#define JAXSPLICE_DETAIL_TILE_MEMORY_H_

#include "casts.h"

namespace jaxsplice::tile {

template <class T>
struct Strided {
  T* first;
  int64_t stride;
  JAXSPLICE_OP T& operator[](int lane) const { return first[lane * stride]; }
};

template <class T, class Offsets>
struct Scattered {
  T* origin;
  Offsets offsets;
  JAXSPLICE_OP T& operator[](int lane) const { return origin[offsets[lane]]; }
};

template <class T>
JAXSPLICE_OP Strided<T> strided(T* first, int64_t stride) {
  return {first, stride};
}

template <class T, class Offsets>
JAXSPLICE_OP Scattered<T, Offsets> scattered(T* origin, Offsets offsets) {
  return {origin, offsets};
}

template <class X, class T>
JAXSPLICE_OP X load(T* place) {
  X x;
  __builtin_memcpy(&x, place, sizeof x);
  return x;
}

template <class X, class T>
JAXSPLICE_OP void store(T* place, X x) {
  __builtin_memcpy(place, &x, sizeof x);
}

template <class X, class Place, int... I>
JAXSPLICE_OP X gather(const Place& place, Indices<I...>) {
  return X{place[I]...};
}

// Whether x86 has an instruction that gathers an X from such a place.
template <class X, class Place>
inline constexpr bool kGathers = false;

#ifdef __AVX2__
template <class X, class T, class Offsets>
inline constexpr bool kGathers<X, Scattered<T, Offsets>> =
    kMaskable<X> && sizeof(X) >= 32 && sizeof(Element<Offsets>) == 4;

// The two compilers name the 32-byte instructions differently.
#ifdef __clang__
#define JAXSPLICE_GATHER_32(gcc, clang) __builtin_ia32_##clang
#else
#define JAXSPLICE_GATHER_32(gcc, clang) __builtin_ia32_##gcc
#endif

template <class X, class Place>
JAXSPLICE_OP X gather_by_instruction(Place place, Signed<X> mask) {
  using Floats = Vector<float, sizeof(X) / 4>;
  using Doubles = Vector<double, sizeof(X) / 8>;
  const auto offsets = (Like<int, X>)place.offsets;
  if constexpr (sizeof(X) == 32 && sizeof(Element<X>) == 4) {
    return (X)JAXSPLICE_GATHER_32(gathersiv8sf, gatherd_ps256)(Floats{}, (const float*)place.origin,
                                                               offsets, (Floats)mask, 4);
  } else if constexpr (sizeof(X) == 32) {
    return (X)JAXSPLICE_GATHER_32(gathersiv4df, gatherd_pd256)(
        Doubles{}, (const double*)place.origin, offsets, (Doubles)mask, 8);
  }
#ifdef __AVX512F__
  if constexpr (sizeof(X) == 64 && sizeof(Element<X>) == 4) {
    return (X)__builtin_ia32_gathersiv16sf(Floats{}, place.origin, offsets, mask_bits(mask), 4);
  } else if constexpr (sizeof(X) == 64) {
    using Longs = Vector<long long, sizeof(X) / 8>;
    const auto lanes = __builtin_ia32_cmpq512_mask((Longs)mask, Longs{}, /*not equal*/ 4, 0xff);
    return (X)__builtin_ia32_gathersiv8df(Doubles{}, place.origin, offsets, lanes, 8);
  }
#endif
}
#undef JAXSPLICE_GATHER_32
#else
template <class X, class Place>
X gather_by_instruction(Place place, Signed<X> mask);
#endif

// For more lanes than these, going lane by lane is a call. Inlining it everywhere would take the
// compiler far longer than it saves.
inline constexpr int kMostInlinedLanes = 4;

template <class X, class Place>
__attribute__((noinline)) X load_each(Place place) {
  return gather<X>(place, Upto<kLanes<X>>{});
}

template <class X, class Place>
JAXSPLICE_OP X load(Place place) {
  if constexpr (kGathers<X, Place>) {
    return gather_by_instruction<X>(place, splat<Signed<X>>(-1));
  } else if constexpr (kLanes<X> <= kMostInlinedLanes) {
    return gather<X>(place, Upto<kLanes<X>>{});
  } else {
    return load_each<X>(place);
  }
}

template <class X, class Place, int... I>
JAXSPLICE_OP void scatter(const Place& place, X x, Indices<I...>) {
  ((place[I] = x[I]), ...);
}

template <class X, class Place>
__attribute__((noinline)) void store_each(Place place, X x) {
  scatter(place, x, Upto<kLanes<X>>{});
}

template <class X, class Place>
JAXSPLICE_OP void store(Place place, X x) {
  if constexpr (kLanes<X> <= kMostInlinedLanes) {
    scatter(place, x, Upto<kLanes<X>>{});
  } else {
    store_each(place, x);
  }
}

template <class X, class Place, class Mask>
__attribute__((noinline)) X load_some(Place place, Mask mask) {
  X x = {};
  for (int i = 0; i < kLanes<X>; ++i) {
    if (mask[i]) x[i] = place[i];
  }
  return x;
}

template <class X, class Place, class Mask>
__attribute__((noinline)) void store_some(Place place, X x, Mask mask) {
  for (int i = 0; i < kLanes<X>; ++i) {
    if (mask[i]) place[i] = x[i];
  }
}

// clang-format off
template <class Place> inline constexpr bool kContiguous = false;
template <class T> inline constexpr bool kContiguous<T*> = true;
template <class Place> inline constexpr bool kStrided = false;
template <class T> inline constexpr bool kStrided<Strided<T>> = true;
// clang-format on

// From this stride on, the offset of a vector's last lane may not fit in 32 bits.
inline constexpr int64_t kFarStride = 1 << 27;

template <class X, class Place, class Mask>
JAXSPLICE_OP X load(Place place, Mask mask) {
  if constexpr (kGathers<X, Place>)
    return gather_by_instruction<X>(place, to_mask<Signed<X>>(mask));
  if constexpr (kStrided<Place> && kGathers<X, Scattered<Element<X>, Like<int, X>>>) {
    if (place.stride > -kFarStride && place.stride < kFarStride) {
      const auto offsets = iota<Like<int, X>>(0) * static_cast<int>(place.stride);
      return gather_by_instruction<X>(scattered(place.first, offsets), to_mask<Signed<X>>(mask));
    }
  }
#ifdef __AVX__
  if constexpr (kContiguous<Place> && kMaskable<X>) {
    using Floats = Vector<float, sizeof(X) / 4>;
    const auto words = (Signed<Floats>)to_mask<Signed<X>>(mask);
#ifdef __AVX512F__
    if constexpr (sizeof(X) == 64)
      return (X)__builtin_ia32_loadups512_mask((const float*)place, Floats{}, mask_bits(words));
#endif
    if constexpr (sizeof(X) == 32)
      return (X)__builtin_ia32_maskloadps256((const Floats*)place, words);
    if constexpr (sizeof(X) == 16) return (X)__builtin_ia32_maskloadps((const Floats*)place, words);
  }
#endif
  return all(mask) ? load<X>(place) : load_some<X>(place, mask);
}

template <class X, class Place, class Mask>
JAXSPLICE_OP void store(Place place, X x, Mask mask) {
#ifdef __AVX__
  if constexpr (kContiguous<Place> && kMaskable<X>) {
    using Floats = Vector<float, sizeof(X) / 4>;
    const auto words = (Signed<Floats>)to_mask<Signed<X>>(mask);
#ifdef __AVX512F__
    if constexpr (sizeof(X) == 64)
      return __builtin_ia32_storeups512_mask((float*)place, (Floats)x, mask_bits(words));
#endif
    if (all(mask)) return store(place, x);  // AVX's masked store is slow on AMD's cores
    if constexpr (sizeof(X) == 32)
      return __builtin_ia32_maskstoreps256((Floats*)place, words, (Floats)x);
    if constexpr (sizeof(X) == 16)
      return __builtin_ia32_maskstoreps((Floats*)place, words, (Floats)x);
  }
#endif
  all(mask) ? store(place, x) : store_some(place, x, mask);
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

#endif  // JAXSPLICE_DETAIL_TILE_MEMORY_H_

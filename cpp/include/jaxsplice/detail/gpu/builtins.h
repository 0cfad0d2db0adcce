// NVRTC has no standard headers, and lacks the builtins of g++ that detail/tile is written with.
#ifndef JAXSPLICE_DETAIL_GPU_BUILTINS_H_
#define JAXSPLICE_DETAIL_GPU_BUILTINS_H_

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;

namespace jaxsplice::gpu {
template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;
}  // namespace jaxsplice::gpu

// These two stand only in branches for vectors, which a GPU never takes.
#define __asm__(...)
#define __builtin_convertvector(x, ...) x

#define __is_same(...) jaxsplice::gpu::kSame<__VA_ARGS__>
#define __builtin_inf() __builtin_bit_cast(double, 0x7ff0000000000000ull)
#define __builtin_nan(payload) __builtin_bit_cast(double, 0x7ff8000000000000ull)
#define __builtin_memcpy ::memcpy
#define __builtin_clzll ::__clzll
#define __builtin_popcountll ::__popcll
#define __builtin_fma ::fma
#define __builtin_fmaf ::fmaf
#define __builtin_fmod ::fmod
#define __builtin_sqrt ::sqrt
#define __builtin_sqrtf ::sqrtf
#define __builtin_sin ::sin
#define __builtin_cos ::cos
#define __builtin_tan ::tan

#endif  // JAXSPLICE_DETAIL_GPU_BUILTINS_H_

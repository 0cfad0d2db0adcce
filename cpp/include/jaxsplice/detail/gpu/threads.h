// How the threads of generated CUDA work together: reductions, atomics and failures.
#ifndef JAXSPLICE_DETAIL_GPU_THREADS_H_
#define JAXSPLICE_DETAIL_GPU_THREADS_H_

#include "../tile/message.h"
#include "../tile/ops.h"

namespace jaxsplice::gpu {

inline constexpr int kWarp = 32;

// The unsigned type that CUDA's shuffles and atomics take for a T.
// clang-format off
template <bool IsWide> struct WordOf { using Type = unsigned; };
template <> struct WordOf<true> { using Type = unsigned long long; };
template <class T> using Word = typename WordOf<sizeof(T) == 8>::Type;
// clang-format on

// A team of `Team` threads is a whole block if it is larger than a warp. Otherwise it is an aligned
// part of one warp, and these are its lanes.
template <int Team>
JAXSPLICE_OP unsigned lanes() {
  if constexpr (Team >= kWarp) {
    return 0xffffffff;
  } else {
    return ((1u << Team) - 1) << (threadIdx.x % kWarp / Team * Team);
  }
}

template <int Team>
JAXSPLICE_OP void barrier() {
  if constexpr (Team > kWarp) {
    __syncthreads();
  } else {
    __syncwarp(lanes<Team>());
  }
}

// Folds `x` over each group of `Width` adjacent threads, and gives all of them the result. Every
// thread of the team must call it. A group of several warps is the whole team, and passes a value
// for each warp through the first 256 bytes of `shared`.
template <int Width, int Team, class Function, class T>
JAXSPLICE_OP T across(Function function, T x, [[maybe_unused]] char* shared) {
  if constexpr (Width > kWarp) {
    T* const of_warps = reinterpret_cast<T*>(shared);
    x = across<kWarp, Team>(function, x, shared);
    __syncthreads();  // the last fold's values have been read
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = x;
    __syncthreads();
    return across<Width / kWarp, Team>(function, of_warps[threadIdx.x % (Width / kWarp)], shared);
  } else if constexpr (Width > 1) {
    const Word<T> other = __shfl_xor_sync(lanes<Team>(), Word<T>(tile::bits(x)), Width / 2);
    const T folded = function(x, tile::bit_cast<T>(tile::Bits<T>(other)));
    return across<Width / 2, Team>(function, folded, shared);
  } else {
    return x;
  }
}

// Replaces the element by `update` of it, in one step, and returns the old one. As on a CPU, it
// orders the accesses around it, so that a kernel can build a lock. An element of under four bytes
// is changed within the aligned word that holds it.
template <class T, class Update>
JAXSPLICE_OP T atomic_update(T* address, Update update) {
  const int before = reinterpret_cast<uint64_t>(address) % sizeof(Word<T>), shift = 8 * before;
  auto* const word = reinterpret_cast<Word<T>*>(reinterpret_cast<char*>(address) - before);
  const Word<T> others = ~(Word<T>(tile::Bits<T>(-1)) << shift);
  __threadfence();
  for (Word<T> seen = atomicOr(word, Word<T>(0));;) {
    const T old = tile::bit_cast<T>(tile::Bits<T>(seen >> shift));
    const Word<T> wanted = (seen & others) | Word<T>(tile::bits(T(update(old)))) << shift;
    const Word<T> found = atomicCAS(word, seen, wanted);
    if (found == seen) return __threadfence(), old;
    seen = found;
  }
}

// These are one instruction each, which never has to try again, however many threads contend.
#define JAXSPLICE_ATOMIC(name, function, Operand)                                            \
  template <class T>                                                                         \
  JAXSPLICE_OP T atomic_##name(T* address, T x) {                                            \
    __threadfence();                                                                         \
    const T old = T(function(reinterpret_cast<Operand*>(address), static_cast<Operand>(x))); \
    return __threadfence(), old;                                                             \
  }
JAXSPLICE_ATOMIC(float_add, atomicAdd, T)
JAXSPLICE_ATOMIC(min, atomicMin, T)
JAXSPLICE_ATOMIC(max, atomicMax, T)
JAXSPLICE_ATOMIC(add, atomicAdd, Word<T>)
JAXSPLICE_ATOMIC(bit_and, atomicAnd, Word<T>)
JAXSPLICE_ATOMIC(bit_or, atomicOr, Word<T>)
JAXSPLICE_ATOMIC(bit_xor, atomicXor, Word<T>)
#undef JAXSPLICE_ATOMIC

// For an array of this thread's own, on which CUDA allows no atomics.
template <class T, class Update>
JAXSPLICE_OP T private_update(T* address, Update update) {
  const T old = *address;
  *address = T(update(old));
  return old;
}

// It starts as zeros. The host reads the message once the kernel has finished.
struct Failure {
  alignas(16) unsigned is_taken;
  alignas(16) char message[tile::kMessageBytes];
};

// Of the threads that fail, the first to arrive writes the message.
__attribute__((noinline)) inline void report(char* memory, const char* text, const int64_t* numbers,
                                             int count) {
  Failure* const failure = reinterpret_cast<Failure*>(memory);
  if (atomicOr(&failure->is_taken, 1u) == 0) {
    tile::write_message(failure->message, text, numbers, count);
  }
}

// `flag` starts as zero, and becomes the number of the launch that gave up, counted from one.
JAXSPLICE_OP void give_up(char* flag, unsigned launch) {
  atomicOr(reinterpret_cast<unsigned*>(flag), launch);
}

// All threads of a launch get the same answer, even while one of them gives up.
JAXSPLICE_OP bool has_given_up_before(char* flag, unsigned launch) {
  const unsigned number = *reinterpret_cast<volatile unsigned*>(flag);
  return number != 0 && number != launch;
}

}  // namespace jaxsplice::gpu

#endif  // JAXSPLICE_DETAIL_GPU_THREADS_H_

// JAX's random numbers, for a kernel that takes a key as an operand of shape ().
//
//   float noisy(js::Key key, float x) { return x + js::Random(key).normal<float>(); }
//   JAXSPLICE_KERNEL(noisy, "(),()->()", noisy);
#ifndef JAXSPLICE_RANDOM_H_
#define JAXSPLICE_RANDOM_H_

#include <math.h>

#include "kernel.h"

namespace jaxsplice {

// A key of JAX's default kind, Threefry-2x32.
struct Key {
  uint32_t first, second;
  JAXSPLICE_DETAIL_FIELDS(JAXSPLICE_FORM_KEY, first, second);

  // jax.random.split(key, n)[i], for any n. It is also jax.random.fold_in(key, i).
  JAXSPLICE_HOST_DEVICE Key split(uint64_t i) const {
    const uint32_t words[] = {first, second, first ^ second ^ 0x1BD11BDA};
    const int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    uint32_t a = static_cast<uint32_t>(i >> 32) + first, b = static_cast<uint32_t>(i) + second;
    for (uint32_t group = 1; group <= 5; ++group) {
      for (const int by : rotations[(group - 1) % 2]) {
        a += b;
        b = (b << by | b >> (32 - by)) ^ a;
      }
      a += words[group % 3];
      b += words[(group + 1) % 3] + group;
    }
    return {a, b};
  }
};

// Its i-th draw, of whatever kind, is element i of the array that JAX draws from the key.
class Random {
 public:
  JAXSPLICE_HOST_DEVICE explicit Random(Key key) : key_(key) {}

  // As jax.random.bits.
  JAXSPLICE_HOST_DEVICE uint32_t bits32() {
    const Key block = key_.split(drawn_++);
    return block.first ^ block.second;
  }
  JAXSPLICE_HOST_DEVICE uint64_t bits64() {
    const Key block = key_.split(drawn_++);
    return uint64_t{block.first} << 32 | block.second;
  }

  // As jax.random.uniform, in [0, 1).
  template <class Float>
  JAXSPLICE_HOST_DEVICE Float uniform() {
    static_assert(__is_same(Float, float) || __is_same(Float, double),
                  "a kernel draws a float or a double. In a differentiable one, use js::Plain<T>");
    if constexpr (sizeof(Float) == 4) {
      return static_cast<float>(static_cast<int32_t>(bits32() >> 9)) * 0x1p-23f;
    } else {
      return static_cast<double>(static_cast<int64_t>(bits64() >> 12)) * 0x1p-52;
    }
  }

  // As jax.random.normal, but for rounding.
  template <class Float>
  JAXSPLICE_HOST_DEVICE Float normal() {
    const Float lowest = -1 + Float(sizeof(Float) == 4 ? 0x1p-24 : 0x1p-53);
    return static_cast<Float>(sqrt(2.0) * inverse_erf(2 * uniform<Float>() + lowest));
  }

 private:
  // Winitzki's approximation is within 0.4%, and Halley's method then triples its digits.
  JAXSPLICE_HOST_DEVICE static double inverse_erf(double y) {
    const double size = fabs(y), logarithm = log1p(-y * y), middle = 4.3307 + logarithm / 2;
    double x = sqrt(-logarithm / 0.147 / (sqrt(middle * middle - logarithm / 0.147) + middle));
    for (int step = 0; step < 3; ++step) {
      const double error = size < 0.5 ? erf(x) - size : (1 - size) - erfc(x);
      x -= error / (1.1283791670955126 * exp(-x * x) + x * error);
    }
    return copysign(x, y);
  }

  Key key_;
  uint64_t drawn_ = 0;
};

}  // namespace jaxsplice

#endif  // JAXSPLICE_RANDOM_H_

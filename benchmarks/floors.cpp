// The least that a kernel can do: pass over its arrays once, or keep the multipliers busy.
#include <jaxsplice/detail/tile/ops.h>
#include <jaxsplice/kernel.h>

void copy(float x, float& y) { y = x; }
JAXSPLICE_KERNEL(copy, "()->()", copy);

void add(float a, float b, float& y) { y = a + b; }
JAXSPLICE_KERNEL(add, "(),()->()", add);

void multiply_add(float x, float& y, float& count, int64_t trips) {
#if defined(__AVX512F__)
  constexpr int kLanes = 16;
#elif defined(__AVX2__)
  constexpr int kLanes = 8;
#else
  constexpr int kLanes = 4;
#endif
  constexpr int kChains = 12;
  jaxsplice::tile::Vector<float, kLanes> sums[kChains], total = {};
  for (int i = 0; i < kChains; ++i) sums[i] = total + x * i;
  for (int64_t trip = 0; trip < trips; ++trip) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * x + x;
  }
  for (int i = 0; i < kChains; ++i) total += sums[i];
  y = jaxsplice::tile::across([](auto a, auto b) { return a + b; }, total);
  count = trips * kChains * kLanes;
}
JAXSPLICE_KERNEL(multiply_add, "()->(),(); trips", multiply_add);

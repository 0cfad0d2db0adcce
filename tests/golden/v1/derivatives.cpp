// The source of libderivatives-x86_64.so.gz, which holds derivatives as kernel ABI 1 lays them out
// and must never be rebuilt.
#include <jaxsplice/autodiff.h>

template <class T>
void drift(js::InOut<T, 1> x, int32_t pick, T rate, T& energy, T offset) {
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < x.size(); ++i) sum += x[i] * x[i];
  energy = sum * x[pick];
  for (T& value : x) value = sin(rate * value + offset);
}
JAXSPLICE_DIFFERENTIABLE(drift, "(n),(),()->(n),(); offset", drift);

template <class T>
void ratio(T a, T b, T& y) {
  y = sqrt(a) / b;
}
JAXSPLICE_DIFFERENTIABLE(ratio, "(),()->()", ratio);

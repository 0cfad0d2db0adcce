#include <jaxsplice/autodiff.h>

template <class T>
void rms_norm(js::In<T, 1> x, js::Out<T, 1> y, T eps) {
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < x.size(); ++i) sum += x[i] * x[i];
  const T scale = 1 / sqrt(sum / x.size() + eps);
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * scale;
}
JAXSPLICE_DIFFERENTIABLE(rms_norm, "(n)->(n); eps", rms_norm);

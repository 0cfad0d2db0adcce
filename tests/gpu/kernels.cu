// The kernels of the GPU tests.
#include <jaxsplice/autodiff.h>
#include <jaxsplice/random.h>

template <class T>
JAXSPLICE_HOST_DEVICE void axpy(T a, T x, T y, T& out) {
  out = a * x + y;
}
JAXSPLICE_KERNEL(axpy, "(),(),()->()", axpy<float>, axpy<js::bfloat16>, axpy<int32_t>);

JAXSPLICE_HOST_DEVICE static void matvec(js::In<float, 2> m, js::In<float, 1> x,
                                         js::Out<float, 1> y, double scale) {
  for (int64_t i = 0; i < m.dim(0); ++i) {
    for (int64_t j = 0; j < m.dim(1); ++j) y[i] += m(i, j) * x[j] * scale;
  }
}
JAXSPLICE_KERNEL(matvec, "(m,n),(n)->(m); scale", matvec);

JAXSPLICE_HOST_DEVICE void series(js::InOut<float, 0> x, const char* mode, js::In<float, 1> terms) {
  float sum = 0;
  for (float term : terms) sum = sum * x[0] + term;
  x[0] = mode[0] == 's' ? std::sin(sum) : sum;
}
JAXSPLICE_KERNEL(series, "()->(); mode, terms", series);

__global__ void reverse_kernel(const float* x, float* y, int64_t size) {
  const int64_t i = blockIdx.x * 128 + threadIdx.x;
  if (i < size) y[i] = x[size - 1 - i];
}

void reverse(js::Context& context, js::In<float, 1> x, js::Out<float, 1> y) {
  const float* from = x.data();
  float* to = y.data();
  int64_t size = x.size();
  void* parameters[] = {&from, &to, &size};
  if (size == 13) return context.fail("unlucky");
  cudaLaunchKernel(reverse_kernel, dim3(size / 128 + 1), dim3(128), parameters, 0,
                   context.stream());
}
JAXSPLICE_KERNEL(reverse, "(n)->(n)", reverse);

// It would read the GPU's memory from the host, so it is for the CPU alone.
void positive(js::Context& context, float x, float& y) {
  if ((y = x) < 0) context.fail("negative");
}
JAXSPLICE_KERNEL(positive, "()->()", positive);

template <class T>
JAXSPLICE_HOST_DEVICE void ripple(T x, T width, T& y) {
  y = sin(x) * exp(-abs(x) / width);
}
JAXSPLICE_DIFFERENTIABLE(ripple, "(),()->()", ripple);

template <class T>
JAXSPLICE_HOST_DEVICE void log_sum_exp(js::In<T, 1> x, T& y, T scale) {
  T sum = 0;
  for (const T& term : x) sum += exp(scale * term);
  y = log(sum);
}
JAXSPLICE_DIFFERENTIABLE(log_sum_exp, "(n)->(); scale", log_sum_exp);

enum class Noise { none, normal };
JAXSPLICE_ENUM(Noise, Noise::none, Noise::normal);

template <class T>
struct Detector {
  T gain, spread;
  JAXSPLICE_FIELDS(gain, spread);
};

template <class T>
JAXSPLICE_HOST_DEVICE T measure(js::Key key, T x, Detector<T> detector, Noise noise) {
  const auto draw = noise == Noise::none ? 0 : js::Random(key).normal<js::Plain<T>>();
  return detector.gain * x + detector.spread * draw;
}
JAXSPLICE_DIFFERENTIABLE(measure, "(),(),()->(); noise=normal", measure);

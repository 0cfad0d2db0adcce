// Templates for the tests of JAXSPLICE_DIFFERENTIABLE. autodiff_support.py has each in plain JAX.
#include <jaxsplice/autodiff.h>

#include <array>
#include <vector>

template <class T>
void decay(js::In<T, 1> p, T t, T& y, int terms) {
  y = 0;
  for (int k = 0; k < terms; ++k) y += p[2 * k] * exp(-p[2 * k + 1] * t);
}
JAXSPLICE_DIFFERENTIABLE_DOC(decay, "(k),()->(); terms", "A sum of exponentials.", decay);

template <class T>
void wave(T a, T b, T c, T& y) {
  y = a > 0 ? a * std::sin(b * c) : 0.25 * a * a / (1 + c * c);
}
JAXSPLICE_DIFFERENTIABLE(wave, "(),(),()->()", wave);

template <class T>
T square(T x) {
  return x * x;
}

template <class T>
void rosenbrock(js::In<T, 1> x, T& y) {
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 1; i < x.size(); ++i) {
    sum += 100 * square(x[i] - square(x[i - 1])) + square(1 - x[i - 1]);
  }
  y = sum;
}
JAXSPLICE_DIFFERENTIABLE(rosenbrock, "(n)->()", rosenbrock);

// Every kind of parameter: one that is updated, an integer, a float that is no T, a result whose
// size is a keyword, an integer result, and attributes of T.
template <class T>
void medley(js::Context& context, js::InOut<T, 1> state, js::In<T, 2> matrix, int32_t pick,
            float weight, js::Out<T, 1> powers, int32_t& trips, T& energy, T rate,
            js::In<T, 1> bias, const char* mode) {
  if (pick < 0) return context.fail("pick is negative");
  constexpr T kHalf = 0.5;
  const int64_t size = state.size();
  const std::vector<T> before(state.begin(), state.end());
  T* const pushed = context.scratch<T>(size);
  context.parallel_for(size, [&](int64_t i) {
    pushed[i] = bias[i % bias.size()];
    for (int64_t j = 0; j < size; ++j) pushed[i] += matrix(i, j) * before[j];
  });
  for (int64_t i = 0; i < size; ++i)
    state[i] += rate * (mode[0] == 't' ? tanh(pushed[i]) : pushed[i]);
  std::array<T, 2> pair = {state[pick], weight * before[0]};
  for (int64_t k = 0; k < powers.size(); ++k) powers[k] = pow(pair[0], k) * pair[1];
  energy = kHalf * square(pair[0]) + 3;
  for (trips = 0; energy > 1; ++trips) energy /= 2;
}
JAXSPLICE_DIFFERENTIABLE(medley, "(n),(n,n),(),()->(n),(k),(),(); rate, bias, mode", medley);

template <class T>
void interpolate(js::In<T, 1> table, T x, T& y) {
  const int i = clamp(int(x), 0, int(table.size()) - 2);
  y = table[i] + (x - i) * (table[i + 1] - table[i]);
}
JAXSPLICE_DIFFERENTIABLE(interpolate, "(n),()->()", interpolate);

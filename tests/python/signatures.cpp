// Kernels that use what a signature offers beyond arrays of fixed names.
#include <jaxsplice/autodiff.h>
#include <jaxsplice/random.h>

#include <string>

JAXSPLICE_KERNEL(bessel, "()->()", j0f);

int32_t argmax(js::Context&, js::In<float, 1> x, float& best, bool last) {
  int32_t found = 0;
  for (int32_t i = 0; i < x.size(); ++i) {
    if (x[i] > x[found] || (last && x[i] == x[found])) found = i;
  }
  best = x[found];
  return found;
}
JAXSPLICE_KERNEL(argmax, "(n)->(),(); last=false", argmax);

template <class T>
void convolve(js::In<T, 1> a, js::In<T, 1> b, js::Out<T, 1> c) {
  for (T& sum : c) sum = 0;
  for (int64_t i = 0; i < a.size(); ++i) {
    for (int64_t k = 0; k < b.size(); ++k) c[i + k] += a[i] * b[k];
  }
}
JAXSPLICE_DIFFERENTIABLE(convolve, "(n),(m)->(n + m - 1)", convolve);

// Puts the values of `between` among those of x, and also gives every second one of x.
void weave(js::In<float, 1> x, js::In<float, 1> between, js::Out<float, 1> y,
           js::Out<float, 1> even) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = i % 2 ? between[i / 2] : x[i / 2];
  for (int64_t i = 0; i < even.size(); ++i) even[i] = x[2 * i];
}
JAXSPLICE_KERNEL(weave, "(n),(n-1)->(2*n-1),((n+1)/2)", weave);

void matmul(js::In<float, 2> a, js::In<float, 2> b, js::Out<float, 2> c) {
  for (int64_t i = 0; i < c.dim(0); ++i) {
    for (int64_t j = 0; j < c.dim(1); ++j) {
      c(i, j) = 0;
      for (int64_t k = 0; k < a.dim(1); ++k) c(i, j) += a(i, k) * b(k, j);
    }
  }
}
JAXSPLICE_KERNEL(matmul, "(n?,k),(k,m?)->(n?,m?)", matmul);

namespace other {
enum class Edge { wrap = 7, clip = -2 };
struct Spring {
  double unlisted = 100;
  float stiffness;
  int8_t coils;
};
}  // namespace other
JAXSPLICE_ENUM(other::Edge, other::Edge::clip, other::Edge::wrap);

float take(js::In<float, 1> x, int32_t i, other::Edge edge, std::string label,
           js::In<double, 1> terms) {
  const auto last = static_cast<int32_t>(x.size() - 1);
  const float value = x[edge == other::Edge::wrap ? i % (last + 1) : clamp(i, 0, last)];
  return static_cast<float>(value * terms[0] + terms[1] * static_cast<double>(label.size()));
}
JAXSPLICE_KERNEL(take, "(n),()->(); edge=clip, label='a, (b', terms=[1, 0]", take);

struct Spring : other::Spring {
  other::Edge edge;
  JAXSPLICE_FIELDS(coils, stiffness, edge);
};

float force(const Spring& spring, js::In<float, 1> x, Spring fixed, float offset) {
  const auto one = [&](const Spring& s) { return s.stiffness * s.coils + float(s.edge); };
  return one(spring) * x[0] + one(fixed) * x[1] + offset + float(fixed.unlisted);
}
JAXSPLICE_KERNEL(force, "(),(2)->(); fixed={coils: 1, stiffness: 0.5, edge: wrap}, offset=0",
                 force);

template <class T>
struct Pulse {
  T height, width;
  int32_t power;
  JAXSPLICE_FIELDS(height, width, power);
};

template <class T>
T pulse(T t, Pulse<T> p) {
  return p.height * exp(-pow(t / p.width, p.power));
}
JAXSPLICE_DIFFERENTIABLE(pulse, "(),()->()", pulse);

template <class T>
void draw(js::Key key, js::Out<T, 1> uniform, js::Out<T, 1> normal, js::Out<uint32_t, 1> bits) {
  js::Random first(key), second(key), third(key.split(5));
  for (T& value : uniform) value = first.uniform<T>();
  for (T& value : normal) value = second.normal<T>();
  for (uint32_t& value : bits) value = third.bits32();
}
JAXSPLICE_KERNEL(draw, "()->(n),(n),(n)", draw<float>, draw<double>);

template <class T>
T noisy(T mean, js::Key key, T spread) {
  return mean + spread * js::Random(key).normal<js::Plain<T>>();
}
JAXSPLICE_DIFFERENTIABLE(noisy, "(),(),()->()", noisy);

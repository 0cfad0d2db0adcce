// Templates for bench_derivatives.py, with hand-written rules and Eigen's forward mode as peers.
#include <jaxsplice/autodiff.h>

#ifdef WITH_EIGEN
#include <Eigen/Core>
#include <unsupported/Eigen/AutoDiff>
#endif

// Elementwise, with three operands.

template <class T>
void lorentzian(T x, T centre, T width, T& y) {
  const T d = x - centre;
  y = width / (d * d + width * width);
}
JAXSPLICE_DIFFERENTIABLE(lorentzian, "(),(),()->()", lorentzian);

void lorentzian_rule(float x, float centre, float width, float ct, float& by_x, float& by_centre,
                     float& by_width) {
  const float d = x - centre, inverse = 1 / (d * d + width * width);
  by_centre = 2 * ct * width * d * inverse * inverse;
  by_x = -by_centre;
  by_width = ct * (d * d - width * width) * inverse * inverse;
}
JAXSPLICE_KERNEL(lorentzian_rule, "(),(),(),()->(),(),()", lorentzian_rule);

template <class T>
void ringdown(T t, T rate, T frequency, T& y) {
  y = exp(-rate * t) * sin(frequency * t);
}
JAXSPLICE_DIFFERENTIABLE(ringdown, "(),(),()->()", ringdown);

void ringdown_rule(float t, float rate, float frequency, float ct, float& by_t, float& by_rate,
                   float& by_frequency) {
  const float envelope = ct * exp(-rate * t);
  const float along = envelope * sin(frequency * t), across = envelope * cos(frequency * t);
  by_t = frequency * across - rate * along;
  by_rate = -t * along;
  by_frequency = t * across;
}
JAXSPLICE_KERNEL(ringdown_rule, "(),(),(),()->(),(),()", ringdown_rule);

template <class T>
void huber(T x, T centre, T scale, T& y) {
  const T z = (x - centre) / scale;
  if (abs(z) < 1) {
    y = z * z / 2;
  } else {
    y = abs(z) - 0.5f;
  }
}
JAXSPLICE_DIFFERENTIABLE(huber, "(),(),()->()", huber);

void huber_rule(float x, float centre, float scale, float ct, float& by_x, float& by_centre,
                float& by_scale) {
  const float inverse = 1 / scale, z = (x - centre) * inverse;
  by_x = ct * clamp(z, -1.f, 1.f) * inverse;
  by_centre = -by_x;
  by_scale = -by_x * z;
}
JAXSPLICE_KERNEL(huber_rule, "(),(),(),()->(),(),()", huber_rule);

#ifdef WITH_EIGEN
using Jet = Eigen::AutoDiffScalar<Eigen::Vector3f>;

template <void Function(Jet, Jet, Jet, Jet&)>
void by_eigen(float a, float b, float c, float ct, float& by_a, float& by_b, float& by_c) {
  Jet y;
  Function(Jet(a, 3, 0), Jet(b, 3, 1), Jet(c, 3, 2), y);
  by_a = ct * y.derivatives()[0];
  by_b = ct * y.derivatives()[1];
  by_c = ct * y.derivatives()[2];
}
JAXSPLICE_KERNEL(lorentzian_eigen, "(),(),(),()->(),(),()", by_eigen<lorentzian<Jet>>);
JAXSPLICE_KERNEL(ringdown_eigen, "(),(),(),()->(),(),()", by_eigen<ringdown<Jet>>);
JAXSPLICE_KERNEL(huber_eigen, "(),(),(),()->(),(),()", by_eigen<huber<Jet>>);
#endif

// Scalar functions of many inputs.

template <class T>
void rosenbrock(js::In<T, 1> x, T& y) {
  T sum = 0;
  for (int64_t i = 1; i < x.size(); ++i) {
    const T valley = x[i] - x[i - 1] * x[i - 1], along = 1 - x[i - 1];
    sum += 100 * valley * valley + along * along;
  }
  y = sum;
}
JAXSPLICE_DIFFERENTIABLE(rosenbrock, "(n)->()", rosenbrock);

// The log density of a path of log variances, with returns of 1.
template <class T>
void volatility(js::In<T, 1> h, T& y) {
  T sum = 0;
  for (int64_t i = 1; i < h.size(); ++i) {
    const T shock = h[i] - T(0.95) * h[i - 1];
    sum -= shock * shock + h[i] + exp(-h[i]);
  }
  y = sum / 2;
}
JAXSPLICE_DIFFERENTIABLE(volatility, "(n)->()", volatility);

// The cost of steering a pendulum with a torque at each step.
template <class T>
void pendulum(js::In<T, 1> torque, T& cost) {
  const T step = T(0.01);
  T angle = 1, speed = 0, sum = 0;
  for (const T& push : torque) {
    speed += step * (push - sin(angle) - speed);
    angle += step * speed;
    sum += angle * angle + push * push;
  }
  cost = sum;
}
JAXSPLICE_DIFFERENTIABLE(pendulum, "(n)->()", pendulum);

// A model with a few parameters, at one of many times.
template <class T>
void decay(js::In<T, 1> p, T t, T& y) {
  y = 0;
  for (int64_t k = 0; k < p.size(); k += 2) y += p[k] * exp(-p[k + 1] * t);
}
JAXSPLICE_DIFFERENTIABLE(decay, "(k),()->()", decay);

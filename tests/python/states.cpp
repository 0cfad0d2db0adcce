// Objects that count themselves, and kernels that use them.
#include <jaxsplice/autodiff.h>
#include <jaxsplice/state.h>

#include <atomic>
#include <memory>
#include <stdexcept>
#include <vector>

std::atomic<int32_t> made{0}, destroyed{0};

struct Polynomial {
  explicit Polynomial(std::vector<double> its_terms) : terms(std::move(its_terms)) { ++made; }
  Polynomial(const Polynomial&) = delete;
  ~Polynomial() { ++destroyed; }
  std::vector<double> terms;
};

Polynomial polynomial(js::In<double, 1> terms, double scale) {
  if (terms.size() == 0) throw std::invalid_argument("there are no terms");
  std::vector<double> scaled;
  for (const double term : terms) scaled.push_back(term * scale);
  return Polynomial(scaled);
}
JAXSPLICE_STATE(polynomial, "terms, scale=1", polynomial);

std::unique_ptr<Polynomial> constant(js::Context&, double value) {
  return value < 0 ? nullptr : std::make_unique<Polynomial>(std::vector{value});
}
JAXSPLICE_STATE(constant, "value", constant);

struct Negated {
  const Polynomial* inner;
};
Negated negated(js::State<const Polynomial> of) { return {of.get()}; }
JAXSPLICE_STATE(negated, "of", negated);

template <class T>
T evaluate(T x, js::State<const Polynomial> p) {
  T sum = 0;
  for (const double term : p->terms) sum = sum * x + T(term);
  return sum;
}
JAXSPLICE_DIFFERENTIABLE(evaluate, "()->(); p", evaluate);

float leading(const js::State<Negated>& p) { return -static_cast<float>(p->inner->terms[0]); }
JAXSPLICE_KERNEL(leading, "->(); p", leading);

int32_t counts(int32_t which) { return which == 0 ? made : destroyed; }
JAXSPLICE_KERNEL(counts, "()->()", counts);

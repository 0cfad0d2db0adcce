// Catches a template whose code on Numbers is not the derivative of its code on floats.
//
// An audit runs the template a few more times at one batch element, in forward mode along an
// arbitrary direction, and looks for three faults:
//
// - The value differs from the function's, as after a test of the type T.
// - A result moves though no operand does, so the template has kept a T from an earlier call.
// - The slope differs from that at all nearby points. Eigen's QR, SVD and eigenvalues skip an entry
//   that is nearly zero, and with it that entry's slope. Its SVD also divides by how far a matrix
//   is from symmetric, which spoils slopes though not values.
//
// Rounding can make any two runs differ. So a difference counts only if it is far beyond how much
// the same results vary between nearby points.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_AUDIT_H_
#define JAXSPLICE_DETAIL_AUTODIFF_AUDIT_H_

#include <time.h>

#include <cmath>

#include "trial.h"

#pragma GCC visibility push(hidden)
namespace jaxsplice::detail::autodiff {

// The time that audits may take: 20 ms at first, and then 1 part in 500 of the time that passes.
class Allowance {
 public:
  static int64_t now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
  }

  bool has_any(int64_t time) const {
    return __atomic_load_n(&is_lifted_, __ATOMIC_RELAXED) ||
           time >= __atomic_load_n(&next_, __ATOMIC_RELAXED);
  }

  // After a fault, every element is audited, so that the same call cannot pass the next time.
  void lift() { __atomic_store_n(&is_lifted_, true, __ATOMIC_RELAXED); }

  // Threads may lose each other's updates, which only allows a little more.
  void spend(int64_t start, int64_t end) {
    if (__atomic_add_fetch(&spent_, end - start, __ATOMIC_RELAXED) < kAtFirstNs) return;
    __atomic_store_n(&next_, end + kPausePerNs * (end - start), __ATOMIC_RELAXED);
  }

 private:
  static constexpr int64_t kAtFirstNs = 20'000'000, kPausePerNs = 500;
  int64_t spent_ = 0, next_ = 0;
  bool is_lifted_ = false;
};

template <class Family, class Scalar, int Order>
class Audit {
  using Type = Nested<Scalar, Order>;
  using Run = Outcome<Scalar>;

 public:
  Audit(QuietContext& context, const Point& point) : trial_(context, point), point_(point) {}

  // Whether the template may lose slopes. Then every element needs find_lost_slope().
  static bool uses_eigens_factorisations() { return Family::kUsesEigen && asks_for_least<Type>; }

  // Each returns what is wrong, or null. If a run fails, the derivative itself will say why.
  __attribute__((cold)) const char* find_any_fault() {
    const Run moving = trial_.template run<Type>(point_.moving);
    if (moving.has_failed) return nullptr;
    if (trial_.template run<Type>(0).moves) {
      return "its derivative would be wrong, because the template keeps a T that depends on an "
             "operand from one call to the next, as in a static variable. Keep only constants "
             "there";
    }
    if (differs_from_function(moving)) {
      return "its derivative would be wrong, because the template computes another value when T "
             "is a class than when it is a float. Test js::Plain<T> where it tests the type T, "
             "and do not overload a function for plain floats";
    }
    return find_lost_slope();
  }

  const char* find_lost_slope() {
    if (!uses_eigens_factorisations()) return nullptr;
    // An error can lie across one direction by chance, but hardly across two.
    if (!has_wrong_slope()) {
      trial_.turn();
      if (!has_wrong_slope()) return nullptr;
    }
    return "its derivative would be wrong at these operands, because Eigen's QR, SVD and "
           "eigenvalues lose slopes where entries are nearly zero, and its SVD where a matrix is "
           "nearly symmetric. Factorise with jax.numpy.linalg, or to solve, use llt, ldlt or lu";
  }

 private:
  enum class Verdict { kRight, kWrong, kUnknown };

  // Nearby points come in opposite pairs, so that both sides of a kink are seen.
  static constexpr int kNearbyPoints = 8;
  // A fault is at least this many times what nearby points differ by.
  static constexpr Scalar kMargin = 8;
  // And at least this part of the largest result.
  static constexpr Scalar kTolerance = static_cast<Scalar>(sizeof(Scalar) == 4 ? 1e-3 : 1e-6);

  // Two sizes of a nudge. Rounding stays far below the first, and Eigen is accurate by the second.
  static constexpr double kNear = sizeof(Scalar) == 4 ? 4e-5 : 2e-9,
                          kFar = sizeof(Scalar) == 4 ? 2e-3 : 2e-6;
  // Nearby points tell nothing about this one if they vary by more than this part of their scale.
  static constexpr Scalar kSmooth = static_cast<Scalar>(0.05);
  static constexpr Scalar kEpsilon = std::numeric_limits<Scalar>::epsilon();

  // The least and the greatest that one field of each result has been. A NaN stays in both.
  struct Spread {
    Spread(const Run& first, Scalar Run::Result::* its_field)
        : field(its_field), low(first.count), high(first.count) {
      for (int64_t j = 0; j < first.count; ++j) low[j] = high[j] = first.results[j].*field;
    }
    void add(const Run& run) {
      for (int64_t j = 0; j < run.count; ++j) {
        const Scalar next = run.results[j].*field;
        if (std::isnan(next) || next < low[j]) low[j] = next;
        if (std::isnan(next) || next > high[j]) high[j] = next;
      }
    }
    Scalar width(int64_t j) const { return high[j] - low[j]; }

    Scalar Run::Result::* field;
    Array<Scalar> low, high;
  };

  // Whether `test(j)` holds for any result.
  template <class Test>
  static bool any(const Run& run, Test test) {
    for (int64_t j = 0; j < run.count; ++j) {
      if (test(j)) return true;
    }
    return false;
  }

  bool differs_from_function(const Run& number) {
    const Run plain = trial_.template run<Scalar>(0);
    if (plain.has_failed) return false;
    // The two may add a long array up in different orders.
    const Scalar tolerance = kTolerance + static_cast<Scalar>(trial_.operand_values()) * kEpsilon;
    Spread of_plain(plain, &Run::Result::value), of_number(number, &Run::Result::value);
    const auto differs = [&](int64_t j) {
      const Scalar noise =
          of_plain.width(j) + of_number.width(j) + kEpsilon * number.results[j].scale;
      return std::abs(plain.results[j].value - number.results[j].value) >
             tolerance * plain.results[j].scale + kMargin * noise;
    };
    for (int nearby = 0; any(plain, differs); ++nearby) {
      if (nearby == kNearbyPoints) {
        // With a literal such as 1.0, the function goes on in double where a Number rounds to
        // float.
        const Run precise = trial_.template run<Nested<double, Order>>(0);
        if (precise.has_failed) break;
        of_number.add(precise);
        return any(plain, differs);
      }
      const Nudge nudge = {~uint64_t{0}, kNear, nearby};
      const auto one = trial_.template run<Scalar>(0, nudge);
      const auto other = trial_.template run<Type>(0, nudge);
      if (one.has_failed || other.has_failed) break;
      of_plain.add(one);
      of_number.add(other);
    }
    return false;
  }

  // A far nudge shows more, but may be too much for an ill-conditioned matrix.
  bool has_wrong_slope() {
    Verdict verdict = compare_slopes(kFar, Scale::kLargest);
    if (verdict == Verdict::kUnknown) verdict = compare_slopes(kNear, Scale::kOwn);
    return verdict == Verdict::kWrong;
  }

  // It compares magnitudes, because a factor's sign may flip between nearby points.
  Verdict compare_slopes(double size, Scale scale) {
    const auto run = [&](double its_size, int number) {
      return trial_.template run<Type>(point_.moving, {point_.moving, its_size, number}, scale);
    };
    // The derivative itself rounds in another way than this run, so a point next door must pass
    // too.
    const Run here = run(0, 0), next_door = run(kEpsilon, 0), first = run(size, 0);
    if (here.has_failed || next_door.has_failed || first.has_failed) return Verdict::kUnknown;
    Spread suspects(here, &Run::Result::steepness), around(first, &Run::Result::steepness);
    Spread signed_around(first, &Run::Result::slope);
    suspects.add(next_door);

    const auto is_rough = [&](int64_t j) {
      const Scalar change = std::abs(here.results[j].value) - std::abs(first.results[j].value);
      return !(around.width(j) + std::abs(change) <= kSmooth * first.results[j].scale);
    };
    const auto slack = [&](int64_t j) {
      return kTolerance * first.results[j].scale + around.width(j) / 2;
    };
    const auto is_steeper = [&](int64_t j) { return suspects.high[j] > around.high[j] + slack(j); };
    const auto is_flatter = [&](int64_t j) { return suspects.low[j] < around.low[j] - slack(j); };
    // Slopes of both signs come from a factor that flips, or from a slope that passes through zero
    // here. The second keeps them small, at least after a near nudge.
    const auto may_pass_zero = [&](int64_t j) {
      return signed_around.low[j] * signed_around.high[j] <= 0 &&
             (size == kFar || signed_around.width(j) <= kSmooth * first.results[j].scale);
    };
    const auto differs = [&](int64_t j) { return is_steeper(j) || is_flatter(j); };
    const auto is_wrong = [&](int64_t j) {
      return is_steeper(j) || (is_flatter(j) && !may_pass_zero(j));
    };
    for (int nearby = 1; !any(here, is_rough); ++nearby) {
      if (!any(here, differs)) return Verdict::kRight;
      if (nearby == kNearbyPoints) return any(here, is_wrong) ? Verdict::kWrong : Verdict::kUnknown;
      const Run next = run(size, nearby);
      if (next.has_failed) break;
      around.add(next);
      signed_around.add(next);
    }
    return Verdict::kUnknown;
  }

  Trial<Family, Scalar> trial_;
  const Point& point_;
};

}  // namespace jaxsplice::detail::autodiff
#pragma GCC visibility pop

#endif  // JAXSPLICE_DETAIL_AUTODIFF_AUDIT_H_

// Lets Eigen's matrices hold Numbers, whether Eigen is included before this, after it or never.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_EIGEN_H_
#define JAXSPLICE_DETAIL_AUTODIFF_EIGEN_H_

#include "number.h"

#define JAXSPLICE_DETAIL_NUMBER ::jaxsplice::detail::autodiff::Number<Value, Slope>

namespace Eigen {

template <class>
struct NumTraits;
template <class>
struct GenericNumTraits;

// With the tolerance of the plain float, so that a derivative takes the function's branches.
template <class Value, class Slope>
struct NumTraits<JAXSPLICE_DETAIL_NUMBER> : GenericNumTraits<JAXSPLICE_DETAIL_NUMBER> {
  JAXSPLICE_HOST_DEVICE static constexpr JAXSPLICE_DETAIL_NUMBER dummy_precision() {
    return NumTraits<::jaxsplice::detail::autodiff::ScalarOf<Value>>::dummy_precision();
  }
};

namespace internal {

template <class, class, class, int, int, bool, int>
struct triangular_solve_vector;

// Eigen's own substitution skips an entry that is zero, and with it that entry's slope. The numbers
// are those of OnTheLeft, Lower, UnitDiag and the two storage orders.
#define JAXSPLICE_DETAIL_SUBSTITUTE(row_major)                                                     \
  template <class Value, class Slope, class Index, int Mode, bool Conjugate>                       \
  struct triangular_solve_vector<JAXSPLICE_DETAIL_NUMBER, JAXSPLICE_DETAIL_NUMBER, Index, 1, Mode, \
                                 Conjugate, row_major> {                                           \
    static void run(Index size, const JAXSPLICE_DETAIL_NUMBER* matrix, Index stride,               \
                    JAXSPLICE_DETAIL_NUMBER* x) {                                                  \
      const auto place = [&](Index step) { return Mode & 1 ? step : size - 1 - step; };            \
      for (Index step = 0; step < size; ++step) {                                                  \
        const Index i = place(step);                                                               \
        for (Index before = 0; before < step; ++before) {                                          \
          const Index j = place(before);                                                           \
          x[i] -= matrix[row_major ? i * stride + j : j * stride + i] * x[j];                      \
        }                                                                                          \
        if (!(Mode & 4)) x[i] /= matrix[i * stride + i];                                           \
      }                                                                                            \
    }                                                                                              \
  }
JAXSPLICE_DETAIL_SUBSTITUTE(0);
JAXSPLICE_DETAIL_SUBSTITUTE(1);
#undef JAXSPLICE_DETAIL_SUBSTITUTE

}  // namespace internal
}  // namespace Eigen

#undef JAXSPLICE_DETAIL_NUMBER

#endif  // JAXSPLICE_DETAIL_AUTODIFF_EIGEN_H_

// The arrays that a kernel receives: dense, row-major and of a fixed rank.
#ifndef JAXSPLICE_VIEW_H_
#define JAXSPLICE_VIEW_H_

#include <stdint.h>

#include "detail/indices.h"
#include "host_device.h"

// A check needs exceptions, which code for a GPU or for Hexagon does not have.
#if !defined(JAXSPLICE_UNCHECKED) && defined(__cpp_exceptions) && !defined(__CUDACC__)
#define JAXSPLICE_DETAIL_CHECKS_INDICES
#include "detail/bounds.h"
#endif

namespace jaxsplice {
namespace detail {

template <class Scalar, int Rank>
class View
#ifdef JAXSPLICE_DETAIL_CHECKS_INDICES
    : public CheckedAccess<View<Scalar, Rank>, Scalar, typename MakeIndices<Rank>::Type>
#endif
{
 public:
  JAXSPLICE_HOST_DEVICE View(Scalar* data, const int64_t* dims)
      : View(data, dims, typename MakeIndices<Rank>::Type()) {}

  JAXSPLICE_HOST_DEVICE static constexpr int rank() { return Rank; }
  JAXSPLICE_HOST_DEVICE int64_t dim(int k) const {
#ifdef JAXSPLICE_DETAIL_CHECKS_INDICES
    if (k < 0 || k >= Rank) throw "it asks for dim(k) of a view that has no axis k";
#endif
    return dims_[k];
  }
  // The number of elements.
  JAXSPLICE_HOST_DEVICE int64_t size() const {
    int64_t size = 1;
    for (int k = 0; k < Rank; ++k) size *= dims_[k];
    return size;
  }

  JAXSPLICE_HOST_DEVICE Scalar* data() const { return data_; }
  JAXSPLICE_HOST_DEVICE Scalar* begin() const { return data_; }
  JAXSPLICE_HOST_DEVICE Scalar* end() const { return data_ + size(); }

#ifndef JAXSPLICE_DETAIL_CHECKS_INDICES
  // Element `i` in row-major order, at any rank. CheckedAccess has the same two operators.
  JAXSPLICE_HOST_DEVICE Scalar& operator[](int64_t i) const { return data_[i]; }

  template <class... Index>
  JAXSPLICE_HOST_DEVICE Scalar& operator()(Index... index) const {
    static_assert(sizeof...(Index) == Rank, "give one index for each dimension of the array");
    int64_t offset = 0;
    [[maybe_unused]] int k = 0;
    ((offset = offset * dims_[k++] + static_cast<int64_t>(index)), ...);
    return data_[offset];
  }
#endif

 private:
  // Without a loop, the compiler learns in time which views have the same sizes.
  template <int... Axis>
  JAXSPLICE_HOST_DEVICE View(Scalar* data, [[maybe_unused]] const int64_t* dims, Indices<Axis...>)
      : data_(data), dims_{dims[Axis]...} {}

  Scalar* data_;
  int64_t dims_[Rank > 0 ? Rank : 1];
};

}  // namespace detail

// An operand, or an array attribute.
template <class Scalar, int Rank>
struct In : detail::View<const Scalar, Rank> {
  using detail::View<const Scalar, Rank>::View;
};

// A result. It starts as zeros.
template <class Scalar, int Rank>
struct Out : detail::View<Scalar, Rank> {
  using detail::View<Scalar, Rank>::View;
};

// An operand that is updated in place. These become the first results, in their order.
template <class Scalar, int Rank>
struct InOut : detail::View<Scalar, Rank> {
  using detail::View<Scalar, Rank>::View;
};

}  // namespace jaxsplice

#endif  // JAXSPLICE_VIEW_H_

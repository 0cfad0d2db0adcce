// Checks the indices of views, in a way that lets a compiler drop the checks that cannot fail.
//
// g++ vectorises no loop that still has a check, and it does no algebra on bounds: inside
//
//   for (int64_t i = 1; i < n - 1; ++i) y[i] = x[i + 1];
//
// it cannot tell that i + 1 < n. It does recognise the loop's own test, i < n - 1. So a check that
// is about to fail also tries its test with a few small numbers taken from both sides, and in the
// types that the loop may have used. Only a test that the compiler has proved counts, so none of
// them is left in the code. clang does this algebra itself.
#ifndef JAXSPLICE_DETAIL_BOUNDS_H_
#define JAXSPLICE_DETAIL_BOUNDS_H_

#include <stdint.h>

#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "indices.h"

#define JAXSPLICE_DETAIL_INLINE __attribute__((always_inline)) inline

#pragma GCC visibility push(hidden)
namespace jaxsplice::detail {

class OutOfRange : public std::exception {
 public:
  OutOfRange(int64_t index, int64_t size, int axis, const char* file, int line) {
    char where[32] = "a view";
    if (axis >= 0) __builtin_snprintf(where, sizeof where, "axis %d", axis);
    __builtin_snprintf(
        text_, sizeof text_, "index %lld is out of range for %s of size %lld, at %s:%d",
        static_cast<long long>(index), where, static_cast<long long>(size), file, line);
  }
  const char* what() const noexcept override { return text_; }

 private:
  char text_[1024];
};

[[noreturn]] __attribute__((cold, noinline)) inline void throw_out_of_range(int64_t index,
                                                                            int64_t size, int axis,
                                                                            const char* file,
                                                                            int line) {
  throw OutOfRange(index, size, axis, file, line);
}

#ifdef _OPENMP
// No exception can leave a parallel region of OpenMP. A bad index there is noted instead, and the
// code goes on with a spare element. Every call of the library that is then under way fails.
struct BadIndices {
  uint64_t count;
  int64_t index, size;
  int axis, line;
  const char* file;
};
inline BadIndices bad_indices = {};

inline BadIndices latest_bad_index() {
  BadIndices latest;
#pragma omp critical(jaxsplice_bad_indices)
  latest = bad_indices;
  return latest;
}

__attribute__((cold, noinline)) inline void note_out_of_range(int64_t index, int64_t size, int axis,
                                                              const char* file, int line) {
  if (omp_get_level() == 0) throw_out_of_range(index, size, axis, file, line);
#pragma omp critical(jaxsplice_bad_indices)
  bad_indices = {bad_indices.count + 1, index, size, axis, line, file};
}

template <class Scalar>
Scalar& spare_element() {
  alignas(Scalar) static thread_local char memory[sizeof(Scalar)];
  return *reinterpret_cast<Scalar*>(memory);
}

// Throws if a bad index is noted while `body` runs.
template <class Body>
void watch_indices(Body&& body) {
  const uint64_t before = latest_bad_index().count;
  body();
  const BadIndices bad = latest_bad_index();
  if (bad.count != before) throw_out_of_range(bad.index, bad.size, bad.axis, bad.file, bad.line);
}
#else
[[noreturn]] JAXSPLICE_DETAIL_INLINE void note_out_of_range(int64_t index, int64_t size, int axis,
                                                            const char* file, int line) {
  throw_out_of_range(index, size, axis, file, line);
}

template <class Scalar>
Scalar& spare_element() {
  __builtin_unreachable();
}
#endif

}  // namespace jaxsplice::detail
#pragma GCC visibility pop

namespace jaxsplice::detail {

enum class IndexType { kInt, kSize, kOther };

// An index, and where in the source it was given. `Axis` is -1 for x[i].
template <int Axis>
struct Located {
  template <class Given,
            class = decltype(static_cast<int64_t>(*static_cast<const Given*>(nullptr)))>
  JAXSPLICE_DETAIL_INLINE Located(const Given& given, int its_one = 1,
                                  const char* its_file = __builtin_FILE(),
                                  int its_line = __builtin_LINE())
      : index(static_cast<int64_t>(given)),
        type(__is_same(Given, int)        ? IndexType::kInt
             : __is_same(Given, uint64_t) ? IndexType::kSize
                                          : IndexType::kOther),
        one(its_one),
        file(its_file),
        line(its_line) {}

  int64_t index;
  IndexType type;
  // Only the caller knows that this is 1. With a literal, g++ would turn i - 1 < n - 1 back into
  // i < n before it has seen what i is.
  int one;
  const char* file;
  int line;
};

JAXSPLICE_DETAIL_INLINE bool is_proved(bool test) { return __builtin_constant_p(test) && test; }

// Whether the compiler knows that `index < limit`, or that it is so for an index less one `Step`.
template <class Index, class Size, int... Step>
JAXSPLICE_DETAIL_INLINE bool is_proved_near(Index index, Size limit, int one, Indices<Step...>) {
  return (is_proved(index - Step * one < limit) || ...);
}

// Whether it knows that `index < size`, from a loop's test such as i < n - 2 or i + 2 < n. It is
// not always inlined, so that a source with thousands of constant indices compiles quickly.
template <class Index, class Size, int... Margin>
inline bool is_proved_below(Index index, Size size, int one, Indices<Margin...>) {
  return ((is_proved_near(index, size - Margin, one, typename MakeIndices<Margin + 1>::Type()) ||
           is_proved(index + Margin * one < size)) ||
          ...);
}

// The same for a size_t, whose `size - 1` wraps if the size is 0.
JAXSPLICE_DETAIL_INLINE bool is_proved_below_if_any(uint64_t index, uint64_t size, uint64_t one) {
  return is_proved(index < size - 1) || is_proved(index - one < size - 1) ||
         (is_proved(index + one < size - 1) && is_proved(index + one != 0));
}

template <int Axis>
JAXSPLICE_DETAIL_INLINE bool is_in_range(const Located<Axis>& given, int64_t size) {
#if defined(__OPTIMIZE__) && !defined(__clang__)
  if (given.type == IndexType::kSize) {
    const auto index = static_cast<uint64_t>(given.index), limit = static_cast<uint64_t>(size);
    return is_proved_below_if_any(index, limit, static_cast<uint64_t>(given.one)) ? size != 0
                                                                                  : index < limit;
  }
  if (given.index < 0) return false;
  if (__builtin_expect(given.index < size, 1)) return true;
  if (__builtin_constant_p(given.index)) return false;
  constexpr Indices<1, 2, 3, 4> margins;  // as far as a stencil usually reaches
  if (given.type != IndexType::kInt) return is_proved_below(given.index, size, given.one, margins);
  const int index = static_cast<int>(given.index), narrow_size = static_cast<int>(size);
  return is_proved(index < narrow_size) || is_proved_below(index, size, given.one, margins) ||
         is_proved_below(index, narrow_size, given.one, margins);
#else
  return given.index >= 0 && given.index < size;
#endif
}

template <int Axis>
JAXSPLICE_DETAIL_INLINE bool check(const Located<Axis>& given, int64_t size) {
  if (is_in_range(given, size)) return true;
  note_out_of_range(given.index, size, Axis, given.file, given.line);
  return false;
}

// A view's two operators.
template <class View, class Scalar, class Axes>
struct CheckedAccess;

template <class View, class Scalar, int... Axis>
struct CheckedAccess<View, Scalar, Indices<Axis...>> {
  JAXSPLICE_DETAIL_INLINE Scalar& operator[](Located<-1> i) const {
    return check(i, view().size()) ? view().data()[i.index] : spare_element<Scalar>();
  }

  JAXSPLICE_DETAIL_INLINE Scalar& operator()(Located<Axis>... index) const {
    if (!(check(index, view().dim(Axis)) && ...)) return spare_element<Scalar>();
    int64_t offset = 0;
    ((offset = offset * view().dim(Axis) + index.index), ...);
    return view().data()[offset];
  }

  template <class... Index, class = char[sizeof...(Index) != sizeof...(Axis) ? 1 : -1]>
  Scalar& operator()(const Index&...) const {
    static_assert(sizeof...(Index) == sizeof...(Axis),
                  "give one index for each dimension of the array");
    return *view().data();
  }

 private:
  JAXSPLICE_DETAIL_INLINE const View& view() const { return static_cast<const View&>(*this); }
};

}  // namespace jaxsplice::detail

#undef JAXSPLICE_DETAIL_INLINE

#endif  // JAXSPLICE_DETAIL_BOUNDS_H_

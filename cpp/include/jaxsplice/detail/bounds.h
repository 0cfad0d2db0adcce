// The checks of a view's indices, for a build with `checked=True`.
#ifndef JAXSPLICE_DETAIL_BOUNDS_H_
#define JAXSPLICE_DETAIL_BOUNDS_H_

#ifndef __cpp_exceptions
#error "checked=True needs exceptions, which this build lacks. Load the kernel without it"
#endif

#include <stdint.h>
#include <stdio.h>

#include <exception>
#include <utility>

namespace jaxsplice::detail {

// An index, and where in the source it was given.
template <int Axis>
struct Located {
  template <class Given, class = decltype(static_cast<int64_t>(std::declval<const Given&>()))>
  Located(const Given& given, const char* its_file = __builtin_FILE(),
          int its_line = __builtin_LINE())
      : index(static_cast<int64_t>(given)), file(its_file), line(its_line) {}

  int64_t index;
  const char* file;
  int line;
};

class OutOfRange : public std::exception {
 public:
  OutOfRange(int64_t index, int64_t size, int axis, const char* file, int line) {
    char where[32] = "a view";
    if (axis >= 0) snprintf(where, sizeof where, "axis %d", axis);
    snprintf(text_, sizeof text_, "index %lld is out of range for %s of size %lld, at %s:%d",
             static_cast<long long>(index), where, static_cast<long long>(size), file, line);
  }
  const char* what() const noexcept override { return text_; }

 private:
  char text_[1024];
};

template <int Axis>
int64_t within(const Located<Axis>& given, int64_t size) {
  if (given.index >= 0 && given.index < size) return given.index;
  throw OutOfRange(given.index, size, Axis, given.file, given.line);
}

// A view's two operators.
template <class View, class Scalar, class Axes>
struct CheckedAccess;

template <class View, class Scalar, int... Axis>
struct CheckedAccess<View, Scalar, std::integer_sequence<int, Axis...>> {
  Scalar& operator[](Located<-1> i) const { return view().data()[within(i, view().size())]; }

  Scalar& operator()(Located<Axis>... index) const {
    int64_t offset = 0;
    ((offset = offset * view().dim(Axis) + within(index, view().dim(Axis))), ...);
    return view().data()[offset];
  }

 private:
  const View& view() const { return static_cast<const View&>(*this); }
};

}  // namespace jaxsplice::detail

#endif  // JAXSPLICE_DETAIL_BOUNDS_H_

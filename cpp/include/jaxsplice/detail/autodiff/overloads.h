// Where the functions of <cmath> for Numbers are found. They are defined in a namespace of their
// own.
//
// A call must mean the same function for a Number as for a float, even if the user has a template
// of that name. So each overload is also declared wherever those for float are: in std, and for C's
// functions, globally. Lookup by a Number's namespace, which serves headers that were included
// earlier, finds only a variadic stand-in, and any template of the user's is preferred to that.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_OVERLOADS_H_
#define JAXSPLICE_DETAIL_AUTODIFF_OVERLOADS_H_

#include "number.h"

namespace jaxsplice::detail::autodiff {
namespace math {}

template <class... Given>
using IfAnyNumber = std::enable_if_t<(kIsNumber<Given> || ...), int>;
}  // namespace jaxsplice::detail::autodiff

// Each of these stands inside the namespace `math`, after the last overload of `name`.

#define JAXSPLICE_DETAIL_BY_ARGUMENT(name, where)      \
  }                                                    \
  namespace jaxsplice::detail::autodiff {              \
  template <class... Given, IfAnyNumber<Given...> = 0> \
  where auto name(const Given&... x) {                 \
    return math::name(x...);                           \
  }                                                    \
  }                                                    \
  namespace jaxsplice::detail::autodiff::math {

#define JAXSPLICE_DETAIL_IN_STD(name)              \
  using std::name;                                 \
  }                                                \
  namespace std {                                  \
  using ::jaxsplice::detail::autodiff::math::name; \
  }                                                \
  namespace jaxsplice::detail::autodiff::math {

#define JAXSPLICE_DETAIL_IN_GLOBAL(name)           \
  }                                                \
  using ::jaxsplice::detail::autodiff::math::name; \
  namespace jaxsplice::detail::autodiff::math {

// For a function of C++ alone, one of C and C++, and one of POSIX.
#define JAXSPLICE_DETAIL_SHARE_CXX(name) \
  JAXSPLICE_DETAIL_IN_STD(name) JAXSPLICE_DETAIL_BY_ARGUMENT(name, JAXSPLICE_HOST_DEVICE)
#define JAXSPLICE_DETAIL_SHARE(name) \
  JAXSPLICE_DETAIL_IN_GLOBAL(name) JAXSPLICE_DETAIL_SHARE_CXX(name)
#define JAXSPLICE_DETAIL_SHARE_POSIX(name) \
  JAXSPLICE_DETAIL_IN_GLOBAL(name) JAXSPLICE_DETAIL_BY_ARGUMENT(name, JAXSPLICE_HOST_DEVICE)

#endif  // JAXSPLICE_DETAIL_AUTODIFF_OVERLOADS_H_

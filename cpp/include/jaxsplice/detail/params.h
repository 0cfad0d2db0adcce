// How each C++ parameter type maps to the ABI. Standard headers would quadruple the time to
// compile a small kernel, so standard types are recognised by their members.
#ifndef JAXSPLICE_DETAIL_PARAMS_H_
#define JAXSPLICE_DETAIL_PARAMS_H_

#include "../abi.h"
#include "../half.h"
#include "../view.h"
#include "indices.h"

namespace jaxsplice::detail {

template <class Given>
Given& declare();

// The ABI's number for a type, or 0 if JAX has no such dtype.
template <class Given, class = void>
inline constexpr uint8_t kDtype = 0;

template <class Given>
constexpr uint8_t integer_dtype() {
  const int first = Given(-1) < Given(0) ? JAXSPLICE_INT8 : JAXSPLICE_UINT8;
  return static_cast<uint8_t>(first + (sizeof(Given) == 8 ? 3 : sizeof(Given) / 2));
}

#define JAXSPLICE_DETAIL_DTYPE(type, number) \
  template <>                                \
  inline constexpr uint8_t kDtype<type> = number
#define JAXSPLICE_DETAIL_INTEGER(type)                               \
  JAXSPLICE_DETAIL_DTYPE(signed type, integer_dtype<signed type>()); \
  JAXSPLICE_DETAIL_DTYPE(unsigned type, integer_dtype<unsigned type>())
JAXSPLICE_DETAIL_DTYPE(bool, JAXSPLICE_BOOL);
JAXSPLICE_DETAIL_INTEGER(char);
JAXSPLICE_DETAIL_INTEGER(short);
JAXSPLICE_DETAIL_INTEGER(int);
JAXSPLICE_DETAIL_INTEGER(long);
JAXSPLICE_DETAIL_INTEGER(long long);
JAXSPLICE_DETAIL_DTYPE(float16, JAXSPLICE_FLOAT16);
JAXSPLICE_DETAIL_DTYPE(bfloat16, JAXSPLICE_BFLOAT16);
JAXSPLICE_DETAIL_DTYPE(float, JAXSPLICE_FLOAT32);
JAXSPLICE_DETAIL_DTYPE(double, JAXSPLICE_FLOAT64);
#if defined(__FLT16_MAX__) && !defined(__CUDACC__)
JAXSPLICE_DETAIL_DTYPE(_Float16, JAXSPLICE_FLOAT16);
#endif
#undef JAXSPLICE_DETAIL_INTEGER
#undef JAXSPLICE_DETAIL_DTYPE

template <bool Holds>
struct When {};
template <>
struct When<true> {
  using Void = void;
};
template <class Given>
inline constexpr bool kIsEnum = __is_enum(Given);
template <class Given>
inline constexpr uint8_t kDtype<Given, typename When<kIsEnum<Given>>::Void> =
    kDtype<__underlying_type(Given)>;

// std::complex and its likes.
template <template <class> class Complex, class Given>
inline constexpr uint8_t kDtype<Complex<Given>, decltype(void(declare<Complex<Given>>().imag()))> =
    sizeof(Complex<Given>) != 2 * sizeof(Given) ? 0
    : kDtype<Given> == JAXSPLICE_FLOAT32        ? JAXSPLICE_COMPLEX64
    : kDtype<Given> == JAXSPLICE_FLOAT64        ? JAXSPLICE_COMPLEX128
                                                : 0;

template <class Given, int Kind, int Rank>
struct ParamOf {
  static_assert(kDtype<Given> != 0,
                "a kernel parameter must be a number, a reference to one, js::In, js::Out, "
                "js::InOut, a string, js::Key, js::State or a struct with JAXSPLICE_FIELDS, and "
                "js::Context& can only come first; numbers are bool, int8_t to uint64_t, enums, "
                "js::float16, js::bfloat16, float, double and std::complex");
  using Element = Given;
  static constexpr int kRank = Rank;
  static constexpr jaxsplice_param kInfo = {Kind, kDtype<Given>, Rank, 0};
};

// Param::get makes a parameter from the address and dimensions of one batch element.
template <class Given, class = void>
struct Param : ParamOf<Given, JAXSPLICE_PARAM_IN, 0> {
  JAXSPLICE_HOST_DEVICE static Given get(void* data, const int64_t*) {
    return *static_cast<const Given*>(data);
  }
};

template <class Given>
struct Param<Given&> : ParamOf<Given, JAXSPLICE_PARAM_OUT, 0> {
  JAXSPLICE_HOST_DEVICE static Given& get(void* data, const int64_t*) {
    return *static_cast<Given*>(data);
  }
};

template <class Given>
struct Param<const Given&> : Param<Given> {};

#define JAXSPLICE_DETAIL_VIEW(View, kind)                                                 \
  template <class Given, int Rank>                                                        \
  struct Param<View<Given, Rank>> : ParamOf<Given, kind, Rank> {                          \
    JAXSPLICE_HOST_DEVICE static View<Given, Rank> get(void* data, const int64_t* dims) { \
      return View<Given, Rank>(static_cast<Given*>(data), dims);                          \
    }                                                                                     \
  };                                                                                      \
  template <class Given, int Rank>                                                        \
  struct Param<View<Given, Rank>&> : Param<View<Given, Rank>> {}
JAXSPLICE_DETAIL_VIEW(In, JAXSPLICE_PARAM_IN);
JAXSPLICE_DETAIL_VIEW(Out, JAXSPLICE_PARAM_OUT);
JAXSPLICE_DETAIL_VIEW(InOut, JAXSPLICE_PARAM_INOUT);
#undef JAXSPLICE_DETAIL_VIEW

template <>
struct Param<const char*> : ParamOf<uint8_t, JAXSPLICE_PARAM_STRING, 1> {
  JAXSPLICE_HOST_DEVICE static const char* get(void* data, const int64_t*) {
    return static_cast<const char*>(data);
  }
};

// std::string and std::string_view.
template <class Given>
struct Param<Given, decltype(void(sizeof(typename Given::traits_type)))>
    : ParamOf<uint8_t, JAXSPLICE_PARAM_STRING, 1> {
  static Given get(void* data, const int64_t* dims) {
    return Given(static_cast<const char*>(data), static_cast<size_t>(dims[0] - 1));
  }
};

// A result starts as zeros, so that what a kernel leaves unwritten is not a freed array's data. The
// compiler drops these stores where it sees that the kernel overwrites them.
template <class Value>
JAXSPLICE_HOST_DEVICE void clear_view(const Value&) {}
template <class Scalar, int Rank>
JAXSPLICE_HOST_DEVICE void clear_view(const Out<Scalar, Rank>& result) {
  if (result.size() == 0) return;
  __builtin_memset(static_cast<void*>(result.data()), 0,
                   static_cast<size_t>(result.size()) * sizeof(Scalar));
}

// `Value` is what Param::get returned, which is a reference only for a scalar result.
template <class Value>
JAXSPLICE_HOST_DEVICE void clear_if_result(Value& value) {
  if constexpr (__is_same(Value, Value&)) {
    __builtin_memset(static_cast<void*>(&value), 0, sizeof value);
  } else {
    clear_view(value);
  }
}

}  // namespace jaxsplice::detail

#endif  // JAXSPLICE_DETAIL_PARAMS_H_

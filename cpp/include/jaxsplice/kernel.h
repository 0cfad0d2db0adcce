// Turns plain C++ functions into JAX operations.
//
//   #include <jaxsplice/kernel.h>
//   namespace js = jaxsplice;
//
//   template <class T>
//   void scaled(js::In<T, 1> x, js::Out<T, 1> y, double factor) {
//     for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * factor;
//   }
//   JAXSPLICE_KERNEL(scaled, "(n)->(n); factor", scaled<float>, scaled<double>);
//
// A function's parameters are an optional js::Context&, the operands, the results, and then the
// attributes named after the semicolon. It computes one element of a batch, and may be called from
// several threads at once.
#ifndef JAXSPLICE_KERNEL_H_
#define JAXSPLICE_KERNEL_H_

#include "abi.h"
#include "context.h"
#include "detail/loop.h"
#include "detail/needs.h"
#include "half.h"
#include "view.h"

// Defines the kernel `name` from a signature, which is a string literal, and one function for each
// combination of dtypes, such as f<float>, f<double>. Use it at namespace scope.
#define JAXSPLICE_KERNEL(name, signature, ...) \
  JAXSPLICE_DETAIL_KERNEL(jaxsplice_kernel_##name, #name, signature, nullptr, __VA_ARGS__)

// The same, with a text for Python's help().
#define JAXSPLICE_KERNEL_DOC(name, signature, doc, ...) \
  JAXSPLICE_DETAIL_KERNEL(jaxsplice_kernel_##name, #name, signature, doc, __VA_ARGS__)

// The build of a derivative needs no other kernel.
#ifdef JAXSPLICE_DETAIL_REQUEST
#define JAXSPLICE_DETAIL_KERNEL(...) static_assert(true)
#else
#define JAXSPLICE_DETAIL_KERNEL(symbol, name, signature, doc, ...)                          \
  JAXSPLICE_DETAIL_DEFINE(                                                                  \
      symbol, ::jaxsplice::detail::Kernel<::jaxsplice::detail::count_attributes(signature), \
                                          __VA_ARGS__>::describe(name, signature, doc))
#endif

// The symbol is external, so that the linker refuses two kernels of one name.
#define JAXSPLICE_DETAIL_DEFINE(symbol, ...)                                                    \
  extern "C" __attribute__((visibility("hidden"))) const jaxsplice_kernel symbol = __VA_ARGS__; \
  JAXSPLICE_DETAIL_REGISTER(symbol)

// A standalone library finds its kernels by their symbols, and so runs no code when it is loaded.
#ifdef JAXSPLICE_DETAIL_STANDALONE
#define JAXSPLICE_DETAIL_REGISTER(symbol) static_assert(true)
#else
#define JAXSPLICE_DETAIL_REGISTER(symbol) \
  static const ::jaxsplice::detail::Registration symbol##_registration(&symbol)
#endif

// Each shared library keeps a list of its own, whatever its default visibility.
#pragma GCC visibility push(hidden)
namespace jaxsplice::detail {

constexpr int count_attributes(const char* signature) {
  while (*signature != '\0' && *signature != ';') ++signature;
  int count = 0;
  bool in_name = false;
  for (; *signature != '\0'; ++signature) {
    const char c = *signature;
    const bool separator = c == ';' || c == ',' || static_cast<unsigned char>(c) <= ' ';
    if (!separator && !in_name) ++count;
    in_name = !separator;
  }
  return count;
}

template <int NumAttributes, auto... Function>
struct Kernel {
  static constexpr jaxsplice_overload kOverloads[] = {
      overload<Function, NumAttributes>(Function)...};

  static constexpr jaxsplice_kernel describe(const char* name, const char* signature,
                                             const char* doc) {
    return {name, signature, doc, kOverloads, sizeof...(Function), NumAttributes};
  }
};

inline jaxsplice_library library = {JAXSPLICE_ABI_VERSION, nullptr};

struct Registration : jaxsplice_kernel_list {
  explicit Registration(const jaxsplice_kernel* added)
      : jaxsplice_kernel_list{added, library.kernels} {
    library.kernels = this;
  }
};

}  // namespace jaxsplice::detail
#pragma GCC visibility pop

#ifndef JAXSPLICE_DETAIL_STANDALONE
extern "C"
    __attribute__((used,
                   visibility("default"))) inline const jaxsplice_library* jaxsplice_get_library() {
  return &jaxsplice::detail::library;
}
#endif

#endif  // JAXSPLICE_KERNEL_H_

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
// attributes named after the semicolon. It may return its last result, if that is a scalar. It
// computes one element of a batch, and may be called from several threads at once.
#ifndef JAXSPLICE_KERNEL_H_
#define JAXSPLICE_KERNEL_H_

#include "abi.h"
#include "context.h"
#include "detail/adapter.h"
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

// Inside a struct, lists the fields that Python gives as a dict or a named tuple. They may be
// inherited, and in any order.
#define JAXSPLICE_FIELDS(...) JAXSPLICE_DETAIL_FIELDS(JAXSPLICE_FORM_FIELD, __VA_ARGS__)

// Lets Python give an enum's values by name: JAXSPLICE_ENUM(Edge, Edge::clip, Edge::wrap). Use it
// in the enum's namespace or the global one.
#define JAXSPLICE_ENUM(Enum, ...)                                                     \
  [[maybe_unused]] constexpr auto jaxsplice_enumerators(::jaxsplice_enum_tag<Enum>) { \
    return ::jaxsplice::detail::enumerators<Enum>(#__VA_ARGS__, __VA_ARGS__);         \
  }                                                                                   \
  static_assert(true)

// The build of a derivative needs no other kernel.
#ifdef JAXSPLICE_DETAIL_REQUEST
#define JAXSPLICE_DETAIL_KERNEL(...) static_assert(true)
#else
#define JAXSPLICE_DETAIL_KERNEL(symbol, name, signature, doc, ...) \
  namespace {                                                      \
  struct symbol##_declared {                                       \
    JAXSPLICE_DETAIL_DECLARED(signature);                          \
  };                                                               \
  }                                                                \
  JAXSPLICE_DETAIL_DEFINE(                                         \
      symbol, ::jaxsplice::detail::Kernel<symbol##_declared, __VA_ARGS__>::describe(name, doc))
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

// A default may hold commas, in quotes or brackets.
constexpr int count_attributes(const char* signature) {
  while (*signature != '\0' && *signature++ != ';') {
  }
  int count = 0, depth = 0;
  char quote = 0;
  for (bool in_item = false; *signature != '\0'; ++signature) {
    const char c = *signature;
    if (quote != 0) {
      if (c == quote) quote = 0;
    } else if (c == ',' && depth == 0) {
      in_item = false;
    } else if (static_cast<unsigned char>(c) > ' ') {
      count += !in_item;
      in_item = true;
      if (c == '\'' || c == '"') quote = c;
      depth += (c == '(' || c == '[' || c == '{') - (c == ')' || c == ']' || c == '}');
    }
  }
  return count;
}

template <class Declared, auto First, auto... Other>
struct Kernel {
  template <auto Function>
  using Its = AdapterFor<decltype(Function), count_attributes(Declared::kSignature)>;
  static_assert(((Its<Other>::kAttributes == Its<First>::kAttributes) && ...),
                "a kernel must have functions whose attributes have the same fields");
  static constexpr jaxsplice_overload kOverloads[] = {
      adapted_overload<Its<First>, First, Declared>(0),
      adapted_overload<Its<Other>, Other, Declared>(0)...};

  static constexpr jaxsplice_kernel describe(const char* name, const char* doc) {
    return {name,       Declared::kSignature, doc,
            kOverloads, 1 + sizeof...(Other), Its<First>::kAttributes};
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

// The batch loop around a kernel function. It is compiled with the function, so that the compiler
// can inline the one into the other and vectorise both. Template parameters have long names in all
// of these headers, because users define macros such as N and T.
#ifndef JAXSPLICE_DETAIL_LOOP_H_
#define JAXSPLICE_DETAIL_LOOP_H_

#include "../context.h"
#include "dimensions.h"
#include "params.h"

#ifdef __CUDACC__
#include "grid.h"
#endif

// Defined for a library in which nothing stops a write to an operand: one with Fortran, C or casts.
#ifdef JAXSPLICE_DETAIL_COPIES_OPERANDS
#include "copies.h"
#endif

#define JAXSPLICE_DETAIL_QUOTE(name) #name
#define JAXSPLICE_DETAIL_TEXT(name) JAXSPLICE_DETAIL_QUOTE(name)
#define JAXSPLICE_DETAIL_IS_DEFINED(macro) (sizeof #macro != sizeof JAXSPLICE_DETAIL_TEXT(macro))

// What a loop needs to know of the place where its kernel is defined. Inlining all that a function
// calls can take minutes with these libraries.
#define JAXSPLICE_DETAIL_DECLARED(signature)                            \
  [[maybe_unused]] static constexpr const char* kSignature = signature; \
  [[maybe_unused]] static constexpr bool kUsesEigen =                   \
      JAXSPLICE_DETAIL_IS_DEFINED(EIGEN_WORLD_VERSION);                 \
  [[maybe_unused]] static constexpr bool kUsesLargeLibrary =            \
      kUsesEigen || JAXSPLICE_DETAIL_IS_DEFINED(BOOST_CONFIG_HPP) ||    \
      JAXSPLICE_DETAIL_IS_DEFINED(ARMA_INCLUDES) || JAXSPLICE_DETAIL_IS_DEFINED(_GLIBCXX_REGEX)

// Hidden, so that two libraries with functions of the same name keep their own loops.
#pragma GCC visibility push(hidden)
namespace jaxsplice::detail {

// For a function of jaxsplice's own.
struct NoSignature {
  JAXSPLICE_DETAIL_DECLARED("");
};

template <class Given>
inline constexpr bool kChangesState = false;
template <class Given>
inline constexpr bool kChangesState<const Given&> = kChangesState<Given>;

#ifdef __CUDACC__
// The same function may be compiled both ways in one library, and its loops must not be merged.
inline namespace with_cuda {
inline constexpr bool kCuda = true;
#else
inline namespace without_cuda {
inline constexpr bool kCuda = false;
#endif

// Only a view can stand for memory that the host cannot read.
template <class Type>
constexpr auto is_view(int) -> decltype(declare<Type>().dim(0), true) {
  return true;
}
template <class Type>
constexpr bool is_view(long) {
  return false;
}

// `Declared` has the members of JAXSPLICE_DETAIL_DECLARED.
template <auto Function, class Declared, bool HasContext, int NumAttributes, class Order,
          class... Taken>
struct Loop;

template <auto Function, class Declared, bool HasContext, int NumAttributes, int... Place,
          class... Taken>
struct Loop<Function, Declared, HasContext, NumAttributes, Indices<Place...>, Taken...> {
  static_assert(sizeof...(Taken) > 0,
                "a kernel needs a result: a js::Out, a reference or a returned number");
  static_assert(sizeof...(Taken) <= JAXSPLICE_MAX_PARAMS, "a kernel takes at most 64 parameters");

  static constexpr int kNumArrays = static_cast<int>(sizeof...(Taken)) - NumAttributes;
  static constexpr bool kGrid =
      kCuda && !HasContext && ((Param<Taken>::kInfo.kind != JAXSPLICE_PARAM_STATE) && ...);
  static constexpr bool kLauncher =
      kCuda && HasContext && ((Place >= kNumArrays || is_view<Taken>(0)) && ...);
  static constexpr bool kDense =
      !kLauncher && ((Place >= kNumArrays || Param<Taken>::kRank == 0) && ...);
  static constexpr jaxsplice_param kParams[] = {Param<Taken>::kInfo...};

  // A constant wherever it can be: the vectoriser needs to know the strides.
  template <int Index, class Type>
  static int64_t stride(const jaxsplice_arg& arg) {
    if (Index >= kNumArrays) return 0;
    return kDense ? static_cast<int64_t>(sizeof(typename Param<Type>::Element)) : arg.stride;
  }

  // The values arrive as lvalues, so that a function may take a view by reference.
  template <class... Value>
  static void call([[maybe_unused]] jaxsplice_context* raw, Value&&... values) {
#ifdef __CUDACC__
    if (kLauncher && raw->stream != nullptr) {
      (clear_on_stream(values, static_cast<cudaStream_t>(raw->stream)), ...);
    } else
#endif
      (clear_if_result<Value>(values), ...);
    if constexpr (HasContext) {
      Context context(raw);
      Function(context, values...);
    } else {
      Function(values...);
    }
  }

  template <class>
  using Address = char* __restrict;

  // XLA gives results their own memory. Saying so spares the loop its tests for overlap, of which
  // a compiler makes only a few before it gives up vectorising.
  __attribute__((flatten, noinline)) static void vector_loop(const jaxsplice_arg* args,
                                                             int64_t count,
                                                             Address<Taken>... data) {
    const jaxsplice_arg local[] = {args[Place]...};
    for (int64_t i = 0; i < count; ++i) {
      call(nullptr,
           Param<Taken>::get(data + i * stride<Place, Taken>(local[Place]), local[Place].dims)...);
    }
  }

#ifdef JAXSPLICE_DETAIL_COPIES_OPERANDS
  // A scalar is passed by value, and so is a copy already.
  template <class Type>
  static size_t copied_bytes(const jaxsplice_arg& arg) {
    if (Param<Type>::kInfo.kind != JAXSPLICE_PARAM_IN || Param<Type>::kRank == 0) return 0;
    size_t bytes = sizeof(typename Param<Type>::Element);
    for (int k = 0; k < Param<Type>::kRank; ++k) bytes *= static_cast<size_t>(arg.dims[k]);
    return bytes;
  }
#endif

  static void strided_loop(jaxsplice_context* raw, const jaxsplice_arg* args, int64_t count) {
    const jaxsplice_arg local[] = {
        {args[Place].data, args[Place].dims, stride<Place, Taken>(args[Place])}...};
    const Sizes<Declared, kNumArrays, Indices<Place...>, Taken...> sizes(local);
#ifdef JAXSPLICE_DETAIL_COPIES_OPERANDS
    if (raw->stream == nullptr) {
      const size_t bytes[] = {copied_bytes<Taken>(local[Place])...};
      const bool is_repeatable = ((Param<Taken>::kInfo.kind != JAXSPLICE_PARAM_INOUT) && ...);
      const auto element = [&](const jaxsplice_arg* own) {
        call(raw, Param<Taken>::get(own[Place].data, sizes.template of<Place>(local))...);
        if constexpr (HasContext) raw->reset_scratch(raw);
      };
      return OperandCopies(local, bytes, sizeof...(Taken)).run(raw, count, is_repeatable, element);
    }
#endif
    for (int64_t i = 0; i < count; ++i) {
      call(raw, Param<Taken>::get(static_cast<char*>(local[Place].data) + i * local[Place].stride,
                                  sizes.template of<Place>(local))...);
      if constexpr (HasContext) {
        if (Context(raw).failed()) return;
        raw->reset_scratch(raw);
      }
    }
  }

  // Only with the function inlined does the compiler see which views share a size, and so which
  // checks of indices it can drop.
#ifdef JAXSPLICE_DETAIL_CHECKS_INDICES
  static constexpr bool kInlines =
      !Declared::kUsesLargeLibrary && ((Place < kNumArrays && Param<Taken>::kRank > 0) + ...) > 1;
#else
  static constexpr bool kInlines = false;
#endif
  __attribute__((flatten)) static void inlined_loop(jaxsplice_context* raw,
                                                    const jaxsplice_arg* args, int64_t count) {
    strided_loop(raw, args, count);
  }

  static void run(jaxsplice_context* raw, const jaxsplice_arg* args, int64_t count) {
#ifdef __CUDACC__
    if constexpr (kGrid) {
      if (raw->stream)
        return Grid<Function, NumAttributes, Indices<Place...>, Taken...>::run(raw, args, count);
    } else if constexpr (kLauncher) {
      if (raw->stream && count == 0) return load_kernel(raw, &beside_launcher<Loop>);
    }
#endif
    const auto loop = [&] {
      if constexpr (kDense && !HasContext) {
        vector_loop(args, count, static_cast<char*>(args[Place].data)...);
      } else if constexpr (kInlines) {
        inlined_loop(raw, args, count);
      } else {
        strided_loop(raw, args, count);
      }
    };
#if defined(_OPENMP) && defined(JAXSPLICE_DETAIL_CHECKS_INDICES)
    guarded(raw, [&] { watch_indices(loop); });
#else
    guarded(raw, loop);
#endif
#ifdef __CUDACC__
    if (raw->stream) check_launch(raw);
#endif
  }

  static constexpr jaxsplice_overload kOverload = {
      run, kParams, sizeof...(Taken),
      kDense * JAXSPLICE_OVERLOAD_DENSE | kGrid * JAXSPLICE_OVERLOAD_GRID |
          kLauncher * JAXSPLICE_OVERLOAD_LAUNCHER |
          (kGrid || kLauncher) * JAXSPLICE_OVERLOAD_LOADS |
          (kChangesState<Taken> || ...) * JAXSPLICE_OVERLOAD_CHANGES_STATE};
};

template <auto Function, class Declared, bool HasContext, int NumAttributes, class... Taken>
using LoopOf = Loop<Function, Declared, HasContext, NumAttributes,
                    typename MakeIndices<sizeof...(Taken)>::Type, Taken...>;

template <auto Function, int NumAttributes, class Declared, class... Taken>
constexpr jaxsplice_overload overload(void (*)(Taken...)) {
  return LoopOf<Function, Declared, false, NumAttributes, Taken...>::kOverload;
}

template <auto Function, int NumAttributes, class Declared, class... Taken>
constexpr jaxsplice_overload overload(void (*)(Context&, Taken...)) {
  return LoopOf<Function, Declared, true, NumAttributes, Taken...>::kOverload;
}

}  // inline namespace
}  // namespace jaxsplice::detail
#pragma GCC visibility pop

#endif  // JAXSPLICE_DETAIL_LOOP_H_

// What the runtime offers a kernel whose first parameter is `jaxsplice::Context&`.
#ifndef JAXSPLICE_CONTEXT_H_
#define JAXSPLICE_CONTEXT_H_

#include "abi.h"

#ifdef __cpp_exceptions
#include <exception>
#endif

// Defined for a library that holds or calls existing code: C, Fortran or other libraries.
#ifdef JAXSPLICE_DETAIL_KEEPS_SUBNORMALS
#include "detail/subnormals.h"
#endif

namespace jaxsplice {
namespace detail {

// Runs `body`, and turns anything that it throws into a failure of the call.
template <class Body>
inline void guarded([[maybe_unused]] jaxsplice_context* context, Body&& body) {
#ifdef JAXSPLICE_DETAIL_KEEPS_SUBNORMALS
  const KeptSubnormals mode;
#endif
#ifdef __cpp_exceptions
  try {
    body();
  } catch (const std::exception& error) {
    context->fail(context, error.what());
  } catch (const char* message) {
    context->fail(context, message);
  } catch (...) {
    context->fail(context, "it threw something that is not a std::exception");
  }
#else
  body();
#endif
}

}  // namespace detail

class Context {
 public:
  explicit Context(jaxsplice_context* raw) : raw_(raw) {}

  // Makes the JAX call raise an error with this message. The kernel should then return.
  void fail(const char* message) { raw_->fail(raw_, message); }
  template <class String, class = decltype(static_cast<const String*>(nullptr)->c_str())>
  void fail(const String& message) {
    fail(message.c_str());
  }
  bool failed() const { return __atomic_load_n(&raw_->failed, __ATOMIC_RELAXED) != 0; }

  // Calls `body(i)` for each i in [0, count), or `body(begin, end)` for ranges that cover it, on
  // XLA's threads and this one. Returns when all have finished. If one throws, the call fails.
  template <class Body>
  void parallel_for(int64_t count, Body&& body) {
    auto range = [&](int64_t begin, int64_t end) {
      detail::guarded(raw_, [&] { run_range(body, begin, end, 0); });
    };
    raw_->parallel_for(
        raw_, count,
        [](void* data, int64_t begin, int64_t end) {
          (*static_cast<decltype(range)*>(data))(begin, end);
        },
        &range);
    leave_if_failed();
  }

  // Uninitialised memory for `count` values, aligned to 64 bytes, until the function returns.
  template <class Scalar>
  Scalar* scratch(int64_t count) {
    const bool fits = count >= 0 && static_cast<uint64_t>(count) <= SIZE_MAX / sizeof(Scalar);
    void* memory =
        raw_->scratch(raw_, fits ? static_cast<size_t>(count) * sizeof(Scalar) : SIZE_MAX);
    if (memory == nullptr) leave_if_failed();
    return static_cast<Scalar*>(memory);
  }

  // Whether the arrays are in a GPU's memory.
  bool on_gpu() const { return raw_->stream != nullptr; }

#ifdef __CUDACC__
  // The stream to launch on. On a CPU, asking for it fails the call.
  __attribute__((always_inline)) cudaStream_t stream() const {
    if (!on_gpu()) {
      raw_->fail(
          raw_,
          "it launches on a GPU, but its arrays are on the CPU. Move them with jax.device_put");
      leave_if_failed();
    }
    return static_cast<cudaStream_t>(raw_->stream);
  }
#else
  // Null, because only a CUDA source runs on a GPU.
  void* stream() const { return raw_->stream; }
#endif

 private:
  template <class Body>
  static auto run_range(Body& body, int64_t begin, int64_t end, int)
      -> decltype(void(body(begin, end))) {
    body(begin, end);
  }
  template <class Body>
  static void run_range(Body& body, int64_t begin, int64_t end, long) {
    for (int64_t i = begin; i < end; ++i) body(i);
  }

  // The code that follows would use memory that is missing or half written. Without exceptions,
  // the kernel has to check failed() itself.
  void leave_if_failed() const {
#ifdef __cpp_exceptions
    if (failed()) throw std::exception();
#endif
  }

  jaxsplice_context* raw_;
};

}  // namespace jaxsplice

#endif  // JAXSPLICE_CONTEXT_H_

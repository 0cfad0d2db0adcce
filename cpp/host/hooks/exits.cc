// Hooks for the functions of the C library that end the process. _exit has none, because it is how
// a child of vfork ends, and that child shares its parent's landing.
#include <dlfcn.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>

#include "host/hooks.h"
#include "host/landing.h"
#include "host/shared_library.h"

namespace jaxsplice::host {
namespace {

// Programs often have an `error` or an `err` of their own. Only the C library also has this.
constexpr const char* kOnlyInLibc = "gnu_get_libc_version";

// Names the code at a return address, as in "gsl_error in libgsl.so.27". A kernel's own library has
// no name, and seldom exports its functions.
struct Caller {
  explicit Caller(const void* return_address) {
    Dl_info info = {};
    // dladdr takes the dynamic linker's lock, which code outside a call should not have to wait
    // for.
    if (Landing::current() != nullptr) dladdr(static_cast<const char*>(return_address) - 1, &info);
    const char* const slash = info.dli_fname ? std::strrchr(info.dli_fname, '/') : nullptr;
    const char* const file = slash && std::strstr(slash, "/lib") ? slash + 1 : nullptr;
    const char* const function =
        info.dli_sname && *info.dli_sname != '_' ? info.dli_sname : nullptr;
    if (function != nullptr && file != nullptr) {
      std::snprintf(name, sizeof name, "%s in %s", function, file);
    } else {
      std::snprintf(name, sizeof name, "%s", function ? function : file ? file : "it");
    }
  }

  char name[256];
};

// Returns the status to end the process with.
int leave_for_exit(const void* caller, int status, const char* said = nullptr) {
  const bool is_failure =
      leave_call(Way::kJump, caller, "%s called exit(%d)%s%s", Caller(caller).name, status,
                 said ? ": " : "", said ? said : "");
  return is_failure && status == 0 ? 1 : status;
}

struct Exit {
  template <Original& original>
  static void call(int status) {
    original.call(leave_for_exit(__builtin_return_address(0), status));
  }
};

// std::terminate ends in abort, as when an exception meets `noexcept` or a loop under `omp simd`.
// This takes that exception from the C++ library that `caller` is in, and writes its message.
bool take_uncaught_exception(const void* caller, char* text, size_t size) {
  const auto library = SharedLibrary::holding(caller);
  void* const current = library ? library->find("_ZSt17current_exceptionv") : nullptr;
  if (current == nullptr || !library->holds(current)) return false;
  const std::exception_ptr uncaught = reinterpret_cast<std::exception_ptr (*)()>(current)();
  if (!uncaught) return false;
  reinterpret_cast<void (*)()>(library->find("__cxa_end_catch"))();
  try {
    std::rethrow_exception(uncaught);
  } catch (const std::exception& error) {
    std::snprintf(text, size, "%s", error.what());
    return true;
  } catch (...) {
    return false;
  }
}

struct Abort {
  template <Original& original>
  static void call() {
    const void* const caller = __builtin_return_address(0);
    char text[1024];
    if (Landing::current() == nullptr || !take_uncaught_exception(caller, text, sizeof text)) {
      std::snprintf(text, sizeof text, "%s called abort()", Caller(caller).name);
    }
    leave_call(Way::kJump, caller, "%s", text);
    original.call();
  }
};

struct AssertFail {
  template <Original& original>
  static void call(const char* condition, const char* file, unsigned line, const char* function) {
    leave_call(Way::kJump, __builtin_return_address(0), "the assertion `%s` failed, at %s:%u",
               condition, file, line);
    original.call(condition, file, line, function);
  }
};

struct AssertPerrorFail {
  template <Original& original>
  static void call(int error, const char* file, unsigned line, const char* function) {
    leave_call(Way::kJump, __builtin_return_address(0), "assert_perror failed with `%s`, at %s:%u",
               std::strerror(error), file, line);
    original.call(error, file, line, function);
  }
};

// What err, errx and error print. `error` is a value of errno, or 0.
void leave_with_text(const void* caller, int status, int error, const char* format,
                     va_list values) {
  const int saved = errno;
  char text[512] = "";
  va_list copy;
  va_copy(copy, values);
  if (format != nullptr) std::vsnprintf(text, sizeof text, format, copy);
  va_end(copy);
  const size_t length = std::strlen(text);
  if (error != 0) std::snprintf(text + length, sizeof text - length, ": %s", std::strerror(error));
  leave_for_exit(caller, status, text);
  errno = saved;
}

template <bool WithErrno>
struct Verr {
  template <Original& original>
  static void call(int status, const char* format, va_list values) {
    leave_with_text(__builtin_return_address(0), status, WithErrno ? errno : 0, format, values);
    reinterpret_cast<void (*)(int, const char*, va_list)>(original.function)(status, format,
                                                                             values);
  }
};

// Its partner is the form that takes a va_list.
template <bool WithErrno>
struct Err {
  template <Original& original>
  static void call(int status, const char* format, ...) {
    va_list values;
    va_start(values, format);
    leave_with_text(__builtin_return_address(0), status, WithErrno ? errno : 0, format, values);
    reinterpret_cast<void (*)(int, const char*, va_list)>(original.partner)(status, format, values);
    va_end(values);
  }
};

// With a status of 0, it only prints.
struct Error {
  template <Original& original>
  static void call(int status, int error, const char* format, ...) {
    va_list values;
    va_start(values, format);
    if (status != 0) leave_with_text(__builtin_return_address(0), status, error, format, values);
    char* text = nullptr;
    const bool has_text = vasprintf(&text, format, values) >= 0;
    va_end(values);
    reinterpret_cast<void (*)(int, int, const char*, ...)>(original.function)(
        status, error, "%s", has_text ? text : format);
    if (has_text) std::free(text);
  }
};

}  // namespace

std::vector<Hook> exit_hooks() {
  return {{"exit", bind<Exit>},
          {"quick_exit", bind<Exit>},
          {"abort", bind<Abort>},
          {"__assert_fail", bind<AssertFail>},
          {"__assert_perror_fail", bind<AssertPerrorFail>},
          {"err", bind<Err<true>>, "verr"},
          {"errx", bind<Err<false>>, "verrx"},
          {"verr", bind<Verr<true>>, kOnlyInLibc},
          {"verrx", bind<Verr<false>>, kOnlyInLibc},
          {"error", bind<Error>, kOnlyInLibc}};
}

}  // namespace jaxsplice::host

// Hooks for the errors that gfortran's runtime finds itself, as in MATMUL. It reports those by
// calls within itself, which cannot be redirected. Such a report does three things:
//
//   1. It sets a flag of the thread's. If that was set already, it aborts without a message.
//   2. It prints the message, with one call of writev.
//   3. It prints a backtrace, and calls exit.
//
// The hook for the second step takes the message, clears the flag and leaves. With a runtime that
// reports in another way, the call still fails, in the third step.
#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "host/hooks.h"
#include "host/landing.h"

namespace jaxsplice::host {
namespace {

// The flag is a new block from malloc, which the runtime has just stored under this key.
thread_local std::optional<pthread_key_t> latest_key;

struct SetSpecific {
  template <Original& original>
  static int call(pthread_key_t key, const void* value) {
    latest_key = key;
    return original.call<int>(key, value);
  }
};

void clear_error_flag() {
  if (!latest_key) return;
  std::free(pthread_getspecific(*latest_key));
  pthread_setspecific(*latest_key, nullptr);
  latest_key.reset();
}

bool is_fatal(std::string_view text) {
  for (const char* start : {"Fortran runtime error", "Operating system error", "Internal Error"}) {
    if (text.rfind(start, 0) == 0) return true;
  }
  return false;
}

void leave_if_fatal(const iovec* parts, int count) {
  char text[512];
  size_t length = 0;
  for (int i = 0; i < count; ++i) {
    const std::string_view part(static_cast<const char*>(parts[i].iov_base), parts[i].iov_len);
    length += part.copy(text + length, sizeof text - length);
  }
  if (!is_fatal({text, length})) return;
  if (text[length - 1] == '\n') --length;
  std::replace(text, text + length, '\n', ' ');
  clear_error_flag();
  if (leave_call(Way::kThrow, nullptr, "%.*s", static_cast<int>(length), text)) std::exit(2);
}

struct Print {
  template <Original& original>
  static ssize_t call(int file, const iovec* parts, int count) {
    if (file == STDERR_FILENO && Landing::current() != nullptr) leave_if_fatal(parts, count);
    return original.call<ssize_t>(file, parts, count);
  }
};

void leave_runtime() {
  leave_call(Way::kThrow, nullptr,
             "gfortran's runtime met an error. See the standard error stream");
}

struct RuntimeExit {
  template <Original& original>
  static void call(int status) {
    leave_runtime();
    original.call(status);
  }
};

struct RuntimeAbort {
  template <Original& original>
  static void call() {
    leave_runtime();
    original.call();
  }
};

}  // namespace

std::vector<Hook> fortran_runtime_hooks() {
  std::vector<Hook> hooks = {{"pthread_setspecific", bind<SetSpecific>},
                             {"writev", bind<Print>},
                             {"exit", bind<RuntimeExit>},
                             {"abort", bind<RuntimeAbort>}};
  for (const Hook& hook : exit_hooks()) {
    if (hook.name == std::string_view("__assert_fail")) hooks.push_back(hook);
  }
  return hooks;
}

}  // namespace jaxsplice::host

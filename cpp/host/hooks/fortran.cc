// Hooks for the functions by which gfortran's code ends the process: for STOP, for its own checks,
// and for input or output that fails.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "host/hooks.h"
#include "host/landing.h"

namespace jaxsplice::host {
namespace {

// The status with which gfortran's runtime ends the process after an error.
constexpr int kErrorStatus = 2;

// A plain STOP would report success.
template <class... Value>
void leave_fortran(const void* caller, const char* format, Value... values) {
  if (leave_call(Way::kThrow, caller, format, values...)) std::exit(kErrorStatus);
}

template <bool IsError>
struct StopWithText {
  template <Original& original>
  static void call(const char* text, size_t length, bool quiet) {
    leave_fortran(__builtin_return_address(0), "Fortran reached %sSTOP%s%.*s",
                  IsError ? "ERROR " : "", length ? " " : "", static_cast<int>(length),
                  text ? text : "");
    original.call(text, length, quiet);
  }
};

template <bool IsError>
struct StopWithCode {
  template <Original& original>
  static void call(int code, bool quiet) {
    leave_fortran(__builtin_return_address(0), "Fortran reached %sSTOP %d", IsError ? "ERROR " : "",
                  code);
    original.call(code, quiet);
  }
};

template <class Code>
struct CallExit {
  template <Original& original>
  static void call(const Code* code) {
    leave_fortran(__builtin_return_address(0), "Fortran called EXIT(%ld)", code ? long{*code} : 0);
    original.call(code);
  }
};

struct CallAbort {
  template <Original& original>
  static void call() {
    leave_call(Way::kThrow, __builtin_return_address(0), "Fortran called ABORT");
    original.call();
  }
};

struct CheckFailed {
  template <Original& original>
  static void call(const char* format, ...) {
    char text[512];
    va_list values;
    va_start(values, format);
    std::vsnprintf(text, sizeof text, format, values);
    va_end(values);
    leave_fortran(__builtin_return_address(0), "%s", text);
    reinterpret_cast<void (*)(const char*, ...)>(original.function)("%s", text);
  }
};

struct CheckFailedAt {
  template <Original& original>
  static void call(const char* where, const char* format, ...) {
    char text[512];
    va_list values;
    va_start(values, format);
    std::vsnprintf(text, sizeof text, format, values);
    va_end(values);
    const bool is_index = std::string_view(text).find(" bound of ") != std::string_view::npos;
    leave_fortran(__builtin_return_address(0), "%s. %s%s", text, where,
                  is_index ? ". If the code means to do that, load it with checked=False" : "");
    reinterpret_cast<void (*)(const char*, const char*, ...)>(original.function)(where, "%s", text);
  }
};

// What gfortran 8 and later put first in the parameters of every statement for input or output.
struct Parameters {
  int32_t flags, unit;
  const char* file;
  int32_t line;
  size_t message_size;
  char* message;
  int32_t* status;
};
// The two lowest flags say how it ended: with an error, at the end of a file, or at that of a
// record. The next three say whether it has a label for each of those.
constexpr int32_t kOutcome = 3, kFirstLabel = 1 << 2, kHasStatus = 1 << 5, kHasMessage = 1 << 6;

// A statement that is under way. Unless it has IOSTAT, this gives it one, so that the runtime
// returns from a failure with its unit unlocked and in order.
class Statement {
 public:
  // `end` finishes the statement. It is null if the statement is a single call.
  static void begin(Parameters* parameters, void* end) {
    Landing* const landing = Landing::current();
    if (landing == nullptr) return;
    auto* const statement = new Statement(parameters, end);
    if (!landing->hold({parameters, abandon, statement, /*needs_its_frames=*/true})) {
      delete statement;
    } else if (!(parameters->flags & kHasStatus)) {
      statement->watch();
    }
  }

  // Leaves the call if the statement has failed in a way that its code does not handle.
  static void finish(Parameters* parameters) {
    Landing* const landing = Landing::current();
    auto* const statement = landing ? static_cast<Statement*>(landing->drop(parameters)) : nullptr;
    if (statement == nullptr) return;
    const int outcome = parameters->flags & kOutcome;
    const bool has_failed = statement->is_watched_ && outcome != 0 &&
                            !(parameters->flags & kFirstLabel << (outcome - 1));
    char text[sizeof text_] = "";
    if (has_failed) {
      const std::string_view padded(parameters->message, parameters->message_size);
      padded.substr(0, padded.find_last_not_of(' ') + 1).copy(text, sizeof text - 1);
    }
    delete statement;
    if (!has_failed) return;
    leave_fortran(nullptr, "%s, at line %d of %s", text, parameters->line, parameters->file);
    std::exit(kErrorStatus);
  }

 private:
  Statement(Parameters* parameters, void* end)
      : parameters_(parameters), end_(reinterpret_cast<void (*)(Parameters*)>(end)) {}

  void watch() {
    is_watched_ = true;
    parameters_->flags |= kHasStatus;
    parameters_->status = &status_;
    if (parameters_->flags & kHasMessage) return;
    parameters_->flags |= kHasMessage;
    parameters_->message = text_;
    parameters_->message_size = sizeof text_;
  }

  // For a STOP in a function whose value was about to be printed, say.
  static void abandon(void* raw) {
    auto* const statement = static_cast<Statement*>(raw);
    if (statement->end_ != nullptr) statement->end_(statement->parameters_);
    delete statement;
  }

  Parameters* const parameters_;
  void (*const end_)(Parameters*);
  bool is_watched_ = false;
  int32_t status_ = 0;
  char text_[512];
};

struct WholeStatement {
  template <Original& original>
  static void call(Parameters* parameters) {
    Statement::begin(parameters, /*end=*/nullptr);
    original.call(parameters);
    Statement::finish(parameters);
  }
};

struct BeginTransfer {
  template <Original& original>
  static void call(Parameters* parameters) {
    Statement::begin(parameters, original.partner);
    original.call(parameters);
  }
};

struct EndTransfer {
  template <Original& original>
  static void call(Parameters* parameters) {
    original.call(parameters);
    Statement::finish(parameters);
  }
};

}  // namespace

std::vector<Hook> fortran_hooks() {
  const auto whole = bind<WholeStatement, 7>;
  std::vector<Hook> hooks = {
      {"_gfortran_stop_string", bind<StopWithText<false>>},
      {"_gfortran_error_stop_string", bind<StopWithText<true>>},
      {"_gfortran_stop_numeric", bind<StopWithCode<false>>},
      {"_gfortran_error_stop_numeric", bind<StopWithCode<true>>},
      {"_gfortran_exit_i4", bind<CallExit<int32_t>>},
      {"_gfortran_exit_i8", bind<CallExit<int64_t>>},
      {"_gfortran_abort", bind<CallAbort>},
      {"_gfortran_runtime_error", bind<CheckFailed>},
      {"_gfortran_runtime_error_at", bind<CheckFailedAt, 2>},
      {"_gfortran_os_error_at", bind<CheckFailedAt, 2>},
      {"_gfortran_st_open", whole},
      {"_gfortran_st_close", whole},
      {"_gfortran_st_inquire", whole},
      {"_gfortran_st_backspace", whole},
      {"_gfortran_st_rewind", whole},
      {"_gfortran_st_endfile", whole},
      {"_gfortran_st_flush", whole},
      {"_gfortran_st_read", bind<BeginTransfer, 2>, "_gfortran_st_read_done"},
      {"_gfortran_st_write", bind<BeginTransfer, 2>, "_gfortran_st_write_done"},
      {"_gfortran_st_read_done", bind<EndTransfer, 2>},
      {"_gfortran_st_write_done", bind<EndTransfer, 2>}};
  // An older runtime has other prototypes. It is left to reach the hook for exit.
  for (Hook& hook : hooks) {
    if (hook.partner == nullptr) hook.partner = "_gfortran_st_write";
    hook.partner_version = "GFORTRAN_8";
  }
  return hooks;
}

}  // namespace jaxsplice::host

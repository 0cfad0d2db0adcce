// Takes the place of the functions by which gfortran's code ends the process: for STOP, its own
// checks, and input or output that fails. They throw, and so only fail the kernel's call.
//
// One file of a library includes this. It is linked with --wrap for each __wrap_ function below.
#ifndef JAXSPLICE_DETAIL_FORTRAN_RUNTIME_H_
#define JAXSPLICE_DETAIL_FORTRAN_RUNTIME_H_

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>

#include <list>
#include <stdexcept>
#include <string>

namespace jaxsplice::detail::fortran {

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

// A statement that is under way. Unless it has IOSTAT, this gives it one.
struct Statement {
  Statement(Parameters* its_parameters, void (*its_end)(Parameters*))
      : parameters(its_parameters), end(its_end), is_watched(!(parameters->flags & kHasStatus)) {
    if (!is_watched) return;
    parameters->flags |= kHasStatus;
    parameters->status = &status;
    if (parameters->flags & kHasMessage) return;
    parameters->flags |= kHasMessage;
    parameters->message = text;
    parameters->message_size = sizeof text;
  }

  // Empty unless it has failed in a way that the code does not handle.
  std::string failure() const {
    const int outcome = parameters->flags & kOutcome;
    if (!is_watched || outcome == 0 || parameters->flags & kFirstLabel << (outcome - 1)) return "";
    std::string message(parameters->message, parameters->message_size);
    message.erase(message.find_last_not_of(' ') + 1);
    return message + ", at line " + std::to_string(parameters->line) + " of " + parameters->file;
  }

  Parameters* parameters;
  void (*end)(Parameters*);  // which unlocks its unit; null if the statement is one call
  bool is_watched;
  int32_t status = 0;
  char text[512];
};

static thread_local std::list<Statement> under_way;

[[noreturn]] static void fail(const std::string& message) {
  for (; !under_way.empty(); under_way.pop_back())
    under_way.back().end(under_way.back().parameters);
  throw std::runtime_error(message);
}

[[noreturn]] static void fail(const char* where, const char* format, va_list values) {
  char message[512];
  vsnprintf(message, sizeof message, format, values);
  fail(std::string(message) + ". " + where);
}

static void finish() {
  if (under_way.back().end != nullptr) under_way.back().end(under_way.back().parameters);
  const std::string failure = under_way.back().failure();
  under_way.pop_back();
  if (!failure.empty()) fail(failure);
}

// The statements that are one call each.
#define JAXSPLICE_DETAIL_OF_ONE_CALL(X) \
  X(open) X(close) X(inquire) X(backspace) X(rewind) X(endfile) X(flush)

#pragma GCC visibility push(default)
extern "C" {
#define JAXSPLICE_DETAIL_DECLARE(name) void __real__gfortran_st_##name(Parameters*);
JAXSPLICE_DETAIL_OF_ONE_CALL(JAXSPLICE_DETAIL_DECLARE)
void __real__gfortran_st_read(Parameters*);
void __real__gfortran_st_read_done(Parameters*);
void __real__gfortran_st_write(Parameters*);
void __real__gfortran_st_write_done(Parameters*);
}
#pragma GCC visibility pop

#pragma GCC visibility push(hidden)
extern "C" {

#define JAXSPLICE_DETAIL_WRAP(name)                         \
  void __wrap__gfortran_st_##name(Parameters* parameters) { \
    under_way.emplace_back(parameters, nullptr);            \
    __real__gfortran_st_##name(parameters);                 \
    finish();                                               \
  }
JAXSPLICE_DETAIL_OF_ONE_CALL(JAXSPLICE_DETAIL_WRAP)

void __wrap__gfortran_st_read(Parameters* parameters) {
  under_way.emplace_back(parameters, __real__gfortran_st_read_done);
  __real__gfortran_st_read(parameters);
}
void __wrap__gfortran_st_write(Parameters* parameters) {
  under_way.emplace_back(parameters, __real__gfortran_st_write_done);
  __real__gfortran_st_write(parameters);
}
void __wrap__gfortran_st_read_done(Parameters*) { finish(); }
void __wrap__gfortran_st_write_done(Parameters*) { finish(); }

void _gfortran_stop_string(const char* text, size_t length, bool) {
  fail("Fortran reached STOP " + std::string(text, text + length));
}
void _gfortran_error_stop_string(const char* text, size_t length, bool) {
  fail("Fortran reached ERROR STOP " + std::string(text, text + length));
}
void _gfortran_stop_numeric(int code, bool) {
  fail("Fortran reached STOP " + std::to_string(code));
}
void _gfortran_error_stop_numeric(int code, bool) {
  fail("Fortran reached ERROR STOP " + std::to_string(code));
}
void _gfortran_exit_i4(const int32_t*) { fail("Fortran called EXIT"); }
void _gfortran_exit_i8(const int64_t*) { fail("Fortran called EXIT"); }
void _gfortran_abort() { fail("Fortran called ABORT"); }

void _gfortran_runtime_error(const char* format, ...) {
  va_list values;
  va_start(values, format);
  fail("", format, values);
}
void _gfortran_runtime_error_at(const char* where, const char* format, ...) {
  va_list values;
  va_start(values, format);
  fail(where, format, values);
}
void _gfortran_os_error_at(const char* where, const char* format, ...) {
  va_list values;
  va_start(values, format);
  fail(where, format, values);
}
}
#pragma GCC visibility pop

}  // namespace jaxsplice::detail::fortran

#endif  // JAXSPLICE_DETAIL_FORTRAN_RUNTIME_H_

// Takes the place of the functions by which gfortran's code ends the process, for STOP, ERROR STOP
// and its own checks. They throw, and so only fail the kernel's call. One file of a library has
// them.
#ifndef JAXSPLICE_DETAIL_FORTRAN_RUNTIME_H_
#define JAXSPLICE_DETAIL_FORTRAN_RUNTIME_H_

#include <stdarg.h>
#include <stdio.h>

#include <exception>

namespace {

struct FortranError : std::exception {
  const char* what() const noexcept override { return text; }
  char text[1024];
};

[[noreturn]] void stop(const char* statement, const char* message, size_t length) {
  FortranError error;
  snprintf(error.text, sizeof error.text, "Fortran reached %s %.*s", statement,
           static_cast<int>(length), message ? message : "");
  throw error;
}

[[noreturn]] void stop(const char* statement, int code) {
  char digits[16];
  stop(statement, digits, static_cast<size_t>(snprintf(digits, sizeof digits, "%d", code)));
}

[[noreturn]] void fail(const char* where, const char* format, va_list values) {
  char message[512];
  vsnprintf(message, sizeof message, format, values);
  FortranError error;
  snprintf(error.text, sizeof error.text, "%s. %s", message, where);
  throw error;
}

}  // namespace

#pragma GCC visibility push(hidden)
extern "C" {

void _gfortran_stop_string(const char* text, size_t length, bool) { stop("STOP", text, length); }
void _gfortran_stop_numeric(int code, bool) { stop("STOP", code); }
void _gfortran_error_stop_string(const char* text, size_t length, bool) {
  stop("ERROR STOP", text, length);
}
void _gfortran_error_stop_numeric(int code, bool) { stop("ERROR STOP", code); }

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

#endif  // JAXSPLICE_DETAIL_FORTRAN_RUNTIME_H_

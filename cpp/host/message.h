// An error message of any length.
#ifndef JAXSPLICE_HOST_MESSAGE_H_
#define JAXSPLICE_HOST_MESSAGE_H_

#include <optional>
#include <string>

#include "runtime/error.h"

namespace jaxsplice::host {

class Message final : public runtime::Error {
 public:
  // Valid UTF-8 without a NUL, whatever was written: Python could not show anything else.
  std::string text() const;

  void set_code(int code) override { code_ = code; }
  std::optional<int> code() const { return code_; }

 private:
  void write(runtime::Text text) override { raw_.append(text.data, text.size); }

  std::string raw_;
  std::optional<int> code_;
};

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_MESSAGE_H_

// The context that a function gets while it is differentiated. Its parallel_for stays on this
// thread, as a tape needs. Its scratch can be reset without that of the derivative around it.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_SERIAL_CONTEXT_H_
#define JAXSPLICE_DETAIL_AUTODIFF_SERIAL_CONTEXT_H_

#include "../../abi.h"

namespace jaxsplice::detail::autodiff {

class SerialContext : public jaxsplice_context {
 public:
  explicit SerialContext(jaxsplice_context* outer)
      : jaxsplice_context{sizeof(jaxsplice_context), 0,          nullptr,          on_fail,
                          on_parallel_for,           on_scratch, on_reset_scratch, nullptr},
        outer_(outer) {}

 private:
  static SerialContext& of(jaxsplice_context* self) { return *static_cast<SerialContext*>(self); }

  static void on_fail(jaxsplice_context* self, const char* message) {
    self->failed = 1;
    of(self).outer_->fail(of(self).outer_, message);
  }

  static void on_parallel_for(jaxsplice_context*, int64_t count,
                              void (*body)(void*, int64_t, int64_t), void* data) {
    if (count > 0) body(data, 0, count);
  }

  // Each new block has room for all that the last one held, so that one soon serves a whole call.
  static void* on_scratch(jaxsplice_context* raw, size_t bytes) {
    SerialContext& self = of(raw);
    bytes = bytes < SIZE_MAX / 4 ? (bytes + 63) / 64 * 64 : SIZE_MAX / 2;
    if (self.block_ == nullptr || bytes > self.size_ - self.used_) {
      self.size_ += bytes;
      self.used_ = 0;
      self.block_ = static_cast<char*>(self.outer_->scratch(self.outer_, self.size_));
      if (self.block_ == nullptr) {
        self.failed = 1;
        return nullptr;
      }
    }
    self.used_ += bytes;
    return self.block_ + self.used_ - bytes;
  }

  static void on_reset_scratch(jaxsplice_context* self) { of(self).used_ = 0; }

  jaxsplice_context* const outer_;
  char* block_ = nullptr;
  size_t size_ = 0, used_ = 0;
};

// The same, but that a failure does not fail the call.
struct QuietContext : SerialContext {
  explicit QuietContext(jaxsplice_context* outer) : SerialContext(outer) {
    fail = [](jaxsplice_context* self, const char*) { self->failed = 1; };
  }
};

}  // namespace jaxsplice::detail::autodiff

#endif  // JAXSPLICE_DETAIL_AUTODIFF_SERIAL_CONTEXT_H_

// Handlers written against XLA's own FFI, for thunks.custom_call.
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

static ffi::Error affine(Floats x, ffi::Result<Floats> y, ffi::Span<const int64_t> terms,
                         ffi::Dictionary more, std::string_view mode) {
  if (mode != "fine") return ffi::Error::InvalidArgument("the mode is not fine");
  for (size_t i = 0; i < x.element_count(); ++i) {
    y->typed_data()[i] = x.typed_data()[i] * *more.get<float>("scale") + terms[0] + terms[1];
  }
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Affine, affine,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .Attr<ffi::Span<const int64_t>>("terms")
                                  .Attr<ffi::Dictionary>("more")
                                  .Attr<std::string_view>("mode"));

static ffi::Future later(ffi::Result<Floats> y) {
  ffi::Promise promise;
  ffi::Future future(promise);
  std::thread([promise, data = y->typed_data()]() mutable {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    *data = 7;
    promise.SetAvailable();
  }).detach();
  return future;
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Later, later, ffi::Ffi::Bind().Ret<Floats>());

// Adds to each byte of its operand how far the two arrays are from XLA's alignment.
static ffi::Error misaligned(ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> y) {
  const auto* from = static_cast<const uint8_t*>(x.untyped_data());
  auto* to = static_cast<uint8_t*>(y->untyped_data());
  const uint8_t offset = (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to)) % 16;
  for (size_t i = 0; i < y->size_bytes(); ++i) to[i] = from[i] + offset + (from == to ? 100 : 0);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Misaligned, misaligned,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

static ffi::Error first(ffi::Span<const float> weights, ffi::Result<Floats> y) {
  *y->typed_data() = weights[0];
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    First, first, ffi::Ffi::Bind().Attr<ffi::Span<const float>>("weights").Ret<Floats>());

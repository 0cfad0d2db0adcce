// The peers on a GPU: handlers written directly against XLA's FFI.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

__global__ void increment_kernel(const float* x, float* y, size_t size) {
  const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < size) y[i] = x[i] + 1;
}

static ffi::Error checked() {
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? ffi::Error::Success()
                               : ffi::Error::Internal(cudaGetErrorString(status));
}

static ffi::Error increment(cudaStream_t stream, Floats x, ffi::Result<Floats> y) {
  const size_t size = x.element_count();
  increment_kernel<<<(size + 255) / 256, 256, 0, stream>>>(x.typed_data(), y->typed_data(), size);
  return checked();
}

static ffi::Error copy(cudaStream_t stream, Floats x, ffi::Result<Floats> y) {
  cudaMemcpyAsync(y->typed_data(), x.typed_data(), x.size_bytes(), cudaMemcpyDeviceToDevice,
                  stream);
  return checked();
}

static auto binding() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Arg<Floats>().Ret<Floats>();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(GpuIncrement, increment, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(GpuCopy, copy, binding());

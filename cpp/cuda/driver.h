// The part of the CUDA driver API that the runtime uses. It is declared here and loaded on first
// use, so that jaxsplice builds and runs without CUDA. A test checks these types against cuda.h.
#ifndef JAXSPLICE_CUDA_DRIVER_H_
#define JAXSPLICE_CUDA_DRIVER_H_

#include <cstddef>
#include <vector>

#include "runtime/error.h"

struct CUctx_st;
struct CUstream_st;
struct CUevent_st;
struct CUmod_st;
struct CUfunc_st;

namespace jaxsplice::cuda {

using Context = CUctx_st*;
using Stream = CUstream_st*;
using Event = CUevent_st*;
using Address = unsigned long long;

inline constexpr int kNotReady = 600;
inline constexpr unsigned kStreamNonBlocking = 1, kEventDisableTiming = 2, kHostAllocPortable = 1;
inline constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76, kMaxDynamicSharedBytes = 8;

// clang-format off
#define JAXSPLICE_CUDA_FUNCTIONS(X)                                                                \
  X(cuInit, unsigned)                                                                              \
  X(cuGetErrorString, int, const char**)                                                           \
  X(cuDeviceGetCount, int*)                                                                        \
  X(cuDeviceGet, int*, int)                                                                        \
  X(cuDeviceGetAttribute, int*, int, int)                                                          \
  X(cuCtxGetCurrent, Context*)                                                                     \
  X(cuCtxSetCurrent, Context)                                                                      \
  X(cuCtxGetDevice, int*)                                                                          \
  X(cuStreamCreate, Stream*, unsigned)                                                             \
  X(cuStreamSynchronize, Stream)                                                                   \
  X(cuStreamWaitEvent, Stream, Event, unsigned)                                                    \
  X(cuEventCreate, Event*, unsigned)                                                               \
  X(cuEventRecord, Event, Stream)                                                                  \
  X(cuEventQuery, Event)                                                                           \
  X(cuEventSynchronize, Event)                                                                     \
  X(cuMemHostAlloc, void**, size_t, unsigned)                                                      \
  X(cuMemcpyDtoDAsync_v2, Address, Address, size_t, Stream)                                        \
  X(cuMemcpyDtoHAsync_v2, void*, Address, size_t, Stream)                                          \
  X(cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Stream)                                    \
  X(cuMemsetD8Async, Address, unsigned char, size_t, Stream)                                       \
  X(cuMemsetD16Async, Address, unsigned short, size_t, Stream)                                     \
  X(cuMemsetD32Async, Address, unsigned, size_t, Stream)                                           \
  X(cuMemsetD2D32Async, Address, size_t, unsigned, size_t, size_t, Stream)                         \
  X(cuModuleLoadData, CUmod_st**, const void*)                                                     \
  X(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                                      \
  X(cuFuncSetAttribute, CUfunc_st*, int, int)                                                      \
  X(cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,        \
    unsigned, Stream, void**, void**)
// clang-format on

// Calling one reports any failure, so a result cannot go unchecked.
template <class... Parameter>
struct Function {
  [[nodiscard]] bool operator()(runtime::Error& error, Parameter... arguments) const;

  const char* name;
  int (*raw)(Parameter...) = nullptr;
};

struct Driver {
#define JAXSPLICE_DECLARE(name, ...) Function<__VA_ARGS__> name = {#name};
  JAXSPLICE_CUDA_FUNCTIONS(JAXSPLICE_DECLARE)
#undef JAXSPLICE_DECLARE
};

// Must succeed before driver() is used.
bool load_driver(runtime::Error& error);
const Driver& driver();

// Always false.
bool report(const char* function, int status, runtime::Error& error);

template <class... Parameter>
bool Function<Parameter...>::operator()(runtime::Error& error, Parameter... arguments) const {
  const int status = raw(arguments...);
  return status == 0 || report(name, status, error);
}

inline Address address(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// Of each GPU, such as 90 for 9.0. Empty if there is no driver or no GPU.
std::vector<int> compute_capabilities();

}  // namespace jaxsplice::cuda

#endif  // JAXSPLICE_CUDA_DRIVER_H_

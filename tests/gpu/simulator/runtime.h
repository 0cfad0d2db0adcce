// Lets a C++ compiler build CUDA source. Threads run in turn.
#include <math.h>

#include <cstdint>
#include <functional>
#include <tuple>

#define __CUDACC__ 1
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)

struct dim3 {
  dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};
inline thread_local dim3 blockIdx, blockDim, threadIdx;

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess };
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

extern "C" int enqueue(cudaStream_t stream, std::function<void()> work);
extern "C" void use_kernel(void* kernel);

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { __builtin_memset(to, value, bytes); }), cudaSuccess;
}

struct cudaFuncAttributes {};
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel* kernel) {
  return use_kernel(reinterpret_cast<void*>(kernel)), cudaSuccess;
}

template <class... Parameter>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameter...), dim3 grid, dim3 block, void** parameters,
                             size_t, cudaStream_t stream) {
  const std::tuple<Parameter...> copies{*static_cast<Parameter*>(*parameters++)...};
  // Only a grid of jaxsplice's takes a struct. What a launcher starts is its own affair.
  if ((std::is_class_v<Parameter> || ...)) use_kernel(reinterpret_cast<void*>(kernel));
  enqueue(stream, [=] {
    blockDim = block;
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < block.x; ++threadIdx.x) std::apply(kernel, copies);
    }
  });
  return cudaSuccess;
}

// What kernel<<<...>>> is rewritten to.
template <class... Parameter>
auto launch(void (*kernel)(Parameter...), dim3 grid, dim3 block, size_t, cudaStream_t stream) {
  return [=](Parameter... values) {
    void* parameters[] = {&values...};
    cudaLaunchKernel(kernel, grid, block, parameters, 0, stream);
  };
}

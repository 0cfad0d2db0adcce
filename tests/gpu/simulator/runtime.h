// Lets a C++ compiler build CUDA source, if it launches with cudaLaunchKernel. Threads run in turn.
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
inline thread_local dim3 blockIdx, threadIdx;

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess };
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

extern "C" int enqueue(cudaStream_t stream, std::function<void()> work);

template <class... Parameter>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameter...), dim3 grid, dim3 block, void** parameters,
                             size_t, cudaStream_t stream) {
  const std::tuple<Parameter...> copies{*static_cast<Parameter*>(*parameters++)...};
  enqueue(stream, [=] {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < block.x; ++threadIdx.x) std::apply(kernel, copies);
    }
  });
  return cudaSuccess;
}

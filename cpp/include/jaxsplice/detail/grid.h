// The CUDA grid around a JAXSPLICE_HOST_DEVICE function. A thread computes whole batch elements.
#ifndef JAXSPLICE_DETAIL_GRID_H_
#define JAXSPLICE_DETAIL_GRID_H_

#include "params.h"

#pragma GCC visibility push(hidden)
namespace jaxsplice::detail {

inline constexpr int kBlockThreads = 256;
inline constexpr int kAttributeBytes = 2048;  // of arrays and strings, which travel as parameters

inline void check_launch(jaxsplice_context* context) {
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) context->fail(context, cudaGetErrorString(status));
}

// CUDA loads a kernel when it is first used, which asking about it counts as.
template <class... Parameter>
void load_kernel(jaxsplice_context* context, void (*kernel)(Parameter...)) {
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, kernel) != cudaSuccess) check_launch(context);
}

// A launcher's results start as zeros too. check_launch reports any error.
template <class Value>
void clear_on_stream(const Value&, cudaStream_t) {}
template <class Scalar, int Rank>
void clear_on_stream(const Out<Scalar, Rank>& result, cudaStream_t stream) {
  if (result.size() == 0) return;
  cudaMemsetAsync(result.data(), 0, static_cast<size_t>(result.size()) * sizeof(Scalar), stream);
}

// Loading this starts CUDA's runtime, and loads the module of a launcher's file.
template <class Launcher>
__global__ void beside_launcher() {}

template <auto Function, int NumAttributes, class Order, class... Taken>
struct Grid;

// Saying that the arrays are apart lets a thread start all its loads before its first store.
template <class>
struct Apart {
#ifdef __CUDA_ARCH__
  using Pointer = char* __restrict__;
#else
  using Pointer = char*;  // g++ cannot take the address of a function with such a pack
#endif
};

template <class Launch, class... Taken>
__global__ void __launch_bounds__(kBlockThreads)
    grid_kernel(const __grid_constant__ Launch launch, typename Apart<Taken>::Pointer... data) {
  launch.compute(data...);
}

template <auto Function, int NumAttributes, int... Place, class... Taken>
struct Grid<Function, NumAttributes, Indices<Place...>, Taken...> {
  static constexpr int kCount = sizeof...(Taken), kNumArrays = kCount - NumAttributes;
  static constexpr bool kDense = ((Place >= kNumArrays || Param<Taken>::kRank == 0) && ...);
  static constexpr int kMaxRank = [] {
    int rank = 1;
    ((rank = Param<Taken>::kRank > rank ? Param<Taken>::kRank : rank), ...);
    return rank;
  }();
  static constexpr int kConstantBytes =
      16 * NumAttributes + 1 +
      kAttributeBytes * ((Place >= kNumArrays && Param<Taken>::kRank > 0) || ...);

  // `Axes` is 0 if nothing is broadcast. Then each thread takes several small elements, so that it
  // has enough loads in flight to fill the memory bus.
  template <int Axes>
  struct Launch {
    static constexpr int kEach = kDense && Axes == 0 ? 4 : 1;

    int64_t count;
    int64_t dims[kCount][kMaxRank];
    int64_t steps[kCount];  // bytes between elements; for an attribute, its place in `constants`
    int rank;
    int64_t axes[Axes + 1], strides[Axes + 1][Axes > 0 ? kCount : 1];
    alignas(16) char constants[kConstantBytes];

    template <int Index, class Type>
    __device__ decltype(auto) parameter(char* data, int64_t i, const int64_t* offsets) const {
      if constexpr (Index >= kNumArrays) {
        data = const_cast<char*>(constants) + steps[Index];
      } else if constexpr (Axes > 0) {
        data += offsets[Index];
      } else {
        data += i * (kDense ? int64_t{sizeof(typename Param<Type>::Element)} : steps[Index]);
      }
      return Param<Type>::get(data, dims[Index]);
    }

    template <class... Value>
    __device__ static void call(Value&&... values) {
      (clear_if_result<Value>(values), ...);
      Function(values...);
    }

    template <class... Pointer>
    __device__ void element(int64_t i, Pointer... data) const {
      int64_t offsets[kCount] = {};
      if constexpr (Axes > 0) {
        int64_t rest = i;
        for (int axis = 0; axis < rank; rest /= axes[axis++]) {
          ((offsets[Place] += rest % axes[axis] * strides[axis][Place]), ...);
        }
      }
      call(parameter<Place, Taken>(data, i, offsets)...);
    }

    template <class... Pointer>
    __device__ void compute(Pointer... data) const {
      const int64_t first = int64_t{blockIdx.x} * (kEach * kBlockThreads) + threadIdx.x;
      if (first + (kEach - 1) * kBlockThreads < count) {
#pragma unroll
        for (int k = 0; k < kEach; ++k) element(first + k * kBlockThreads, data...);
      } else if constexpr (kEach > 1) {
        for (int64_t i = first; i < count; i += kBlockThreads) element(i, data...);
      }
    }
  };

  template <int Axes>
  static void start(jaxsplice_context* context, const jaxsplice_arg* args, int64_t count) {
    constexpr int ranks[] = {Param<Taken>::kRank...};
    constexpr int64_t sizes[] = {sizeof(typename Param<Taken>::Element)...};
    Launch<Axes> launch = {};
    launch.count = count;
    int64_t used = 0;
    for (int i = 0; i < kCount; ++i) {
      int64_t bytes = sizes[i];
      for (int k = 0; k < ranks[i]; ++k) bytes *= launch.dims[i][k] = args[i].dims[k];
      launch.steps[i] = i < kNumArrays ? args[i].stride : used;
      if (i < kNumArrays || bytes == 0) continue;
      if (used + bytes > kConstantBytes) {
        return context->fail(context,
                             "its attributes are over 2 KiB, which is too much for a GPU. Make the "
                             "large ones operands");
      }
      __builtin_memcpy(launch.constants + used, args[i].data, static_cast<size_t>(bytes));
      used += (bytes + 15) / 16 * 16;
    }
    if constexpr (Axes > 0) {
      launch.rank = static_cast<int>(context->batch->rank);
      for (int axis = 0; axis < launch.rank; ++axis) {
        launch.axes[axis] = context->batch->dims[axis];
        for (int i = 0; i < kNumArrays; ++i)
          launch.strides[axis][i] = context->batch->strides[axis][i];
      }
    }
    const int64_t blocks = (count - 1) / (Launch<Axes>::kEach * kBlockThreads) + 1;
    if (blocks > INT32_MAX) return context->fail(context, "its batch is too large for one grid");
    void* data[] = {args[Place].data...};
    void* parameters[] = {&launch, &data[Place]...};
    const auto kernel = &grid_kernel<Launch<Axes>, Taken...>;
    if (cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(kBlockThreads),
                         parameters, 0,
                         static_cast<cudaStream_t>(context->stream)) != cudaSuccess) {
      check_launch(context);
    }
  }

  static void run(jaxsplice_context* context, const jaxsplice_arg* args, int64_t count) {
    if (count == 0) {
      load_kernel(context, &grid_kernel<Launch<0>, Taken...>);
      return load_kernel(context, &grid_kernel<Launch<JAXSPLICE_MAX_BATCH_AXES>, Taken...>);
    }
    if (context->batch->rank == 0) return start<0>(context, args, count);
    start<JAXSPLICE_MAX_BATCH_AXES>(context, args, count);
  }
};

}  // namespace jaxsplice::detail
#pragma GCC visibility pop

#endif  // JAXSPLICE_DETAIL_GRID_H_

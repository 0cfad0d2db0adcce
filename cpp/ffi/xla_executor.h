// The services of one call from XLA.
#ifndef JAXSPLICE_FFI_XLA_EXECUTOR_H_
#define JAXSPLICE_FFI_XLA_EXECUTOR_H_

#include <algorithm>

#include "host/cpu.h"
#include "host/pool_executor.h"
#include "xla/ffi/api/c_api.h"

namespace jaxsplice::ffi {

// Destroys the error, if there is one.
inline bool succeeded(const XLA_FFI_Api& api, XLA_FFI_Error* error) {
  if (error == nullptr) return true;
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  api.XLA_FFI_Error_Destroy(&args);
  return false;
}

// The pool's functions fail only if XLA runs without one.
class XlaExecutor final : public host::PoolExecutor {
 public:
  explicit XlaExecutor(const XLA_FFI_CallFrame& frame) : frame_(frame) {}

  const XLA_FFI_CallFrame& frame() const { return frame_; }

  // All devices have the same number for one run of a program.
  int64_t run_id() const {
    XLA_FFI_RunId_Get_Args args = {XLA_FFI_RunId_Get_Args_STRUCT_SIZE, nullptr, frame_.ctx, 0};
    succeeded(*frame_.api, frame_.api->XLA_FFI_RunId_Get(&args));
    return args.run_id;
  }

  int32_t device_ordinal() const {
    XLA_FFI_DeviceOrdinal_Get_Args args = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                           frame_.ctx, 0};
    succeeded(*frame_.api, frame_.api->XLA_FFI_DeviceOrdinal_Get(&args));
    return args.device_ordinal;
  }

  // The pool has a thread for each virtual device, which may be more than there are cores.
  int num_threads() override {
    int64_t threads = 1;
    XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE,
                                               nullptr, frame_.ctx, &threads};
    if (!succeeded(*frame_.api, frame_.api->XLA_FFI_ThreadPool_NumThreads(&args))) return 1;
    return static_cast<int>(std::clamp<int64_t>(threads, 1, host::usable_cores()));
  }

 private:
  bool schedule(void (*work)(void*), void* data) override {
    XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                             frame_.ctx, work, data};
    return succeeded(*frame_.api, frame_.api->XLA_FFI_ThreadPool_Schedule(&args));
  }

  const XLA_FFI_CallFrame& frame_;
};

}  // namespace jaxsplice::ffi

#endif  // JAXSPLICE_FFI_XLA_EXECUTOR_H_

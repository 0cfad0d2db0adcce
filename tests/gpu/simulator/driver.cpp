// A stand-in for libcuda, over host memory. A stream does its work as late as it may, so a missing
// wait shows as a wrong result. It also lends XLA's CPU back end a stream to give to handlers.
#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

using Address = unsigned long long;
using Lock = std::lock_guard<std::recursive_mutex>;
std::recursive_mutex mutex;
int context;

struct Stream {
  void run_until(uint64_t count) {
    for (const Lock lock(mutex); finished < count; ++finished) {
      work.front()();
      work.pop_front();
    }
  }
  std::deque<std::function<void()>> work;
  uint64_t added = 0, finished = 0;
};

struct Event {
  Stream* stream = nullptr;
  uint64_t count = 0;
};

struct Kernel {
  void (*launch)(unsigned blocks, unsigned threads, unsigned shared, char* const* arrays) = nullptr;
  unsigned parameters = 1;
};

char* at(Address address) { return reinterpret_cast<char*>(address); }

XLA_FFI_Handler *handlers[2], *initializers[2];
thread_local bool executing = false;

template <int Which>
XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
  static thread_local Stream* stream = new Stream;
  const XLA_FFI_Api* xla = frame->api;
  if (frame->extension_start != nullptr) return handlers[Which](frame);
  std::vector<char> copy((const char*)xla, (const char*)xla + xla->struct_size);
  auto* api = reinterpret_cast<XLA_FFI_Api*>(copy.data());
  api->XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = stream;
    return nullptr;
  };
  frame->api = api;
  XLA_FFI_Error* error = initializers[Which](frame);  // XLA's CPU back end has no such stage
  const bool was_executing = std::exchange(executing, true);
  if (error == nullptr) error = handlers[Which](frame);
  executing = was_executing;
  frame->api = xla;
  stream->run_until(stream->added);
  return error;
}

}  // namespace

extern "C" {

// `late_loads` counts what was pinned or loaded while a call was executing.
int synchronisations = 0, pinned_blocks = 0, late_loads = 0;

void use_kernel(void* kernel) {
  static std::set<void*> loaded;
  const Lock lock(mutex);
  late_loads += loaded.insert(kernel).second && executing;
}

void* with_stream(int which, XLA_FFI_Handler* initializer, XLA_FFI_Handler* handler) {
  initializers[which] = initializer;
  handlers[which] = handler;
  return reinterpret_cast<void*>(which == 0 ? execute<0> : execute<1>);
}

int enqueue(Stream* stream, std::function<void()> work) {
  const Lock lock(mutex);
  stream->work.push_back(std::move(work));
  ++stream->added;
  return 0;
}

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char** text) { return *text = "not simulated", 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int) { return *device = 0; }
int cuDeviceGetAttribute(int* value, int which, int) { return *value = which == 75 ? 9 : 0, 0; }
int cuCtxGetCurrent(void** current) { return *current = &context, 0; }
int cuCtxSetCurrent(void* current) { return current != &context; }
int cuCtxGetDevice(int* device) { return *device = 0; }
int cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, 0; }
int cuEventCreate(Event** event, unsigned) { return *event = new Event, 0; }

int cuStreamSynchronize(Stream* stream) {
  const Lock lock(mutex);
  ++synchronisations;
  return stream->run_until(stream->added), 0;
}
int cuEventRecord(Event* event, Stream* stream) {
  const Lock lock(mutex);
  return *event = {stream, stream->added}, 0;
}
int cuEventQuery(Event* event) {
  const Lock lock(mutex);
  return event->stream && event->stream->finished < event->count ? 600 : 0;
}
int cuEventSynchronize(Event* event) {
  const Lock lock(mutex);
  ++synchronisations;
  return event->stream->run_until(event->count), 0;
}
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return enqueue(stream, [then = *event] { then.stream->run_until(then.count); });
}

int cuMemHostAlloc(void** data, size_t bytes, unsigned) {
  ++pinned_blocks;
  late_loads += executing;
  return *data = new char[bytes], 0;
}
int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Stream* stream) {
  if (to < from + bytes && from < to + bytes) return 1;
  return enqueue(stream, [=] { std::memcpy(at(to), at(from), bytes); });
}
int cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, Stream* stream) {
  return enqueue(stream, [=] { std::memcpy(to, at(from), bytes); });
}
int cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, Stream* stream) {
  return enqueue(stream, [=] { std::memcpy(at(to), from, bytes); });
}
int cuMemsetD8Async(Address to, uint8_t value, size_t count, Stream* stream) {
  return enqueue(stream, [=] { std::memset(at(to), value, count); });
}
int cuMemsetD16Async(Address to, uint16_t value, size_t count, Stream* stream) {
  return to % 2 || enqueue(stream, [=] { std::fill_n((uint16_t*)to, count, value); });
}
int cuMemsetD32Async(Address to, uint32_t value, size_t count, Stream* stream) {
  return to % 4 || enqueue(stream, [=] { std::fill_n((uint32_t*)to, count, value); });
}
int cuMemsetD2D32Async(Address to, size_t pitch, uint32_t value, size_t width, size_t height,
                       Stream* stream) {
  for (size_t row = 0; row < height; ++row)
    cuMemsetD32Async(to + row * pitch, value, width, stream);
  return 0;
}

// Generated code is the path of a library that device.h has built. The simulator cannot run PTX, so
// any such kernel writes its launch's seven numbers to its first parameter.
int cuModuleLoadData(void** module, const char* text) {
  late_loads += executing;
  if (text[0] == '/') return (*module = dlopen(text, RTLD_NOW)) == nullptr;
  return *module = &context, !std::strstr(text, ".version");
}
int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  *kernel = new Kernel;
  if (module == &context) return 0;
  const auto find = [&](std::string prefix) { return dlsym(module, (prefix + name).c_str()); };
  (*kernel)->launch = reinterpret_cast<decltype(Kernel::launch)>(find("launch_"));
  (*kernel)->parameters = *static_cast<unsigned*>(find("parameters_of_"));
  return 0;
}
int cuFuncSetAttribute(void*, int, int) { return 0; }
int cuLaunchKernel(Kernel* kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Stream* stream, void** parameters, void**) {
  std::vector<char*> arrays;
  for (unsigned k = 0; k < kernel->parameters; ++k) arrays.push_back(*(char**)parameters[k]);
  if (kernel->launch == nullptr) {
    const std::vector<unsigned> numbers = {gx, gy, gz, bx, by, bz, shared};
    return enqueue(stream, [=] { std::memcpy(arrays[0], numbers.data(), 28); });
  }
  if (gx == 0 || gx >= 1u << 31 || bx == 0 || bx > 1024 || shared > 48 << 10) return 1;
  return enqueue(stream, [=] { kernel->launch(gx, bx, shared, arrays.data()); });
}

}  // extern "C"

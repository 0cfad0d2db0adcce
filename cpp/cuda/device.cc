#include "cuda/device.h"

namespace jaxsplice::cuda {
namespace {

struct Devices {
  std::mutex mutex;
  std::map<Context, Device*> by_context;
};

// Leaked, because the driver may be gone before static destructors run.
Devices& devices() {
  static auto* instance = new Devices;
  return *instance;
}

}  // namespace

Device* Device::current(runtime::Error& error) {
  Context context = nullptr;
  if (!load_driver(error) || !driver().cuCtxGetCurrent(error, &context)) return nullptr;
  thread_local Device* latest = nullptr;
  if (latest != nullptr && latest->context == context) return latest;
  int ordinal;
  if (!driver().cuCtxGetDevice(error, &ordinal)) return nullptr;
  const std::lock_guard lock(devices().mutex);
  Device*& device = devices().by_context[context];
  if (device == nullptr) device = new Device(context, ordinal);
  return latest = device;
}

std::vector<Device*> Device::all() {
  const std::lock_guard lock(devices().mutex);
  std::vector<Device*> found;
  for (const auto& [context, device] : devices().by_context) found.push_back(device);
  return found;
}

// Sizes are powers of two, so that a program's calls keep finding the same few blocks.
Device::Loan<Pinned> Device::pinned(size_t bytes, runtime::Error& error) {
  size_t size = 4096;
  while (size < bytes) size *= 2;
  {
    const std::lock_guard lock(mutex_);
    for (auto [next, end] = idle_memory_.equal_range(size); next != end; ++next) {
      const int status = driver().cuEventQuery.raw(next->second->event);
      if (status == kNotReady) continue;
      if (status != 0) return report("cuEventQuery", status, error), Loan<Pinned>();
      return {idle_memory_.extract(next).mapped(), {this}};
    }
  }
  void* data;
  Event event;
  if (!driver().cuEventCreate(error, &event, kEventDisableTiming) ||
      !driver().cuMemHostAlloc(error, &data, size, kHostAllocPortable)) {
    return {};
  }
  return {new Pinned{static_cast<char*>(data), size, event}, {this}};
}

void Device::put_back(Pinned* memory) {
  const std::lock_guard lock(mutex_);
  idle_memory_.emplace(memory->bytes, memory);
}

Device::Loan<Branch> Device::branch(Stream parent, runtime::Error& error) {
  {
    const std::lock_guard lock(mutex_);
    if (auto idle = idle_branches_.extract(parent)) return {idle.mapped(), {this}};
  }
  Branch made = {parent, nullptr, nullptr, nullptr};
  if (!driver().cuStreamCreate(error, &made.stream, kStreamNonBlocking) ||
      !driver().cuEventCreate(error, &made.forked, kEventDisableTiming) ||
      !driver().cuEventCreate(error, &made.finished, kEventDisableTiming)) {
    return {};
  }
  return {new Branch(made), {this}};
}

void Device::put_back(Branch* branch) {
  const std::lock_guard lock(mutex_);
  idle_branches_.emplace(branch->parent, branch);
}

CUfunc_st* Device::function(const std::string& digest, const char* ptx, const std::string& name,
                            unsigned shared_bytes, runtime::Error& error) {
  const std::lock_guard lock(mutex_);
  Code& code = code_[digest];
  if (code.module == nullptr && !driver().cuModuleLoadData(error, &code.module, ptx)) {
    code.module = nullptr;
    error.fail("To see what is wrong with the PTX of '", name.c_str(), "', give it to ptxas");
    return nullptr;
  }
  auto& [function, allowed] = code.functions[name];
  if (function == nullptr &&
      !driver().cuModuleGetFunction(error, &function, code.module, name.c_str())) {
    return function = nullptr;
  }
  if (shared_bytes > allowed) {
    const int bytes = static_cast<int>(shared_bytes);
    if (!driver().cuFuncSetAttribute(error, function, kMaxDynamicSharedBytes, bytes))
      return nullptr;
    allowed = shared_bytes;
  }
  return function;
}

bool StreamExecutor::move(void* to, const void* from, size_t bytes, runtime::Error& error) {
  return bytes == 0 || to == from ||
         driver().cuMemcpyDtoDAsync_v2(error, address(to), address(from), bytes, stream_);
}

Device::Loan<Pinned> StreamExecutor::fetch(const runtime::Array& array, runtime::Error& error) {
  Device::Loan<Pinned> memory = device.pinned(array.bytes(), error);
  const bool fetched = memory &&
                       driver().cuMemcpyDtoHAsync_v2(error, memory->data, address(array.data),
                                                     array.bytes(), stream_) &&
                       driver().cuStreamSynchronize(error, stream_);
  return fetched ? std::move(memory) : Device::Loan<Pinned>();
}

bool StreamExecutor::store(const runtime::Array& array, const Pinned& memory, size_t offset,
                           runtime::Error& error) {
  return array.bytes() == 0 ||
         (driver().cuMemcpyHtoDAsync_v2(error, address(array.data), memory.data + offset,
                                        array.bytes(), stream_) &&
          driver().cuEventRecord(error, memory.event, stream_));
}

}  // namespace jaxsplice::cuda

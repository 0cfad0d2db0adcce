#include "cuda/device.h"

#include <algorithm>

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

// Of each size. One block is being read while the next is written, and a backlog needs more.
constexpr size_t kMinReserved = 2, kMaxReserved = 64, kReservedBytes = size_t{4} << 20;

// A power of two, so that a program's calls keep finding the same few blocks.
size_t block_size(size_t bytes) {
  size_t size = 4096;
  while (size < bytes) size *= 2;
  return size;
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

bool Device::reserve(size_t bytes, runtime::Error& error) {
  const size_t size = block_size(bytes);
  const size_t count = std::clamp(kReservedBytes / size, kMinReserved, kMaxReserved);
  const std::lock_guard lock(mutex_);
  if (reserved_.count(size) != 0) return true;
  void* data;
  if (!driver().cuMemHostAlloc(error, &data, count * size, kHostAllocPortable)) return false;
  reserved_.insert(size);
  for (size_t i = 0; i < count; ++i) {
    Event event;
    if (!driver().cuEventCreate(error, &event, kEventDisableTiming)) return false;
    idle_memory_.emplace(std::pair(size, false),
                         new Pinned{static_cast<char*>(data) + i * size, size, event, true});
  }
  return true;
}

Device::Loan<Pinned> Device::pinned(size_t bytes, runtime::Error& error) {
  const size_t size = block_size(bytes);
  {
    const std::lock_guard lock(mutex_);
    const auto end = idle_memory_.upper_bound({size, true});
    for (auto next = idle_memory_.lower_bound({size, false}); next != end; ++next) {
      const int status = driver().cuEventQuery.raw(next->second->event);
      if (status == kNotReady) continue;
      if (status != 0) return report("cuEventQuery", status, error), Loan<Pinned>();
      return {idle_memory_.extract(next).mapped(), {this}};
    }
  }
  Event event;
  if (!driver().cuEventCreate(error, &event, kEventDisableTiming)) return {};
  return {new Pinned{new char[size], size, event, false}, {this}};
}

void Device::put_back(Pinned* memory) {
  const std::lock_guard lock(mutex_);
  idle_memory_.emplace(std::pair(memory->bytes, !memory->is_locked), memory);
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
    error.fail("If the PTX of '", name.c_str(), "' is newer than the driver, update the driver. ",
               "Otherwise, to see what is wrong with it, give it to ptxas");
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

// What the runtime keeps for each GPU, for the life of the process, and one run's view of it.
#ifndef JAXSPLICE_CUDA_DEVICE_H_
#define JAXSPLICE_CUDA_DEVICE_H_

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "cuda/backlog.h"
#include "cuda/driver.h"
#include "host/pool_executor.h"

namespace jaxsplice::cuda {

// Host memory, usually page-locked. It is not used again until the work recorded in `event` has
// finished.
struct Pinned {
  char* data;
  size_t bytes;
  Event event;
  bool is_locked;
};

// A second stream, with an event to fork from its parent and one to join it again.
struct Branch {
  Stream parent, stream;
  Event forked, finished;
};

class Device {
 public:
  // Of this thread's context, which XLA sets before it calls a handler.
  static Device* current(runtime::Error& error);
  static std::vector<Device*> all();

  // Letting go of these returns them to the device.
  template <class Resource>
  struct Return {
    void operator()(Resource* resource) const { device->put_back(resource); }
    Device* device;
  };
  template <class Resource>
  using Loan = std::unique_ptr<Resource, Return<Resource>>;

  // Pins a few blocks that can hold this much, unless it has already.
  bool reserve(size_t bytes, runtime::Error& error);

  // Each returns null after reporting why. If no reserved block is idle, this gives plain memory,
  // for which a copy waits, because pinning more could deadlock.
  Loan<Pinned> pinned(size_t bytes, runtime::Error& error);
  Loan<Branch> branch(Stream parent, runtime::Error& error);
  // Loads `ptx` the first time that it sees `digest`. It is text that ends in a NUL, or a cubin.
  CUfunc_st* function(const std::string& digest, const char* ptx, const std::string& name,
                      unsigned shared_bytes, runtime::Error& error);

  const Context context;
  const int ordinal;
  Backlog backlog;

 private:
  Device(Context own, int number) : context(own), ordinal(number) {}
  void put_back(Pinned* memory);
  void put_back(Branch* branch);

  struct Code {
    CUmod_st* module = nullptr;
    std::map<std::string, std::pair<CUfunc_st*, unsigned>> functions;  // with their shared bytes
  };

  std::mutex mutex_;
  std::set<size_t> reserved_;
  // By size, and then whether it is plain.
  std::multimap<std::pair<size_t, bool>, Pinned*> idle_memory_;
  // By parent, because a branch that has joined a graph's capture stays in it until that ends.
  std::multimap<Stream, Branch*> idle_branches_;
  std::map<std::string, Code> code_;
};

// Every thunk on a GPU runs under one of these. Host work stays on the calling thread.
class StreamExecutor final : public host::PoolExecutor {
 public:
  StreamExecutor(Device& own, Stream stream) : device(own), stream_(stream) {}

  static StreamExecutor& of(const runtime::Execution& execution) {
    return static_cast<StreamExecutor&>(execution.executor);
  }

  int num_threads() override { return 1; }
  bool move(void* to, const void* from, size_t bytes, runtime::Error& error) override;
  runtime::DeviceStream device_stream() override { return {stream_, device.ordinal}; }
  Stream stream() const { return stream_; }

  // Copies an array to the host, and waits for it. Returns null after reporting why.
  Device::Loan<Pinned> fetch(const runtime::Array& array, runtime::Error& error);
  // Starts a copy from the host. `memory` may be let go at once.
  [[nodiscard]] bool store(const runtime::Array& array, const Pinned& memory, size_t offset,
                           runtime::Error& error);

  Device& device;

 private:
  bool schedule(void (*)(void*), void*) override { return false; }

  Stream stream_;
};

}  // namespace jaxsplice::cuda

#endif  // JAXSPLICE_CUDA_DEVICE_H_

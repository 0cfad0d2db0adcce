#include "standalone/entry.h"

#include "standalone/processor.h"

namespace jaxsplice::standalone {
namespace {

using runtime::Error;
using runtime::Module;

class StaticLinker final : public runtime::Linker {
 public:
  explicit StaticLinker(const Library& library) : library_(library) {}

  void* allocate(size_t bytes) override {
    const size_t start = used_;
    used_ += (bytes + 15) / 16 * 16;
    return used_ <= library_.arena_bytes ? library_.arena + start : nullptr;
  }

  const jaxsplice_library* find_image(const Module& module, const format::Image& image,
                                      Error&) override {
    uint32_t index;
    __builtin_memcpy(&index, module.text(image.data).data, sizeof index);
    return &library_.images[index];
  }

  runtime::HostFunction* find_callback(const Module&, const format::Callback&,
                                       Error& error) override {
    error.fail("a standalone library cannot call back");
    return nullptr;
  }

 private:
  const Library& library_;
  size_t used_ = 0;
};

// Runs everything on the calling thread. Its heap is used again once all of it has been released.
class OneThread final : public runtime::Executor {
 public:
  OneThread(char* heap, size_t bytes) : heap_(heap), bytes_(bytes) {}

  ~OneThread() {
    if (holds_lock_) unlock_serial();  // after an escape
  }

  int num_threads() override { return 1; }
  void run_tasks(int64_t count, Task task, void* data, bool) override {
    for (int64_t i = 0; i < count; ++i) task(data, i);
  }
  uint64_t nanoseconds() override { return 0; }

  void lock_serial() override {
    while (__atomic_exchange_n(&serial_lock_, 1, __ATOMIC_ACQUIRE) != 0) {
    }
    holds_lock_ = true;
  }
  void unlock_serial() override {
    holds_lock_ = false;
    __atomic_store_n(&serial_lock_, 0, __ATOMIC_RELEASE);
  }

  void* allocate(size_t bytes) override {
    if (bytes > bytes_ - used_ || aligned(bytes) > bytes_ - used_) {
      wanted = used_ + bytes;
      escape(&way_out);
      return nullptr;
    }
    ++blocks_;
    used_ += aligned(bytes);
    return heap_ + used_ - aligned(bytes);
  }
  void release(void*) override {
    if (--blocks_ == 0) used_ = 0;
  }

  Escape way_out;
  volatile size_t wanted = 0;  // when the heap ran out

 private:
  static inline uint32_t serial_lock_ = 0;
  volatile bool holds_lock_ = false;
  char* heap_;
  size_t bytes_, used_ = 0, blocks_ = 0;
};

bool load_once(const Library& library, Error& error) {
  enum : uint32_t { kUnloaded, kLoading, kLoaded };
  uint32_t& stage = library.state->stage;
  while (__atomic_load_n(&stage, __ATOMIC_ACQUIRE) != kLoaded) {
    uint32_t expected = kUnloaded;
    if (!__atomic_compare_exchange_n(&stage, &expected, kLoading, false, __ATOMIC_ACQUIRE,
                                     __ATOMIC_RELAXED)) {
      continue;
    }
    StaticLinker linker(library);
    const bool loaded =
        library.state->program.load(library.module, library.module_bytes, linker, error);
    __atomic_store_n(&stage, loaded ? kLoaded : kUnloaded, __ATOMIC_RELEASE);
    return loaded;
  }
  return true;
}

}  // namespace

int fail(void* workspace, const char* message) {
  runtime::StoredError(static_cast<char*>(workspace), kMessageBytes).fail(message);
  return 1;
}

int run(const Library& library, void* workspace, const void* const* data) {
  runtime::StoredError error(static_cast<char*>(workspace), kMessageBytes);
  if (!load_once(library, error)) return 1;
  const runtime::Program& program = library.state->program;
  const Module& module = program.module();
  const uint32_t operands = program.num_operands(), count = operands + program.num_results();

  char* next = static_cast<char*>(workspace) + kMessageBytes;
  next += -reinterpret_cast<uintptr_t>(next) % kAlignment;
  auto* arrays = reinterpret_cast<runtime::Array*>(next);
  next += aligned(count * sizeof *arrays);
  for (uint32_t i = 0; i < count; ++i) {
    const format::Buffer& buffer = module.buffers[i];
    const bool is_scratch = buffer.role == format::Role::kScratch;
    arrays[i] = {is_scratch ? next : const_cast<void*>(data[i]), module.words[buffer.dims].data,
                 buffer.dims.count, buffer.dtype};
    if (is_scratch) next += aligned(arrays[i].bytes());
    if (arrays[i].bytes() == 0) continue;
    const uint32_t width =
        runtime::dtype_size(buffer.dtype) / (runtime::is_complex(buffer.dtype) + 1);
    if (arrays[i].data == nullptr || (reinterpret_cast<uintptr_t>(arrays[i].data) & (width - 1))) {
      return !error.fail("the pointer to the array ", arrays[i].type(), " is null or misaligned");
    }
  }

  const FlushSubnormals flush;
  OneThread executor(next, library.heap_bytes);
  runtime::Execution execution = {arrays, executor, error};
  if (mark(&executor.way_out) == 0 && program.run(execution, operands, count - operands)) return 0;
  if (const size_t wanted = executor.wanted) {
    runtime::StoredError(static_cast<char*>(workspace), kMessageBytes)
        .fail("a kernel needs more scratch than the workspace has. Build with scratch_bytes=",
              wanted, " or more");
  }
  return 1;
}

}  // namespace jaxsplice::standalone

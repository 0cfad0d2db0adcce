// One run of a program: its arrays, and the services of the place where it runs.
#ifndef JAXSPLICE_RUNTIME_EXECUTION_H_
#define JAXSPLICE_RUNTIME_EXECUTION_H_

#include "jaxsplice/abi.h"
#include "jaxsplice/format.h"
#include "runtime/activity.h"
#include "runtime/dtype.h"
#include "runtime/error.h"

namespace jaxsplice::runtime {

// A dense, row-major array in someone else's memory.
struct Array {
  void* data;
  const int64_t* dims;
  uint32_t rank;
  uint32_t dtype;

  ArrayType type() const { return {dtype, dims, rank}; }
  size_t bytes() const {
    size_t bytes = dtype_size(dtype);
    for (uint32_t k = 0; k < rank; ++k) bytes *= static_cast<size_t>(dims[k]);
    return bytes;
  }
  bool has_shape(const int64_t* other, uint32_t other_rank) const {
    if (rank != other_rank) return false;
    for (uint32_t k = 0; k < rank; ++k) {
      if (dims[k] != other[k]) return false;
    }
    return true;
  }
};

struct DeviceStream {
  void* stream;  // null on a CPU
  int ordinal;
};

// Threads, time and memory. Every method may be called from any thread of the run.
class Executor {
 public:
  using Task = void (*)(void* data, int64_t index);
  using Range = void (*)(void* data, int64_t begin, int64_t end);

  virtual int num_threads() = 0;
  // Runs task(data, i) for each i in [0, count) and waits. The calling thread takes part, so a
  // busy pool only makes this slower. With `hesitate`, other threads join only after a pause.
  virtual void run_tasks(int64_t count, Task task, void* data, bool hesitate) = 0;
  // Does the same with ranges that cover [0, count), for a loop that many more like it may follow.
  // An executor may keep its threads at hand for those. The count must fit in 31 bits.
  virtual void run_ranges(int64_t count, Range body, void* data) {
    struct Loop {
      Range body;
      void* data;
    } loop = {body, data};
    const auto task = [](void* raw, int64_t i) {
      static_cast<Loop*>(raw)->body(static_cast<Loop*>(raw)->data, i, i + 1);
    };
    run_tasks(count, task, &loop, /*hesitate=*/false);
  }
  // Has another thread run task(data, 0), and returns a handle; or does nothing, and returns null.
  virtual void* start(Task, void*) { return nullptr; }
  // Waits for a task. If no thread has taken it yet, this one does.
  virtual void finish(void*) {}
  // Whether the user wants a long run stopped. It may take microseconds.
  virtual bool interrupted() { return false; }
  // Where the arrays are, and how to copy from one to another.
  virtual DeviceStream device_stream() { return {nullptr, 0}; }
  virtual bool move(void* to, const void* from, size_t bytes, Error&) {
    if (bytes != 0 && to != from) __builtin_memmove(to, from, bytes);
    return true;
  }
  // Calls body(data), which runs a kernel's code. On a host, that code fails its context where it
  // would have ended the process. The frames of `body` may then be dropped without being unwound.
  virtual void run_foreign(jaxsplice_context*, void (*body)(void*), void* data) { body(data); }
  virtual uint64_t nanoseconds() = 0;
  // The one lock that all serial kernels of the process take.
  virtual void lock_serial() = 0;
  virtual void unlock_serial() = 0;
  // For kernels' scratch: aligned to 64 bytes, or null.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* memory) = 0;

  ActivityFinder activity = nullptr;  // null unless a profiler is sampling this run

 protected:
  ~Executor() = default;
};

struct Execution {
  const Array* buffers;  // the call's operands, then its results
  Executor& executor;
  Error& error;
};

// A slice, reduced to what it takes to find its array during a run.
struct Operand {
  Array fixed;      // all of a constant; the type of a partial slice; the dtype of a whole one
  uint32_t buffer;  // format::kNone for a constant
  uint32_t repeated_axes;
  size_t offset;
  size_t bytes;  // of `fixed`, unless `whole`
  bool whole;    // the call gives its shape
  bool written;

  char* address(const Execution& execution) const {
    if (buffer == format::kNone) return static_cast<char*>(fixed.data);
    return static_cast<char*>(execution.buffers[buffer].data) + offset;
  }
  size_t bytes_in(const Execution& execution) const {
    return whole ? execution.buffers[buffer].bytes() : bytes;
  }

  Array in(const Execution& execution) const { return in(execution.buffers); }
  Array in(const Array* buffers) const {
    if (buffer == format::kNone) return fixed;
    const Array& array = buffers[buffer];
    if (whole) return array;
    return {static_cast<char*>(array.data) + offset, fixed.dims, fixed.rank, fixed.dtype};
  }
};

// Code outside the runtime that a callback thunk runs.
class HostFunction {
 public:
  // The first `num_arguments` operands are read, and the rest written. Runs may overlap.
  virtual bool call(const Operand* operands, uint32_t num_arguments, uint32_t num_results,
                    Execution& execution) = 0;
  // A GPU may go on, and make a call later. If this says that the promise matters, withdraw() must
  // follow, whether or not the call is made.
  virtual bool promise() { return false; }
  virtual void withdraw() {}

 protected:
  ~HostFunction() = default;
};

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_EXECUTION_H_

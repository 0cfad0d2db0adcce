// Builds modules record by record, and runs them on the kernels of the test program itself.
#ifndef JAXSPLICE_TESTS_SUPPORT_H_
#define JAXSPLICE_TESTS_SUPPORT_H_

#include <gtest/gtest.h>

#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "host/message.h"
#include "host/pool_executor.h"
#include "jaxsplice/kernel.h"
#include "runtime/program.h"

namespace jaxsplice::test {

using Dims = std::vector<int64_t>;
using format::Role;
using format::ThunkKind;

struct Builder {
  std::vector<format::Buffer> buffers;
  std::vector<format::Slice> slices;
  std::vector<format::Thunk> thunks;
  std::vector<format::Image> images = {{}};
  std::vector<format::Callback> callbacks = {{format::CallbackKind::kLive, 0, {}, {}}};
  Dims words;
  std::string bytes;

  format::Range add_words(const Dims& values);
  format::Range add_bytes(const std::string& text);
  uint32_t buffer(Role role, uint8_t dtype, const Dims& dims, bool batched = false);
  format::Slice whole(uint32_t buffer) const;
  format::Slice part(uint32_t buffer, uint64_t offset, const Dims& dims);
  int64_t thunk(ThunkKind kind, const std::vector<format::Slice>& used,
                const std::string& payload = "", const Dims& children = {});
  std::string serialize() const;
};

// Brings the checksum up to date after an edit.
std::string sealed(std::string module);

inline format::Slice written(format::Slice slice) {
  slice.flags |= format::kSliceWritten;
  return slice;
}

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
struct Tensor {
  explicit Tensor(Dims shape) : dims(std::move(shape)) {
    size_t size = 1;
    for (int64_t dim : dims) size *= static_cast<size_t>(dim);
    values.resize(size);
  }
  Tensor(Dims shape, std::vector<T> data) : dims(std::move(shape)), values(std::move(data)) {}
  operator runtime::Array() {
    return {values.data(), dims.data(), static_cast<uint32_t>(dims.size()), detail::kDtype<T>};
  }

  Dims dims;
  std::vector<T> values;
};

// Starts a thread for each piece of work. A `stalled` one never gets round to any.
class Threads final : public host::PoolExecutor {
 public:
  explicit Threads(int count, bool stalled = false) : count_(count), stalled_(stalled) {}
  ~Threads();
  int num_threads() override { return count_; }

 private:
  bool schedule(void (*work)(void*), void* data) override;

  int count_;
  bool stalled_;
  std::mutex mutex_;
  std::vector<std::thread> started_;
  std::vector<std::pair<void (*)(void*), void*>> waiting_;
};

// The methods return the error message, which is empty on success.
class Runner final : private runtime::Linker {
 public:
  std::string load(const std::string& module);
  std::string run(std::vector<runtime::Array> operands, const std::vector<runtime::Array>& results,
                  int threads = 1);
  std::string run(std::vector<runtime::Array> operands, const std::vector<runtime::Array>& results,
                  runtime::Executor& executor);
  const runtime::Module& module() const { return program_.module(); }

  runtime::HostFunction* function = nullptr;

 private:
  void* allocate(size_t bytes) override;
  const jaxsplice_library* find_image(const runtime::Module&, const format::Image&,
                                      runtime::Error&) override;
  runtime::HostFunction* find_callback(const runtime::Module&, const format::Callback&,
                                       runtime::Error&) override;

  std::list<std::vector<char>> memory_;
  runtime::Program program_;
};

#define EXPECT_MENTIONS(message, phrase) EXPECT_PRED_FORMAT2(testing::IsSubstring, phrase, message)

}  // namespace jaxsplice::test

#endif  // JAXSPLICE_TESTS_SUPPORT_H_

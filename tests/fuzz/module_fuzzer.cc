// For libFuzzer: verifies, lowers and runs any bytes as a module. The checksum is made to match.
#include <cstring>

#include "support.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace jaxsplice::test {
namespace {

constexpr int64_t kMaxElements = 1 << 12;

void add(float a, float b, float& sum) { sum = a + b; }
JAXSPLICE_KERNEL(add, "(),()->()", add);

void rows(In<float, 2> a, In<float, 1> x, Out<float, 1> y, const char* text) {
  for (int64_t i = 0; i < y.size(); ++i) {
    y[i] = static_cast<float>(std::strlen(text));
    for (int64_t j = 0; j < x.size(); ++j) y[i] += a(i, j) * x[j];
  }
}
JAXSPLICE_KERNEL(rows, "(m,3),(3)->(m); text", rows);

// Between them, these have every kind of buffer, slice and thunk but routines, whose generated code
// is trusted.
std::string seed(bool batched) {
  Builder b;
  const uint32_t a = b.buffer(Role::kOperand, JAXSPLICE_FLOAT32, {batched ? -1 : 2, 3}, batched);
  const uint32_t x = b.buffer(Role::kOperand, JAXSPLICE_FLOAT32, {3}, batched);
  const uint32_t index = b.buffer(Role::kOperand, JAXSPLICE_INT32, {});
  const uint32_t updated = b.buffer(Role::kAliased, JAXSPLICE_FLOAT32, {3}, batched);
  const uint32_t y = b.buffer(Role::kOutput, JAXSPLICE_FLOAT32, {batched ? -1 : 2}, batched);
  const uint32_t flag = b.buffer(Role::kScratch, JAXSPLICE_BOOL, {});
  const uint32_t spare = b.buffer(Role::kScratch, JAXSPLICE_FLOAT32, {16});
  const uint32_t text = b.buffer(Role::kConstant, JAXSPLICE_UINT8, {3});
  b.buffers[updated].alias = x;
  b.buffers[text].data = b.add_bytes({"ab", 3});
  const auto piece = [&](uint64_t offset) { return b.part(spare, offset, {4}); };
  const auto call = b.thunk(ThunkKind::kCallback, {b.whole(a), written(piece(0))});
  const auto attempt = b.thunk(ThunkKind::kTry, {written(piece(48))}, "", {call});
  const auto test = b.thunk(ThunkKind::kFill, {written(b.whole(flag))}, "\1");
  const auto body = b.thunk(ThunkKind::kCopy, {piece(4), written(piece(8))});
  const auto loop = b.thunk(ThunkKind::kWhile, {b.whole(flag)}, "", {test, body});
  const Dims both = {
      b.thunk(ThunkKind::kKernel, {piece(0), b.part(spare, 32, {}), written(piece(0))}, "add"),
      b.thunk(ThunkKind::kKernel, {b.whole(x), b.whole(x), written(b.whole(updated))}, "add"),
      b.thunk(ThunkKind::kKernel, {b.whole(a), b.whole(x), written(b.whole(y)), b.whole(text)},
              "rows")};
  const auto overlap =
      b.thunk(ThunkKind::kOverlap, {}, bytes_of(3) + bytes_of(2) + bytes_of(3), both);
  const auto choice = b.thunk(ThunkKind::kSwitch, {b.whole(index)}, "", {overlap, attempt});
  b.thunk(ThunkKind::kSequence, {}, "", {choice, b.thunk(ThunkKind::kRaise, {piece(48)}), loop});
  return b.serialize();
}

// Touches all that a callback may.
struct Function final : runtime::HostFunction {
  bool call(const runtime::Operand* operands, uint32_t num_arguments, uint32_t num_results,
            runtime::Execution& execution) override {
    for (uint32_t i = 0; i < num_arguments + num_results; ++i) {
      const runtime::Array array = operands[i].in(execution);
      if (runtime::crc32(array.data, array.bytes()) != 0 && i >= num_arguments) {
        std::memset(array.data, 1, array.bytes());
      }
    }
    return true;
  }
};

// One thread, and a clock so fast that every loop is interrupted at once.
struct Impatient final : runtime::Executor {
  int num_threads() override { return 2; }
  void run_tasks(int64_t count, Task task, void* data, bool) override {
    for (int64_t i = 0; i < count; ++i) task(data, i);
  }
  bool interrupted() override { return true; }
  uint64_t nanoseconds() override { return now += 1'000'000'000; }
  void lock_serial() override {}
  void unlock_serial() override {}
  void* allocate(size_t) override { return nullptr; }
  void release(void*) override {}

  uint64_t now = 0;
};

// The arrays have just the size that the module states, so that AddressSanitizer sees any overrun.
// Returns the message of a failure.
std::string run(const std::string& bytes, int64_t variable, const Dims& batch) {
  Function function;
  Runner runner;
  runner.function = &function;
  if (std::string message = runner.load(bytes); !message.empty()) return message;
  const runtime::Module& module = runner.module();
  std::list<Dims> shapes;
  std::list<std::vector<char>> memory;
  std::vector<runtime::Array> sides[2];
  for (const format::Buffer& buffer : module.buffers) {
    if (buffer.role == Role::kConstant) continue;
    Dims& dims = shapes.emplace_back(buffer.flags & format::kBufferBatched ? batch : Dims());
    for (int64_t dim : module.words[buffer.dims]) dims.push_back(dim < 0 ? variable : dim);
    int64_t room = kMaxElements;
    for (int64_t dim : dims) room /= dim ? dim : 1;
    if (room == 0) return "too large to try";
    runtime::Array array = {nullptr, dims.data(), static_cast<uint32_t>(dims.size()), buffer.dtype};
    array.data = memory.emplace_back(std::max<size_t>(array.bytes(), 1)).data();
    sides[buffer.role != Role::kOperand].push_back(array);
  }
  Impatient executor;
  return runner.run(sides[0], sides[1], executor);
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  GTEST_FLAG_SET(break_on_failure, true);
  for (bool batched : {false, true}) {
    EXPECT_EQ(run(seed(batched), 2, {2}), "a loop was interrupted");  // it reaches its last thunk
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned random) {
  if (size < sizeof(format::Header) || random % 256 == 0) {
    size = seed(random / 256 % 2).copy(reinterpret_cast<char*>(data), max_size);
  }
  if (random % 3 != 0) return LLVMFuzzerMutate(data, size, max_size);
  // Most fields are small numbers, at multiples of four bytes.
  data[random / 3 / 20 % (size / 4) * 4] = static_cast<uint8_t>(random / 3 % 20);
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string bytes(data, data + size);
  if (size >= sizeof(format::Header)) {
    bytes = sealed(
        bytes.replace(offsetof(format::Header, size), 4, bytes_of(static_cast<uint32_t>(size))));
  }
  run(bytes, 2, {2, 3});
  run(bytes, 0, {});
  return 0;
}

}  // namespace jaxsplice::test

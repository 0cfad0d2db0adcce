#include <atomic>

#include "support.h"

namespace jaxsplice::test {
namespace {

std::string deadlines(const std::vector<uint32_t>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(uint32_t)};
}

TEST(Switch, ChoosesTheLastBranchForAnIndexOutOfRange) {
  Builder b;
  const uint32_t index = b.buffer(Role::kOperand, JAXSPLICE_INT32, {});
  const uint32_t out = b.buffer(Role::kOutput, JAXSPLICE_INT32, {});
  for (int32_t k : {10, 11, 12}) b.thunk(ThunkKind::kFill, {written(b.whole(out))}, bytes_of(k));
  b.thunk(ThunkKind::kSwitch, {b.whole(index)}, "", {0, 1, 2});
  Runner runner;
  ASSERT_EQ(runner.load(b.serialize()), "");
  for (const auto& [given, expected] : {std::pair{0, 10}, {1, 11}, {3, 12}, {-1, 12}}) {
    Tensor<int32_t> i({}, {given}), x({});
    ASSERT_EQ(runner.run({i}, {x}), "");
    EXPECT_EQ(x.values[0], expected);
  }
}

TEST(Control, RefusesTheWrongScalarOrChildren) {
  const auto refusal = [](ThunkKind kind, uint8_t dtype, const Dims& dims, int children) {
    Builder b;
    const uint32_t flag = b.buffer(Role::kOperand, dtype, dims);
    Dims indices;
    for (int k = 0; k < children; ++k) indices.push_back(b.thunk(ThunkKind::kSequence, {}));
    b.thunk(kind, {b.whole(flag)}, "", indices);
    return Runner().load(b.serialize());
  };
  EXPECT_EQ(refusal(ThunkKind::kWhile, JAXSPLICE_BOOL, {}, 2), "");
  EXPECT_MENTIONS(refusal(ThunkKind::kWhile, JAXSPLICE_BOOL, {0}, 2), "needs a bool");
  EXPECT_MENTIONS(refusal(ThunkKind::kWhile, JAXSPLICE_INT32, {}, 2), "needs a bool");
  EXPECT_MENTIONS(refusal(ThunkKind::kWhile, JAXSPLICE_BOOL, {}, 1), "two children");
  EXPECT_MENTIONS(refusal(ThunkKind::kSwitch, JAXSPLICE_BOOL, {}, 3), "is a switch");
  EXPECT_MENTIONS(refusal(ThunkKind::kSwitch, JAXSPLICE_INT32, {}, 0), "is a switch");
}

// Each trip shifts the flags down by one, so the loop ends at the first false.
TEST(While, RunsUntilItsFlagIsFalse) {
  Builder b;
  const uint32_t flags = b.buffer(Role::kOutput, JAXSPLICE_BOOL, {5});
  b.thunk(ThunkKind::kSequence, {});
  b.thunk(ThunkKind::kCopy, {b.part(flags, 1, {4}), written(b.part(flags, 0, {4}))});
  b.thunk(ThunkKind::kWhile, {b.part(flags, 0, {})}, "", {0, 1});
  Runner runner;
  ASSERT_EQ(runner.load(b.serialize()), "");
  Tensor<uint8_t> x({5}, {1, 1, 0, 1, 0});
  runtime::Array array = x;
  array.dtype = JAXSPLICE_BOOL;
  ASSERT_EQ(runner.run({}, {array}), "");
  EXPECT_EQ(x.values, (std::vector<uint8_t>{0, 1, 0, 0, 0}));
}

TEST(Overlap, FinishesEachChildByItsDeadline) {
  Builder b;
  const uint32_t out = b.buffer(Role::kOutput, JAXSPLICE_INT32, {4, 1000});
  const auto row = [&](uint64_t k) { return b.part(out, k * 4000, {1000}); };
  b.thunk(ThunkKind::kFill, {written(row(0))}, bytes_of(1));
  b.thunk(ThunkKind::kFill, {written(row(1))}, bytes_of(2));
  b.thunk(ThunkKind::kCopy, {row(0), written(row(2))});
  b.thunk(ThunkKind::kCopy, {row(1), written(row(3))});
  b.thunk(ThunkKind::kOverlap, {}, deadlines({2, 3, 4, 4}), {0, 1, 2, 3});
  Runner runner;
  ASSERT_EQ(runner.load(b.serialize()), "");
  for (int trial = 0; trial < 50; ++trial) {
    Tensor<int32_t> x({4, 1000});
    ASSERT_EQ(runner.run({}, {x}, 3), "");
    for (size_t i = 0; i < 4000; ++i) ASSERT_EQ(x.values[i], 1 + i / 1000 % 2);
  }
}

TEST(Overlap, KeepsOneOfSeveralFailures) {
  struct Failing final : runtime::HostFunction {
    bool call(const runtime::Operand*, uint32_t, uint32_t, runtime::Execution& execution) override {
      for (++arrived; arrived < 2;) std::this_thread::yield();
      return execution.error.fail("one ", "message");
    }
    std::atomic<int> arrived{0};
  } function;
  Builder b;
  b.thunk(ThunkKind::kCallback, {});
  b.thunk(ThunkKind::kCallback, {});
  b.thunk(ThunkKind::kOverlap, {}, deadlines({2, 2}), {0, 1});
  Runner runner;
  runner.function = &function;
  ASSERT_EQ(runner.load(b.serialize()), "");
  EXPECT_EQ(runner.run({}, {}, 2), "one message");
}

TEST(Overlap, RefusesWrongDeadlines) {
  const auto refusal = [](uint32_t children, const std::vector<uint32_t>& given) {
    Builder b;
    Dims indices;
    for (uint32_t k = 0; k < children; ++k) indices.push_back(b.thunk(ThunkKind::kSequence, {}));
    b.thunk(ThunkKind::kOverlap, {}, deadlines(given), indices);
    return Runner().load(b.serialize());
  };
  EXPECT_MENTIONS(refusal(2, {2}), "a deadline for each child");
  EXPECT_MENTIONS(refusal(2, {2, 1}), "wrong deadline");
  EXPECT_MENTIONS(refusal(2, {3, 2}), "wrong deadline");
  EXPECT_EQ(refusal(33, std::vector<uint32_t>(33, 33)), "");
  EXPECT_MENTIONS(refusal(34, std::vector<uint32_t>(34, 34)), "too many children in flight");
}

void plus_one(int32_t x, int32_t& y) { y = x + 1; }
JAXSPLICE_KERNEL(plus_one, "()->()", plus_one);

TEST(Kernel, RefusesFixedSlicesThatOverlapOrDiffer) {
  const auto refusal = [](uint64_t offset, int64_t size) {
    Builder b;
    const uint32_t out = b.buffer(Role::kOutput, JAXSPLICE_INT32, {8});
    b.thunk(ThunkKind::kKernel, {b.part(out, 0, {3}), written(b.part(out, offset, {size}))},
            "plus_one");
    return Runner().load(b.serialize());
  };
  EXPECT_EQ(refusal(0, 3), "");
  EXPECT_EQ(refusal(12, 3), "");
  EXPECT_MENTIONS(refusal(4, 3), "slices that overlap");
  EXPECT_MENTIONS(refusal(12, 4), "cannot broadcast");
}

}  // namespace
}  // namespace jaxsplice::test

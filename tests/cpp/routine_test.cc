#include "jaxsplice/detail/routine.h"

#include "support.h"

namespace jaxsplice::test {
namespace {

const detail::Routine& routine_in(InOut<uint8_t, 1> view) {
  return *reinterpret_cast<const detail::Routine*>(view.data());
}

// Has its child turn each pair of its first array into a pair of its second, last to first.
void pairs(InOut<uint8_t, 1> view) {
  const detail::Routine& routine = routine_in(view);
  for (int k = 0; k < 2; ++k) {
    void* const arrays[] = {static_cast<int32_t*>(routine.arrays[0]) + 2 * k,
                            static_cast<int32_t*>(routine.arrays[1]) + 2 * (1 - k)};
    if (!routine.call(&routine, 0, arrays, 2)) return;
  }
}
JAXSPLICE_KERNEL(routine_pairs, JAXSPLICE_ROUTINE_SIGNATURE, pairs);

void not_a_routine(int32_t& out) { out = 0; }
JAXSPLICE_KERNEL(not_a_routine, "->()", not_a_routine);

format::Slice passed(Builder& b, uint32_t place, const Dims& dims) {
  format::Slice slice = b.part(0, 0, dims);
  slice.buffer = place;
  slice.flags = format::kSlicePassed;
  return slice;
}

class Routine : public testing::Test {
 protected:
  void declare(const Dims& dims) {
    in = b.buffer(Role::kOperand, JAXSPLICE_INT32, dims);
    out = b.buffer(Role::kOutput, JAXSPLICE_INT32, dims);
  }
  int64_t copy_passed() {
    return b.thunk(ThunkKind::kCopy, {passed(b, 0, {2}), written(passed(b, 1, {2}))});
  }
  void routine(int64_t child, const std::string& name = "routine_pairs") {
    b.thunk(ThunkKind::kRoutine, {b.whole(in), written(b.whole(out))}, name, {child});
  }

  Builder b;
  Runner runner;
  uint32_t in = 0, out = 0;
};

TEST_F(Routine, PassesItsOwnArraysToAChild) {
  declare({4});
  routine(copy_passed());
  ASSERT_EQ(runner.load(b.serialize()), "");
  Tensor<int32_t> x({4}, {1, 2, 3, 4}), y({4});
  ASSERT_EQ(runner.run({x}, {y}), "");
  EXPECT_EQ(y.values, (std::vector<int32_t>{3, 4, 1, 2}));
}

TEST_F(Routine, RunsOnceForEachPart) {
  declare({2, 4});
  routine(copy_passed());
  b.thunks.back().entry = 1;
  ASSERT_EQ(runner.load(b.serialize()), "");
  Tensor<int32_t> x({2, 4}, {1, 2, 3, 4, 5, 6, 7, 8}), y({2, 4});
  ASSERT_EQ(runner.run({x}, {y}), "");
  EXPECT_EQ(y.values, (std::vector<int32_t>{3, 4, 1, 2, 7, 8, 5, 6}));
}

TEST_F(Routine, FailsWithItsChildsMessage) {
  declare({4});
  format::Slice message = passed(b, 0, {8});
  message.dtype = JAXSPLICE_UINT8;
  routine(b.thunk(ThunkKind::kRaise, {message}));
  ASSERT_EQ(runner.load(b.serialize()), "");
  Tensor<int32_t> x({4}), y({4});
  memcpy(&x.values[2], "no good", 8);
  EXPECT_MENTIONS(runner.run({x}, {y}), "no good");
}

TEST_F(Routine, RefusesAChildThatUsesTheCallsMemory) {
  declare({4});
  routine(b.thunk(ThunkKind::kCopy, {b.whole(in), written(b.whole(out))}));
  EXPECT_MENTIONS(runner.load(b.serialize()), "slices are not passed");
}

TEST_F(Routine, RefusesPassedSlicesOutsideOne) {
  declare({4});
  copy_passed();
  EXPECT_MENTIONS(runner.load(b.serialize()), "by no routine");
}

TEST_F(Routine, RefusesAnOrdinaryKernel) {
  declare({4});
  routine(copy_passed(), "not_a_routine");
  EXPECT_MENTIONS(runner.load(b.serialize()), "is an ordinary kernel");
}

}  // namespace
}  // namespace jaxsplice::test

#include <numeric>
#include <stdexcept>

#include "support.h"

namespace jaxsplice::test {
namespace {

void scaled(In<float, 1> x, Out<float, 1> y, float factor) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * factor;
}
JAXSPLICE_KERNEL(scaled, "(n)->(n); factor", scaled);

// Reverses each row through scratch, in parallel. A negative first value chooses a way to fail.
void reversed(Context& context, In<float, 1> x, Out<float, 1> y) {
  if (x[0] == -1) return context.fail(std::string("asked to fail"));
  if (x[0] == -2) throw std::runtime_error("asked to throw");
  float* copy = context.scratch<float>(x[0] == -3 ? -1 : x.size());
  EXPECT_EQ(reinterpret_cast<uintptr_t>(copy) % 64, 0u);
  float* other = context.scratch<float>(x.size() + static_cast<int64_t>(x[1]));
  context.parallel_for(x.size(), [&](int64_t i) {
    if (x[0] == -4) throw 4;
    copy[i] = x[i];
    other[i] = 0;
  });
  context.parallel_for(x.size(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = copy[x.size() - 1 - i];
  });
}
JAXSPLICE_KERNEL(reversed, "(n)->(n)", reversed);

Builder row_kernel(const std::string& name, bool with_factor) {
  Builder b;
  const uint32_t in = b.buffer(Role::kOperand, JAXSPLICE_FLOAT32, {-1}, true);
  const uint32_t out = b.buffer(Role::kOutput, JAXSPLICE_FLOAT32, {-1}, true);
  std::vector<format::Slice> slices = {b.whole(in), written(b.whole(out))};
  if (with_factor) {
    const uint32_t factor = b.buffer(Role::kConstant, JAXSPLICE_FLOAT32, {});
    b.buffers[factor].data = b.add_bytes(bytes_of(10.0f));
    slices.push_back(b.whole(factor));
  }
  b.thunk(ThunkKind::kKernel, slices, name);
  return b;
}

TEST(Kernel, OneModuleServesEveryShape) {
  Runner runner;
  ASSERT_EQ(runner.load(row_kernel("scaled", true).serialize()), "");
  for (const Dims& dims : {Dims{4}, Dims{2, 2}, Dims{2, 1, 2, 1}}) {
    Tensor<float> x(dims, {1, 2, 3, 4}), y(dims);
    ASSERT_EQ(runner.run({x}, {y}), "");
    EXPECT_EQ(y.values, (std::vector<float>{10, 20, 30, 40}));
  }
}

TEST(Kernel, NeverSeesArraysThatDoNotFit) {
  Runner runner;
  ASSERT_EQ(runner.load(row_kernel("scaled", true).serialize()), "");
  Tensor<float> x({3, 4}), narrow({3, 2}), few({2, 4}), row({4}), scalar({});
  EXPECT_MENTIONS(runner.run({x}, {narrow}), "expects a batch of float32[d0]");
  EXPECT_MENTIONS(runner.run({x}, {few}), "cannot broadcast");
  EXPECT_MENTIONS(runner.run({x}, {row}), "cannot broadcast");
  EXPECT_MENTIONS(runner.run({scalar}, {row}), "operand 0 is float32[]");
}

TEST(Kernel, RefusesAModuleThatMisdescribesIt) {
  EXPECT_MENTIONS(Runner().load(row_kernel("absent", true).serialize()), "its image lacks");
  EXPECT_MENTIONS(Runner().load(row_kernel("scaled", false).serialize()), "wrong number");
  Builder b = row_kernel("scaled", true);
  b.buffers[0].dtype = b.slices[0].dtype = JAXSPLICE_INT8;
  EXPECT_MENTIONS(Runner().load(b.serialize()), "does not suit parameter 0");
}

void update(InOut<float, 1>, In<float, 2>, Out<float, 1>) {}
JAXSPLICE_KERNEL(update, " (n), ( rows , 03,) -> (n),(rows)", update);

TEST(Kernel, HoldsSlicesToItsSignature) {
  const auto load = [](const Dims& matrix, int64_t rows) {
    Builder b;
    const uint32_t in = b.buffer(Role::kOperand, JAXSPLICE_FLOAT32, matrix);
    const uint32_t kept = b.buffer(Role::kOutput, JAXSPLICE_FLOAT32, {7});
    const uint32_t out = b.buffer(Role::kOutput, JAXSPLICE_FLOAT32, {rows});
    b.thunk(ThunkKind::kKernel, {written(b.whole(kept)), b.whole(in), written(b.whole(out))},
            "update");
    return Runner().load(b.serialize());
  };
  EXPECT_EQ(load({5, 3}, 5), "");
  EXPECT_EQ(load({-2, 3}, -2), "");
  EXPECT_MENTIONS(load({5, 3}, 7), "do not fit");
  EXPECT_MENTIONS(load({5, 2}, 5), "do not fit");
  EXPECT_MENTIONS(load({-1, 3}, -2), "do not fit");
  EXPECT_MENTIONS(load({5, -1}, 5), "do not fit");
}

TEST(Kernel, UsesScratchAndThreads) {
  Runner runner;
  ASSERT_EQ(runner.load(row_kernel("reversed", false).serialize()), "");
  for (int64_t rows : {1, 3, 200}) {
    Tensor<float> x({rows, 100}), y({rows, 100});
    std::iota(x.values.begin(), x.values.end(), 0.0f);
    ASSERT_EQ(runner.run({x}, {y}, 3), "");
    for (size_t i = 0; i < y.values.size(); ++i) {
      ASSERT_EQ(y.values[i], x.values[i / 100 * 100 + 99 - i % 100]);
    }
  }
}

TEST(Kernel, ReportsTheFirstFailure) {
  Runner runner;
  ASSERT_EQ(runner.load(row_kernel("reversed", false).serialize()), "");
  const std::pair<float, std::string> cases[] = {
      {-1, "asked to fail"},
      {-2, "asked to throw"},
      {-3, "there is no memory for its scratch. Check the size that it asks for"},
      {-4, "it threw something that is not a std::exception"}};
  for (const auto& [value, message] : cases) {
    Tensor<float> x({50, 8}, std::vector<float>(400, value)), y({50, 8});
    EXPECT_EQ(runner.run({x}, {y}, 3), "kernel 'reversed' failed: " + message);
  }
}

}  // namespace
}  // namespace jaxsplice::test

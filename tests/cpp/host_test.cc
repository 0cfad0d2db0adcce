#include <atomic>
#include <cstring>
#include <numeric>

#include "host/c_call.h"
#include "host/loaded_module.h"
#include "host/objects.h"
#include "host/spare_memory.h"
#include "runtime/pacer.h"
#include "support.h"

namespace jaxsplice::test {
namespace {

void expect_runs_each_once(Threads& threads, bool hesitate) {
  std::vector<int> runs(1000);
  threads.run_tasks(
      1000, [](void* data, int64_t i) { ++static_cast<int*>(data)[i]; }, runs.data(), hesitate);
  EXPECT_EQ(runs, std::vector<int>(1000, 1));
}

TEST(PoolExecutor, RunsEachTaskOnce) {
  Threads threads(4);
  for (int round = 0; round < 50; ++round) expect_runs_each_once(threads, round % 2);
}

TEST(PoolExecutor, FinishesWhenThePoolIsBusy) {
  Threads threads(4, /*stalled=*/true);
  expect_runs_each_once(threads, false);
}

TEST(PoolExecutor, RunsTasksAtTheSameTime) {
  Threads threads(2);
  std::atomic<int> arrived{0};
  const auto meet = [](void* data, int64_t) {
    auto& count = *static_cast<std::atomic<int>*>(data);
    for (++count; count < 2;) std::this_thread::yield();
  };
  threads.run_tasks(2, meet, &arrived, /*hesitate=*/true);
  EXPECT_EQ(arrived, 2);
}

void add_one(void* data, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) ++static_cast<int*>(data)[i];
}

TEST(Team, CoversEachLoopOnceWhetherItsHelpersStayOrLeave) {
  for (const bool stalled : {false, true}) {
    Threads threads(4, stalled);
    std::vector<int> runs(100), expected(100);
    for (int round = 0; round < 2000; ++round) {
      threads.run_ranges(round % 100 + 1, add_one, runs.data());
      add_one(expected.data(), 0, round % 100 + 1);
      ASSERT_EQ(runs, expected);
      if (round % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
}

TEST(Team, WakesACallerThatHasGoneToSleep) {
  Threads threads(2);
  std::atomic<int> arrived{0};
  const auto meet = [](void* data, int64_t begin, int64_t) {
    auto& count = *static_cast<std::atomic<int>*>(data);
    for (++count; count % 2 != 0;) std::this_thread::yield();
    if (begin == 1) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  };
  for (int round = 0; round < 3; ++round) threads.run_ranges(2, meet, &arrived);
  EXPECT_EQ(arrived, 6);
}

TEST(Team, RunsLoopsInsideItsOwn) {
  struct Nest {
    Threads threads{3};
    int runs[8][50] = {};
  } nest;
  const auto outer = [](void* data, int64_t begin, int64_t end) {
    auto& shared = *static_cast<Nest*>(data);
    for (int64_t i = begin; i < end; ++i) shared.threads.run_ranges(50, add_one, shared.runs[i]);
  };
  nest.threads.run_ranges(8, outer, &nest);
  for (const auto& row : nest.runs)
    EXPECT_EQ(std::vector<int>(row, row + 50), std::vector<int>(50, 1));
}

// Returns the time of 100,000 loops as a share of what the faster way takes, on a simulated clock.
double paced_time(runtime::Pacer& pacer, uint64_t alone, uint64_t together) {
  constexpr int kLoops = 100'000;
  uint64_t now = 0;
  for (int loop = 0; loop < kLoops; ++loop) {
    if (loop % 1000 == 0) pacer.start_call();
    now += pacer.starts_alone(now) ? alone : together;
  }
  return static_cast<double>(now) / static_cast<double>(kLoops * std::min(alone, together));
}

TEST(Pacer, FollowsTheFasterWayAsThatChanges) {
  runtime::Pacer pacer;
  EXPECT_LT(paced_time(pacer, 100'000, 5'000), 1.06);
  EXPECT_LT(paced_time(pacer, 10'000, 30'000), 1.1);
  EXPECT_LT(paced_time(pacer, 10'000, 5'000), 1.06);
}

TEST(Pacer, LeavesCallsOfFewLoopsAlone) {
  runtime::Pacer pacer;
  for (uint64_t loop = 0; loop < 1000; ++loop) {
    if (loop % 3 == 0) pacer.start_call();
    EXPECT_FALSE(pacer.starts_alone(loop * 1'000'000));
  }
}

TEST(PoolExecutor, CopiesInPieces) {
  Threads threads(3);
  std::vector<uint32_t> from(2'000'003), to(from.size());
  std::iota(from.begin(), from.end(), 0);
  host::copy_bytes(threads, to.data(), from.data(), from.size() * 4);
  EXPECT_TRUE(from == to);
}

constexpr size_t kMiB = size_t{1} << 20;

TEST(SpareMemory, ReusesTheBlockThatFitsBest) {
  host::SpareMemory memory(16 * kMiB);
  void* const blocks[] = {memory.allocate(3 * kMiB), memory.allocate(4 * kMiB)};
  for (void* block : blocks) memory.release(block);

  void* const small = memory.allocate(kMiB);
  EXPECT_EQ(memory.kept_bytes(), 7 * kMiB);
  void* const fitting = memory.allocate(2 * kMiB + 1);
  EXPECT_EQ(fitting, blocks[0]);
  EXPECT_EQ(memory.kept_bytes(), 4 * kMiB);
  memory.release(small);
  memory.release(fitting);
}

TEST(SpareMemory, KeepsTheLatestWithinItsLimit) {
  host::SpareMemory memory(4 * kMiB);
  for (const size_t bytes : {kMiB, 3 * kMiB - 64, kMiB + 64, 5 * kMiB, size_t{100}}) {
    void* const block = memory.allocate(bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block) % 64, 0u);
    std::memset(block, 1, bytes);
    memory.release(block);
  }
  EXPECT_EQ(memory.kept_bytes(), 4 * kMiB);
  EXPECT_EQ(memory.allocate(SIZE_MAX - 10), nullptr);
}

float weigh(int8_t a, float b, const double* c, int16_t size) {
  return static_cast<float>(a * b + c[size - 1]);
}

TEST(CCall, PassesValuesPointersAndSizes) {
  using Argument = host::CCall::Argument;
  const host::CCall call(reinterpret_cast<void*>(weigh),
                         {{JAXSPLICE_PARAM_IN, JAXSPLICE_INT8, 0, 0},
                          {JAXSPLICE_PARAM_IN, JAXSPLICE_FLOAT32, 0, 0},
                          {JAXSPLICE_PARAM_IN, JAXSPLICE_FLOAT64, 1, 0},
                          {JAXSPLICE_PARAM_OUT, JAXSPLICE_FLOAT32, 0, 0}},
                         {{Argument::kValue, 0, 0},
                          {Argument::kValue, 1, 0},
                          {Argument::kPointer, 2, 0},
                          {Argument::kSize, 2, 0}},
                         true);
  int8_t a[] = {-3, 4};
  float b = 0.5f, results[2];
  double c[] = {1, 2, 3, 4};
  const int64_t size = 2;
  const jaxsplice_arg args[] = {
      {a, nullptr, 1}, {&b, nullptr, 0}, {c, &size, 16}, {results, nullptr, 4}};
  call.run(args, 2);
  EXPECT_EQ(results[0], 0.5f);
  EXPECT_EQ(results[1], 6.f);
}

TEST(Objects, AreFoundOnlyWhileSomethingKeepsThem) {
  auto object = std::make_shared<int>(7);
  host::publish_object("seven", object);
  for (int i = 0; i < 100; ++i) host::publish_object(std::to_string(i), std::make_shared<int>(i));
  EXPECT_EQ(host::find_object("seven"), object);
  object.reset();
  EXPECT_EQ(host::find_object("seven"), nullptr);
}

TEST(Message, IsAlwaysUtf8) {
  host::Message message;
  message.fail("é \xe9 \xed\xa0\x80 ", runtime::Text{"a\0b", 3}, " 🪐 ", INT64_MIN, "\xf0\x9f");
  EXPECT_EQ(message.text(),
            "é ? ??? a?b 🪐 -9223372036854775808?"
            "?");
}

TEST(LoadedModule, DoesNotTrustAnImageForBeingThere) {
  Builder b;
  b.images[0].data = b.add_bytes("code from elsewhere");
  b.thunk(ThunkKind::kKernel, {}, "kernel");
  host::Message message;
  EXPECT_EQ(host::LoadedModule::load(b.serialize(), message), nullptr);
  EXPECT_MENTIONS(message.text(), "not trusted");
}

TEST(LoadedModule, KeepsItsFunctionAliveAndNoLonger) {
  struct Function final : runtime::HostFunction {
    bool call(const runtime::Operand*, uint32_t, uint32_t, runtime::Execution&) override {
      return true;
    }
  };
  Builder b;
  b.callbacks[0].key = b.add_bytes("key");
  b.thunk(ThunkKind::kCallback, {});
  auto function = std::make_shared<Function>();
  const std::weak_ptr<Function> watch = function;
  auto live = std::make_unique<host::LiveFunction>("key", std::move(function));
  host::Message message;
  auto loaded = host::LoadedModule::load(b.serialize(), message);
  live.reset();
  EXPECT_FALSE(watch.expired());
  loaded.reset();
  EXPECT_TRUE(watch.expired());
  EXPECT_EQ(host::LoadedModule::load(b.serialize(), message), nullptr);
  EXPECT_MENTIONS(message.text(), "does not exist in this process");
}

}  // namespace
}  // namespace jaxsplice::test

#include "host/landing.h"

#include <cfenv>

#include "runtime/kernel_context.h"
#include "support.h"

namespace jaxsplice::test {
namespace {

// Runs body(context) as a kernel's code, and returns the message of its failure.
template <class Body>
std::string run_as_kernel(Body body) {
  host::Message error;
  Threads threads(3);
  runtime::Execution execution = {nullptr, threads, error};
  runtime::KernelRun run = {"f", execution};
  runtime::KernelContext context(run);
  context.run_foreign([&] { body(&context); });
  return error.text();
}

void give_up(host::Way way) { host::leave_call(way, nullptr, "it gave up at %d", 7); }

TEST(Landing, OutsideACallThereIsNothingToLeave) {
  EXPECT_FALSE(host::leave_call(host::Way::kJump, nullptr, "unheard"));
}

TEST(Landing, AJumpRestoresTheFloatModeAndReleasesWhatIsStillHeld) {
  int releases[2] = {};
  const std::string message = run_as_kernel([&](jaxsplice_context*) {
    const auto count = [](void* counter) { ++*static_cast<int*>(counter); };
    for (int& counter : releases) {
      host::Landing::current()->hold({&counter, count, &counter, /*needs_its_frames=*/false});
    }
    host::Landing::current()->drop(&releases[0]);
    std::fesetround(FE_UPWARD);
    give_up(host::Way::kJump);
  });
  EXPECT_EQ(message, "kernel 'f' failed: it gave up at 7");
  EXPECT_EQ(releases[0], 0);
  EXPECT_EQ(releases[1], 1);
  EXPECT_EQ(std::fegetround(), FE_TONEAREST);
  EXPECT_EQ(host::Landing::current(), nullptr);
}

TEST(Landing, AThrowRunsDestructors) {
  const auto shared = std::make_shared<int>();
  const std::string message = run_as_kernel([&](jaxsplice_context*) {
    const auto copy = shared;
    give_up(host::Way::kThrow);
  });
  EXPECT_MENTIONS(message, "it gave up");
  EXPECT_EQ(shared.use_count(), 1);
}

TEST(Landing, EachRangeOfAParallelLoopHasItsOwn) {
  bool went_on = false;
  const std::string message = run_as_kernel([&](jaxsplice_context* context) {
    const auto range = [](void*, int64_t, int64_t) { give_up(host::Way::kJump); };
    context->parallel_for(context, 1000, range, nullptr);
    went_on = true;
  });
  EXPECT_MENTIONS(message, "it gave up");
  EXPECT_TRUE(went_on);
}

}  // namespace
}  // namespace jaxsplice::test

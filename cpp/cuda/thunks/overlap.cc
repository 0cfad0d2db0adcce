#include "cuda/thunks.h"

namespace jaxsplice::cuda {
namespace {

// A background child is put on a stream of its own. The host still goes through the children in
// order, so one that waits for the GPU holds the others back.
class OverlapThunk final : public Thunk {
 public:
  OverlapThunk(Table<const Thunk*> steps, runtime::Deadlines deadlines)
      : steps_(steps), deadlines_(deadlines) {}

  bool run(Execution& execution) const override {
    StreamExecutor& executor = StreamExecutor::of(execution);
    runtime::Error& error = execution.error;
    Device::Loan<Branch> branches[format::kMaxInFlight];
    uint32_t deadlines[format::kMaxInFlight];
    const auto join_by = [&](uint32_t step) {
      bool joined = true;
      for (uint32_t k = 0; k < format::kMaxInFlight; ++k) {
        if (!branches[k] || deadlines[k] > step) continue;
        const Device::Loan<Branch> branch = std::move(branches[k]);
        joined &= driver().cuEventRecord(error, branch->finished, branch->stream) &&
                  driver().cuStreamWaitEvent(error, branch->parent, branch->finished, 0);
      }
      return joined;
    };
    const auto start = [&](uint32_t i) {
      if (deadlines_[i] == i + 1) return steps_[i]->run(execution);
      uint32_t k = 0;
      while (branches[k]) ++k;
      deadlines[k] = deadlines_[i];
      const Branch* branch = (branches[k] = executor.device.branch(executor.stream(), error)).get();
      if (branch == nullptr || !driver().cuEventRecord(error, branch->forked, branch->parent) ||
          !driver().cuStreamWaitEvent(error, branch->stream, branch->forked, 0)) {
        return false;
      }
      StreamExecutor aside(executor.device, branch->stream);
      Execution there = {execution.buffers, aside, error};
      return steps_[i]->run(there);
    };
    bool fine = true;
    for (uint32_t i = 0; fine && i < steps_.count; ++i) fine = join_by(i) && start(i);
    // Also after a failure: XLA will use the buffers again, and a capture cannot end with a fork.
    return join_by(steps_.count) && fine;
  }

 private:
  Table<const Thunk*> steps_;
  runtime::Deadlines deadlines_;
};

}  // namespace

const Thunk* lower_overlap(const ThunkSource& source) {
  return source.make<OverlapThunk>(source.children,
                                   runtime::Deadlines{source.module.text(source.record.payload)});
}

}  // namespace jaxsplice::cuda

#include "jaxsplice/detail/routine.h"

#include "runtime/kernel_context.h"
#include "runtime/thunk.h"

namespace jaxsplice::runtime {
namespace {

constexpr uint32_t kAskPeriod = 10;  // milliseconds
// Generated code counts its work to know when to ask, but cannot know how long a child takes. So
// the clock is also read after this many children: at the start, and whenever a question came late.
constexpr uint32_t kFirstTimedChildren = 4, kTimedChildren = 64;

// Children may fail on several threads at once. Only the first to do so is heard.
class ChildError final : public Error {
 public:
  explicit ChildError(KernelRun& run) : run_(run) {}

  bool failed_elsewhere() const override {
    return __atomic_load_n(&run_.failed, __ATOMIC_RELAXED) != 0 ||
           run_.execution.error.failed_elsewhere();
  }

  void set_code(int code) override {
    if (is_first_) run_.execution.error.set_code(code);
  }

 private:
  void write(Text text) override {
    is_first_ = is_first_ || __atomic_exchange_n(&run_.failed, 1, __ATOMIC_RELAXED) == 0;
    if (is_first_) run_.execution.error.fail(text);
  }

  KernelRun& run_;
  bool is_first_ = false;
};

class RoutineRun : public detail::Routine {
 public:
  RoutineRun(void* const* addresses, const Thunk* const* children, KernelRun& run)
      : Routine{addresses, on_call, on_should_stop}, children_(children), run_(run) {}

 private:
  static bool on_call(const Routine* routine, uint32_t child, void* const* addresses,
                      uint32_t count) {
    const auto& self = *static_cast<const RoutineRun*>(routine);
    const Doing calling(self.run_.activity(), __builtin_return_address(0));
    // A passed slice has its own shape, so only these addresses are ever read.
    auto* buffers = static_cast<Array*>(__builtin_alloca(count * sizeof(Array) + 1));
    for (uint32_t i = 0; i < count; ++i) buffers[i].data = addresses[i];
    ChildError error(self.run_);
    Execution execution = {buffers, self.run_.execution.executor, error};
    if (!self.children_[child]->run(execution)) return false;
    const uint32_t timed = __atomic_load_n(&self.timed_children_, __ATOMIC_RELAXED);
    if (timed == 0) return true;
    __atomic_store_n(&self.timed_children_, timed - 1, __ATOMIC_RELAXED);
    return !on_should_stop(routine);
  }

  // Asking for an interrupt may wait for the GIL, so a short routine never does.
  static bool on_should_stop(const Routine* routine) {
    const auto& self = *static_cast<const RoutineRun*>(routine);
    ChildError error(self.run_);
    Executor& executor = self.run_.execution.executor;
    if (error.failed_elsewhere()) return true;
    const uint32_t now = static_cast<uint32_t>(executor.nanoseconds() >> 20) | 1;
    const uint32_t asked = __atomic_load_n(&self.asked_, __ATOMIC_RELAXED);
    const int32_t waited = static_cast<int32_t>(now - asked);
    if (asked != 0 && waited < int32_t{kAskPeriod}) return false;
    if (asked != 0 && waited >= 2 * int32_t{kAskPeriod}) {
      __atomic_store_n(&self.timed_children_, kTimedChildren, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&self.asked_, now, __ATOMIC_RELAXED);
    return asked != 0 && executor.interrupted() && !error.fail("a loop was interrupted");
  }

  const Thunk* const* children_;
  KernelRun& run_;
  mutable uint32_t asked_ = 0;                             // atomic; in milliseconds, roughly
  mutable uint32_t timed_children_ = kFirstTimedChildren;  // atomic
};

class RoutineThunk final : public Thunk {
 public:
  RoutineThunk(const jaxsplice_kernel* kernel, Table<Operand> operands,
               const Thunk* const* children, bool in_parts)
      : kernel_(kernel), operands_(operands), children_(children), in_parts_(in_parts) {}

  bool run(Execution& execution) const override {
    auto* addresses = static_cast<void**>(__builtin_alloca(operands_.count * sizeof(void*) + 1));
    for (uint32_t i = 0; i < operands_.count; ++i) addresses[i] = operands_[i].address(execution);
    return in_parts_ ? run_parts(addresses, execution) : run_once(addresses, execution);
  }

 private:
  bool run_once(void* const* addresses, Execution& execution) const {
    KernelRun run = {kernel_->name, execution};
    run.is_routine = true;
    KernelContext context(run);
    RoutineRun routine(addresses, children_, run);
    const int64_t size = sizeof(detail::Routine);
    const jaxsplice_arg argument = {static_cast<detail::Routine*>(&routine), &size, 0};
    const Doing running(run.activity(), kInGeneratedCode);
    // Of calls that overlap, only the first is paced.
    const bool is_paced = !__atomic_test_and_set(&is_pacer_taken_, __ATOMIC_ACQUIRE);
    if (is_paced) (run.pacer = &pacer_)->start_call();
    kernel_->overloads->loop(&context, &argument, 1);
    if (is_paced) __atomic_clear(&is_pacer_taken_, __ATOMIC_RELEASE);
    return run.failed == 0;
  }

  bool run_parts(void** addresses, Execution& execution) const {
    const Array first = operands_[0].in(execution);
    for (const Operand& operand : operands_) {
      const Array array = operand.in(execution);
      if (array.rank == 0 || first.rank == 0 || array.dims[0] != first.dims[0]) {
        return execution.error.fail("the arrays of '", kernel_->name, "' differ in their parts");
      }
    }
    for (int64_t part = 0; part < first.dims[0]; ++part) {
      if (!run_once(addresses, execution)) return false;
      for (uint32_t i = 0; i < operands_.count; ++i) {
        const size_t step = operands_[i].bytes_in(execution) / static_cast<size_t>(first.dims[0]);
        addresses[i] = static_cast<char*>(addresses[i]) + step;
      }
    }
    return true;
  }

  const jaxsplice_kernel* kernel_;
  Table<Operand> operands_;
  const Thunk* const* children_;
  bool in_parts_;
  mutable Pacer pacer_;
  mutable bool is_pacer_taken_ = false;  // atomic
};

}  // namespace

const Thunk* lower_routine(const ThunkSource& source) {
  const jaxsplice_kernel* kernel = find_kernel(source);
  if (kernel == nullptr) return nullptr;
  const Text signature = {JAXSPLICE_ROUTINE_SIGNATURE, sizeof JAXSPLICE_ROUTINE_SIGNATURE - 1};
  if (!signature.equals(kernel->signature) || kernel->num_overloads != 1) {
    return source.refuse("is a routine, but '", kernel->name, "' is an ordinary kernel");
  }
  const uint32_t in_parts = source.record.entry;
  if (in_parts > 1 || source.operands.count < in_parts ||
      source.operands.count > format::kMaxRoutineArrays) {
    return source.refuse("is a routine with unknown flags, or the wrong number of slices");
  }
  return source.make<RoutineThunk>(kernel, source.operands, source.children.data, in_parts == 1);
}

}  // namespace jaxsplice::runtime

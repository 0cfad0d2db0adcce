#include "runtime/thunk.h"

namespace jaxsplice::runtime {
namespace {

// One thread's way to an error that several share. The first to write keeps it.
class SharedError final : public Error {
 public:
  void share(Error& target, const void*& writer) { target_ = &target, writer_ = &writer; }

  bool failed_elsewhere() const override {
    return __atomic_load_n(writer_, __ATOMIC_RELAXED) != nullptr || target_->failed_elsewhere();
  }

  void set_code(int code) override {
    if (__atomic_load_n(writer_, __ATOMIC_RELAXED) == this) target_->set_code(code);
  }

 private:
  void write(Text text) override {
    const void* first = nullptr;
    if (__atomic_compare_exchange_n(writer_, &first, this, false, __ATOMIC_RELAXED,
                                    __ATOMIC_RELAXED) ||
        first == this) {
      target_->fail(text);
    }
  }

  Error* target_;
  const void** writer_;
};

struct Background {
  static void run(void* raw, int64_t) {
    Background& self = *static_cast<Background*>(raw);
    Execution execution = {self.outer->buffers, self.outer->executor, self.error};
    if (!self.error.failed_elsewhere()) self.thunk->run(execution);
  }

  const Thunk* thunk;
  const Execution* outer;
  SharedError error;
  void* handle;
  uint32_t deadline;  // 0 once it has finished
};

class OverlapThunk final : public Thunk {
 public:
  OverlapThunk(Table<const Thunk*> steps, Deadlines deadlines)
      : steps_(steps), deadlines_(deadlines) {}

  bool run(Execution& execution) const override {
    const void* writer = nullptr;
    SharedError error;
    error.share(execution.error, writer);
    Execution here = {execution.buffers, execution.executor, error};
    Background slots[format::kMaxInFlight];
    uint32_t used = 0;
    const auto finish_by = [&](uint32_t step) {
      for (uint32_t k = 0; k < used; ++k) {
        if (slots[k].deadline == 0 || slots[k].deadline > step) continue;
        execution.executor.finish(slots[k].handle);
        slots[k].deadline = 0;
      }
    };
    uint32_t i = 0;
    for (; i < steps_.count; ++i) {
      finish_by(i);
      if (error.failed_elsewhere()) break;
      if (deadlines_[i] > i + 1) {
        uint32_t k = 0;
        while (k < used && slots[k].deadline != 0) ++k;
        Background& slot = slots[k];
        slot.thunk = steps_[i];
        slot.outer = &execution;
        slot.error.share(execution.error, writer);
        slot.handle = execution.executor.start(Background::run, &slot);
        slot.deadline = slot.handle != nullptr ? deadlines_[i] : 0;
        used += k == used;
        if (slot.handle != nullptr) continue;
      }
      steps_[i]->run(here);
    }
    finish_by(steps_.count);
    if (writer != nullptr) return false;
    return !error.failed_elsewhere() || execution.error.fail("another step has failed");
  }

 private:
  Table<const Thunk*> steps_;
  Deadlines deadlines_;
};

bool check_deadlines(const ThunkSource& source) {
  const Deadlines deadlines = {source.module.text(source.record.payload)};
  const uint32_t count = source.children.count;
  if (source.operands.count != 0 || deadlines.bytes.size != size_t{count} * sizeof(uint32_t)) {
    return source.refuse("is an overlap, so it needs a deadline for each child, and no slices");
  }
  uint32_t pending[format::kMaxInFlight] = {};
  for (uint32_t i = 0; i < count; ++i) {
    if (deadlines[i] <= i || deadlines[i] > count) return source.refuse("has a wrong deadline");
    if (deadlines[i] == i + 1) continue;
    uint32_t k = 0;
    while (k < format::kMaxInFlight && pending[k] > i) ++k;
    if (k == format::kMaxInFlight) return source.refuse("has too many children in flight");
    pending[k] = deadlines[i];
  }
  return true;
}

}  // namespace

const Thunk* lower_overlap(const ThunkSource& source) {
  if (!check_deadlines(source)) return nullptr;
  return source.make<OverlapThunk>(source.children,
                                   Deadlines{source.module.text(source.record.payload)});
}

}  // namespace jaxsplice::runtime

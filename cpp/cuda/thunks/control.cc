// Thunks whose course the host decides, after waiting for a value from the GPU.
#include <cstring>

#include "cuda/thunks.h"
#include "runtime/watch.h"

namespace jaxsplice::cuda {
namespace {

struct Parts {
  const Operand* operand;
  Table<const Thunk*> children;
};

// `array` then describes the copy, for as long as the result lives.
Device::Loan<Pinned> fetch(const Operand& operand, Execution& execution, Array& array) {
  array = operand.in(execution);
  Device::Loan<Pinned> memory = StreamExecutor::of(execution).fetch(array, execution.error);
  array.data = memory ? memory->data : nullptr;
  return memory;
}

// The index of the child that the scalar chooses, or -1 after a failure.
int64_t choose(const Parts& parts, Execution& execution) {
  Array scalar;
  const auto memory = fetch(*parts.operand, execution, scalar);
  return memory ? int64_t{runtime::choose_branch(scalar, parts.children.count)} : -1;
}

bool run_switch(const Parts& parts, Execution& execution) {
  const int64_t chosen = choose(parts, execution);
  return chosen >= 0 && parts.children[static_cast<uint32_t>(chosen)]->run(execution);
}

bool run_while(const Parts& parts, Execution& execution) {
  for (runtime::Watch watch; parts.children[0]->run(execution);) {
    if (const int64_t chosen = choose(parts, execution); chosen != 0) return chosen > 0;
    if (!parts.children[1]->run(execution)) return false;
    if (watch.should_stop(execution)) return execution.error.fail("a loop was interrupted");
  }
  return false;
}

bool run_try(const Parts& parts, Execution& execution) {
  StreamExecutor& executor = StreamExecutor::of(execution);
  const Array message = parts.operand->in(execution);
  if (message.bytes() < 2) return execution.error.fail("a try thunk has no room for a message");
  const auto memory = executor.device.pinned(message.bytes(), execution.error);
  if (!memory) return false;
  std::memset(memory->data, 0, message.bytes());
  runtime::StoredError error(memory->data, message.bytes());
  Execution inner = {execution.buffers, executor, error};
  parts.children[0]->run(inner);
  return executor.store(message, *memory, 0, execution.error);
}

bool run_raise(const Parts& parts, Execution& execution) {
  Array message;
  const auto memory = fetch(*parts.operand, execution, message);
  if (!memory) return false;
  const runtime::Text text = {memory->data, strnlen(memory->data, message.bytes())};
  return text.size == 0 || execution.error.fail(text);
}

template <bool (*Run)(const Parts&, Execution&)>
const Thunk* make(const ThunkSource& source) {
  struct Control final : GpuThunk {
    explicit Control(Parts given) : parts(given) {}
    bool load(Execution& execution) const override {
      return StreamExecutor::of(execution).device.reserve(parts.operand->bytes_in(execution),
                                                          execution.error);
    }
    bool run(Execution& execution) const override { return Run(parts, execution); }
    Parts parts;
  };
  return make_gpu_thunk<Control>(source, Parts{source.operands.data, source.children});
}

}  // namespace

const Thunk* lower_switch(const ThunkSource& source) { return make<run_switch>(source); }
const Thunk* lower_while(const ThunkSource& source) { return make<run_while>(source); }
const Thunk* lower_try(const ThunkSource& source) { return make<run_try>(source); }
const Thunk* lower_raise(const ThunkSource& source) { return make<run_raise>(source); }

}  // namespace jaxsplice::cuda

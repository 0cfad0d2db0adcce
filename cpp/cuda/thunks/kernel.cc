#include "cuda/thunks.h"
#include "runtime/batch.h"
#include "runtime/kernel_context.h"

namespace jaxsplice::cuda {
namespace {

// The image's own code launches the grid, because only it knows the types of the parameters.
class KernelThunk final : public GpuThunk {
 public:
  explicit KernelThunk(runtime::KernelCall call) : call_(call) {}

  bool load(Execution& execution) const override {
    return !(call_.overload->flags & JAXSPLICE_OVERLOAD_LOADS) || call(execution, true);
  }
  bool run(Execution& execution) const override { return call(execution, false); }

 private:
  bool call(Execution& execution, bool only_loads) const {
    runtime::Batch batch(call_);
    if (!batch.plan(execution.buffers, execution.error)) return false;
    if (batch.size() == 0) return true;
    const runtime::SerialGuard guard(execution.executor, call_.serial && !only_loads);
    runtime::KernelRun run = {call_.name, execution};
    runtime::KernelContext context(run);
    const jaxsplice_batch axes = batch.axes();
    context.stream = StreamExecutor::of(execution).stream();
    context.batch = &axes;
    if (only_loads) {
      call_.overload->loop(&context, batch.args(), 0);
    } else if (call_.overload->flags & JAXSPLICE_OVERLOAD_GRID) {
      call_.overload->loop(&context, batch.args(), batch.size());
    } else {
      batch.run(&context, 0, batch.size());
    }
    return run.failed == 0;
  }

  runtime::KernelCall call_;
};

}  // namespace

const Thunk* lower_kernel(const ThunkSource& source) {
  runtime::KernelCall call;
  if (!runtime::find_kernel_call(source, call)) return nullptr;
  if (!(call.overload->flags & (JAXSPLICE_OVERLOAD_GRID | JAXSPLICE_OVERLOAD_LAUNCHER))) {
    return source.refuse("calls '", call.name, "', which has no code for a GPU");
  }
  for (uint32_t i = 0; i < call.num_arrays; ++i) {
    if (call.operands[i].buffer == format::kNone) return source.refuse("has a constant operand");
  }
  call.overwritten = 0;  // the thread that reads an element is the one that writes it
  return make_gpu_thunk<KernelThunk>(source, call);
}

}  // namespace jaxsplice::cuda

#include "runtime/batch.h"
#include "runtime/kernel_context.h"
#include "runtime/signature.h"
#include "runtime/thunk.h"

namespace jaxsplice::runtime {
namespace {

// A batch's size says little about its cost, so each call site times its own calls.
constexpr uint32_t kUnknownCost = UINT32_MAX;
// Waking a thread takes some tens of microseconds. Less work than this stays on the caller.
constexpr uint32_t kSplitNanoseconds = 60'000;
// Below this, reading the clock would show in the cost, so only a sample of calls is timed.
constexpr uint32_t kSampleNanoseconds = 4'000;
constexpr uint32_t kSamplePeriod = 64;
// Chunks of a dense loop hold whole vectors and cache lines.
constexpr int64_t kDenseGrain = 64;

// A call whose shapes are fixed, and which one run of the loop computes. It lacks only addresses.
struct Plan {
  const jaxsplice_arg* args;  // null if there is no such plan
  int64_t size;
};

class KernelThunk final : public Thunk {
 public:
  KernelThunk(KernelCall call, Plan plan) : call_(call), plan_(plan) {}

  bool run(Execution& execution) const override {
    const uint32_t cost = __atomic_load_n(&cost_, __ATOMIC_RELAXED);
    const bool untimed = cost < kSampleNanoseconds && !sample_due();
    if (plan_.args == nullptr || !(untimed || plan_.size == 1)) {
      return run_batch(execution, cost, untimed);
    }
    jaxsplice_arg args[JAXSPLICE_MAX_PARAMS];
    for (uint32_t i = 0; i < call_.overload->num_params; ++i) {
      args[i] = {call_.operands[i].address(execution), plan_.args[i].dims, plan_.args[i].stride};
    }
    KernelRun run = {call_.name, execution, &call_};
    KernelContext context(run);
    context.run_foreign([&] { call_.overload->loop(&context, args, plan_.size); });
    return run.failed == 0;
  }

 private:
  __attribute__((noinline)) bool run_batch(Execution& execution, uint32_t cost,
                                           bool untimed) const {
    Batch batch(call_);
    if (!batch.plan(execution.buffers, execution.error)) return false;
    if (batch.size() == 0) return true;
    KernelRun run = {call_.name, execution, &call_};
    if (batch.size() == 1 || untimed) {
      KernelContext context(run);
      batch.run(&context, 0, batch.size());
    } else {
      const uint64_t spent = cost < kSplitNanoseconds ? run_timed(batch, run, 0, batch.size())
                                                      : run_split(batch, run, cost == kUnknownCost);
      const auto capped = static_cast<uint32_t>(spent < kUnknownCost ? spent : kUnknownCost - 1);
      __atomic_store_n(&cost_, capped, __ATOMIC_RELAXED);
    }
    return run.failed == 0;
  }

  // Concurrent calls may lose a count, which is cheaper than a locked increment and harmless.
  bool sample_due() const {
    const uint32_t calls = __atomic_load_n(&calls_, __ATOMIC_RELAXED) + 1;
    __atomic_store_n(&calls_, calls, __ATOMIC_RELAXED);
    return calls % kSamplePeriod == 0;
  }

  static uint64_t run_timed(const Batch& batch, KernelRun& run, int64_t begin, int64_t end) {
    const uint64_t start = run.execution.executor.nanoseconds();
    KernelContext context(run);
    batch.run(&context, begin, end);
    return run.execution.executor.nanoseconds() - start;
  }

  // Returns the time that all threads spent together.
  uint64_t run_split(const Batch& batch, KernelRun& run, bool first_call) const {
    Executor& executor = run.execution.executor;
    const int64_t threads = executor.num_threads();
    if (threads == 1) return run_timed(batch, run, 0, batch.size());
    const bool dense = call_.overload->flags & JAXSPLICE_OVERLOAD_DENSE;
    const int64_t grain = dense && batch.size() >= 4 * threads * kDenseGrain ? kDenseGrain : 1;
    struct Job {
      const Batch& batch;
      KernelRun& run;
      Chunks chunks;
      uint32_t spent;  // atomic; each chunk's share is capped, so that the sum cannot wrap
    } job = {batch, run, Chunks(batch.size(), threads * kChunksPerThread, grain), 0};
    run.threads_busy = job.chunks.number >= 2 * threads;
    const auto task = [](void* raw, int64_t i) {
      Job& shared = *static_cast<Job*>(raw);
      if (__atomic_load_n(&shared.run.failed, __ATOMIC_RELAXED)) return;
      const uint64_t spent =
          run_timed(shared.batch, shared.run, shared.chunks.begin(i), shared.chunks.end(i));
      const uint64_t share = spent < kSplitNanoseconds ? spent : kSplitNanoseconds;
      __atomic_fetch_add(&shared.spent, static_cast<uint32_t>(share), __ATOMIC_RELAXED);
    };
    executor.run_tasks(job.chunks.number, task, &job, /*hesitate=*/first_call);
    return job.spent;
  }

  KernelCall call_;
  Plan plan_;
  mutable uint32_t cost_ = kUnknownCost;  // of the latest timed call, in nanoseconds
  mutable uint32_t calls_ = 0;
};

class SerialKernelThunk final : public Thunk {
 public:
  explicit SerialKernelThunk(KernelCall call) : call_(call) {}

  bool run(Execution& execution) const override {
    Batch batch(call_);
    if (!batch.plan(execution.buffers, execution.error)) return false;
    if (batch.size() == 0) return true;
    const SerialGuard guard(execution.executor, true);
    KernelRun run = {call_.name, execution, &call_};
    KernelContext context(run);
    batch.run(&context, 0, batch.size());
    return run.failed == 0;
  }

 private:
  KernelCall call_;
};

int64_t integer_at(const Array& array, size_t i) {
  switch (array.dtype) {
    case JAXSPLICE_INT8: return static_cast<const int8_t*>(array.data)[i];
    case JAXSPLICE_INT16: return static_cast<const int16_t*>(array.data)[i];
    case JAXSPLICE_INT32: return static_cast<const int32_t*>(array.data)[i];
    case JAXSPLICE_BOOL:
    case JAXSPLICE_UINT8: return static_cast<const uint8_t*>(array.data)[i];
    case JAXSPLICE_UINT16: return static_cast<const uint16_t*>(array.data)[i];
    case JAXSPLICE_UINT32: return static_cast<const uint32_t*>(array.data)[i];
    default: return static_cast<const int64_t*>(array.data)[i];
  }
}

const jaxsplice_meaning* enum_operand(const KernelCall& call, uint32_t param) {
  const jaxsplice_meaning* meanings = meanings_of(*call.overload);
  const bool is_read = call.overload->params[param].kind == JAXSPLICE_PARAM_IN;
  return meanings && is_read && meanings[param].enumerators ? meanings + param : nullptr;
}

// Runs a kernel only if each of its operands that is an enum holds that enum's values.
class EnumCheckThunk final : public Thunk {
 public:
  EnumCheckThunk(KernelCall call, const Thunk* kernel) : call_(call), kernel_(kernel) {}

  bool run(Execution& execution) const override {
    for (uint32_t param = 0; param < call_.num_arrays; ++param) {
      const jaxsplice_meaning* meaning = enum_operand(call_, param);
      if (meaning && !check(*meaning, call_.operands[param].in(execution), execution.error)) {
        return false;
      }
    }
    return kernel_->run(execution);
  }

 private:
  bool check(const jaxsplice_meaning& meaning, const Array& array, Error& error) const {
    size_t known = 1;
    for (const char* c = meaning.enumerators; *c != '\0'; ++c) known += *c == ',' ? 1 : 0;
    for (size_t i = 0, count = array.bytes() / dtype_size(array.dtype); i < count; ++i) {
      const int64_t value = integer_at(array, i);
      bool is_known = false;
      for (size_t k = 0; k < known; ++k) is_known |= meaning.values[k] == value;
      if (is_known) continue;
      return error.fail("kernel '", call_.name, "' got ", value, " for an enum that has only ",
                        meaning.enumerators, ". Pass the number of one of those");
    }
    return true;
  }

  KernelCall call_;
  const Thunk* kernel_;
};

bool suits(const jaxsplice_param& param, const Operand& operand, bool is_attribute) {
  const bool writes = param.kind == JAXSPLICE_PARAM_OUT || param.kind == JAXSPLICE_PARAM_INOUT;
  const Array& type = operand.fixed;
  if (type.dtype != param.dtype || type.rank < param.rank || operand.written != writes)
    return false;
  const bool is_text = param.kind == JAXSPLICE_PARAM_STRING || param.kind == JAXSPLICE_PARAM_STATE;
  if (!is_attribute) return !is_text;
  if (operand.buffer != format::kNone || type.rank != param.rank) return false;
  return !is_text ||
         (type.bytes() > 0 && static_cast<const char*>(type.data)[type.bytes() - 1] == '\0');
}

// Marks the operands that a dense loop overwrites. False if slices overlap in any other way.
bool find_overwritten(KernelCall& call) {
  for (uint32_t w = 0; w < call.num_arrays; ++w) {
    const Operand& result = call.operands[w];
    for (uint32_t i = 0; result.written && i < call.num_arrays; ++i) {
      const Operand& other = call.operands[i];
      if (i == w || other.buffer != result.buffer) continue;
      if (result.whole) return false;
      if (other.bytes == 0 || result.bytes == 0 || other.offset >= result.offset + result.bytes ||
          result.offset >= other.offset + other.bytes) {
        continue;
      }
      if (other.written || !(call.overload->flags & JAXSPLICE_OVERLOAD_DENSE) ||
          other.offset != result.offset || other.bytes != result.bytes ||
          !other.fixed.has_shape(result.fixed.dims, result.fixed.rank)) {
        return false;
      }
      call.overwritten |= uint64_t{1} << i;
    }
  }
  return true;
}

// Puts each state's object in the place of its name.
bool find_states(const ThunkSource& source, KernelCall& call) {
  Operand* operands = nullptr;
  for (uint32_t i = call.num_arrays; i < source.operands.count; ++i) {
    if (call.overload->params[i].kind != JAXSPLICE_PARAM_STATE) continue;
    if (operands == nullptr) {
      const size_t bytes = source.operands.count * sizeof(Operand);
      operands = static_cast<Operand*>(source.linker.allocate(bytes));
      if (operands == nullptr) return source.error.fail("out of memory while lowering the module");
      __builtin_memcpy(operands, call.operands, bytes);
      call.operands = operands;
    }
    void*& data = operands[i].fixed.data;
    data = source.linker.find_state(static_cast<const char*>(data), source.error);
    if (data == nullptr) return false;
  }
  return true;
}

// False if fixed shapes do not fit each other.
bool make_plan(const ThunkSource& source, const KernelCall& call, Plan& plan) {
  Operand placed[JAXSPLICE_MAX_PARAMS];
  for (uint32_t i = 0; i < source.operands.count; ++i) {
    if (source.operands[i].whole) return true;
    placed[i] = source.operands[i];
    placed[i].buffer = format::kNone;
  }
  KernelCall trial = call;
  trial.operands = placed;
  Batch batch(trial);
  if (!batch.plan(nullptr, source.error)) return false;
  if (!batch.is_plain() || batch.size() == 0) return true;
  const size_t bytes = source.operands.count * sizeof(jaxsplice_arg);
  if (void* args = source.linker.allocate(bytes)) {
    plan = {static_cast<jaxsplice_arg*>(__builtin_memcpy(args, batch.args(), bytes)), batch.size()};
  }
  return true;
}

}  // namespace

const jaxsplice_kernel* find_kernel(const ThunkSource& source) {
  const Module& module = source.module;
  if (source.record.target >= module.images.count) {
    source.refuse("names no image");
    return nullptr;
  }
  const jaxsplice_library* library =
      source.linker.find_image(module, module.images[source.record.target], source.error);
  if (library == nullptr) return nullptr;
  const Text name = module.text(source.record.payload);
  for (const jaxsplice_kernel_list* node = library->kernels; node; node = node->next) {
    if (name.equals(node->kernel->name)) return node->kernel;
  }
  source.refuse("calls '", name, "', which its image lacks");
  return nullptr;
}

bool find_kernel_call(const ThunkSource& source, KernelCall& call) {
  const jaxsplice_kernel* kernel = find_kernel(source);
  if (kernel == nullptr) return false;
  const char* const name = kernel->name;
  if (source.record.entry >= kernel->num_overloads) {
    return source.refuse("calls an overload of '", name, "', which its image lacks");
  }
  const jaxsplice_overload& overload = kernel->overloads[source.record.entry];
  if (source.operands.count != overload.num_params || overload.num_params > JAXSPLICE_MAX_PARAMS ||
      kernel->num_attributes > overload.num_params) {
    return source.refuse("passes '", name, "' the wrong number of slices");
  }
  call = {kernel->name,         &overload,
          source.operands.data, overload.num_params - kernel->num_attributes,
          format::kNone,        0};
  for (uint32_t i = 0; i < overload.num_params; ++i) {
    if (!suits(overload.params[i], source.operands[i], i >= call.num_arrays)) {
      return source.refuse("passes '", name, "' a slice that does not suit parameter ", i);
    }
    if (source.operands[i].written) call.result = i;
  }
  if (call.result == format::kNone || overload.flags & JAXSPLICE_OVERLOAD_MAKER) {
    return source.refuse("calls '", name, "' with no result");
  }
  if (!fits_signature(kernel->signature, call)) {
    return source.refuse("passes '", name, "' slices that do not fit ", kernel->signature);
  }
  if (!find_overwritten(call)) return source.refuse("passes '", name, "' slices that overlap");
  call.kernel = kernel;
  call.serial = source.record.reserved & format::kThunkSerial;
  return find_states(source, call);
}

const Thunk* lower_kernel(const ThunkSource& source) {
  KernelCall call;
  if (!find_kernel_call(source, call)) return nullptr;
  Plan plan = {};
  if (!make_plan(source, call, plan)) return nullptr;
  const Thunk* kernel =
      call.serial ? source.make<SerialKernelThunk>(call) : source.make<KernelThunk>(call, plan);
  for (uint32_t param = 0; kernel != nullptr && param < call.num_arrays; ++param) {
    if (enum_operand(call, param)) return source.make<EnumCheckThunk>(call, kernel);
  }
  return kernel;
}

}  // namespace jaxsplice::runtime

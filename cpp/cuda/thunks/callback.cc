#include "cuda/thunks.h"
#include "host/loaded_module.h"

namespace jaxsplice::cuda {
namespace {

// A call of a host function on copies of its arrays, which share one block of pinned memory.
class StagedCall final : public Backlog::Call {
 public:
  StagedCall(host::FunctionPointer function, Device& device)
      : function_(std::move(function)), device_(device) {}

  ~StagedCall() override {
    if (is_promised_) function_->withdraw();
  }

  // For a call that nothing waits for.
  void promise() { is_promised_ = function_->promise(); }

  static size_t bytes_for(Table<Operand> operands, const Execution& execution) {
    size_t size = 0;
    for (const Operand& operand : operands) size += padded(operand.bytes_in(execution));
    return size;
  }

  // Starts copying the arguments, and records when that will have ended.
  bool fetch(Table<Operand> operands, Execution& execution) {
    size_t rank = 0;
    for (const Operand& operand : operands) rank += operand.in(execution).rank;
    if (!(memory_ = device_.pinned(bytes_for(operands, execution), execution.error))) return false;
    bytes = memory_->bytes;
    dims_.reserve(rank);
    const Stream stream = StreamExecutor::of(execution).stream();
    char* next = memory_->data;
    for (const Operand& operand : operands) {
      const Array array = operand.in(execution);
      const int64_t* dims = dims_.data() + dims_.size();
      dims_.insert(dims_.end(), array.dims, array.dims + array.rank);
      copies_.push_back({{next, dims, array.rank, array.dtype},
                         format::kNone,
                         operand.repeated_axes,
                         0,
                         array.bytes(),
                         false,
                         operand.written});
      num_arguments_ += !operand.written;
      if (!operand.written && array.bytes() != 0 &&
          !driver().cuMemcpyDtoHAsync_v2(execution.error, next, address(array.data), array.bytes(),
                                         stream)) {
        return false;
      }
      next += padded(array.bytes());
    }
    return driver().cuEventRecord(execution.error, memory_->event, stream);
  }

  // The one synchronisation is here. It also keeps the call after the work before it.
  bool run(runtime::Error& error) override {
    StreamExecutor executor(device_, nullptr);
    Execution execution = {nullptr, executor, error};
    return driver().cuCtxSetCurrent(error, device_.context) &&
           driver().cuEventSynchronize(error, memory_->event) &&
           function_->call(copies_.data(), num_arguments_,
                           static_cast<uint32_t>(copies_.size()) - num_arguments_, execution);
  }

  bool store(Table<Operand> operands, Execution& execution) const {
    // The function may have used another GPU on this thread.
    if (!driver().cuCtxSetCurrent(execution.error, device_.context)) return false;
    for (uint32_t i = num_arguments_; i < operands.count; ++i) {
      const auto offset = static_cast<size_t>(copies_[i].address(execution) - memory_->data);
      if (!StreamExecutor::of(execution).store(operands[i].in(execution), *memory_, offset,
                                               execution.error)) {
        return false;
      }
    }
    return true;
  }

 private:
  static size_t padded(size_t size) { return (size + 63) / 64 * 64; }

  host::FunctionPointer function_;
  Device& device_;
  Device::Loan<Pinned> memory_;
  std::vector<int64_t> dims_;
  std::vector<Operand> copies_;
  uint32_t num_arguments_ = 0;
  bool is_promised_ = false;
};

class CallbackThunk final : public GpuThunk {
 public:
  CallbackThunk(const host::FunctionPointer* function, Table<Operand> operands, uint32_t flags)
      : function_(function), operands_(operands), flags_(flags) {
    for (const Operand& operand : operands) num_arguments_ += !operand.written;
  }

  bool load(Execution& execution) const override {
    return flags_ & format::kCallbackOnDevice ||
           StreamExecutor::of(execution).device.reserve(StagedCall::bytes_for(operands_, execution),
                                                        execution.error);
  }

  bool run(Execution& execution) const override {
    Device& device = StreamExecutor::of(execution).device;
    if (flags_ & format::kCallbackOnDevice) {
      if (flags_ & format::kCallbackHasEffect) device.backlog.drain();
      return (*function_)
                 ->call(operands_.data, num_arguments_, operands_.count - num_arguments_,
                        execution) &&
             driver().cuCtxSetCurrent(execution.error, device.context);
    }
    auto call = std::make_unique<StagedCall>(*function_, device);
    if (!call->fetch(operands_, execution)) return false;
    if ((flags_ & format::kCallbackDetached) && num_arguments_ == operands_.count) {
      call->promise();
      device.backlog.add(std::move(call));
      return true;
    }
    if (flags_ & format::kCallbackHasEffect) device.backlog.drain();
    return call->run(execution.error) && call->store(operands_, execution);
  }

 private:
  const host::FunctionPointer* function_;
  Table<Operand> operands_;
  uint32_t flags_, num_arguments_ = 0;
};

}  // namespace

const Thunk* lower_callback(const ThunkSource& source) {
  const format::Callback& callback = source.module.callbacks[source.record.target];
  if (callback.kind == format::CallbackKind::kHandler)
    return source.refuse("calls a CPU's handler");
  const auto& module = static_cast<const host::LoadedModule&>(source.linker);
  return make_gpu_thunk<CallbackThunk>(source, &module.function(source.record.target),
                                       source.operands, callback.flags);
}

}  // namespace jaxsplice::cuda

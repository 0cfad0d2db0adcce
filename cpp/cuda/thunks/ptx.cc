#include <cstring>

#include "cuda/thunks.h"
#include "host/images.h"

namespace jaxsplice::cuda {
namespace {

constexpr uint32_t kMaxParameters = 512;  // addresses, in the 4 KiB that every GPU allows

class PtxThunk final : public GpuThunk {
 public:
  PtxThunk(const format::Image* image, const char* code, runtime::Text payload,
           Table<Operand> operands)
      : image_(image),
        code_(code),
        name_{payload.data + sizeof launch_, payload.size - sizeof launch_},
        operands_(operands) {
    std::memcpy(&launch_, payload.data, sizeof launch_);
  }

  bool load(Execution& execution) const override {
    return find(StreamExecutor::of(execution).device, execution.error) != nullptr;
  }

  bool run(Execution& execution) const override {
    StreamExecutor& executor = StreamExecutor::of(execution);
    CUfunc_st* function = find(executor.device, execution.error);
    Address addresses[kMaxParameters];
    void* parameters[kMaxParameters];
    for (uint32_t i = 0; i < operands_.count; ++i) {
      addresses[i] = address(operands_[i].address(execution));
      parameters[i] = &addresses[i];
    }
    const auto& [grid, block, shared_bytes] = launch_;
    return function != nullptr &&
           driver().cuLaunchKernel(execution.error, function, grid[0], grid[1], grid[2], block[0],
                                   block[1], block[2], shared_bytes, executor.stream(), parameters,
                                   nullptr);
  }

 private:
  static constexpr int kRemembered = 16;

  CUfunc_st* find(Device& device, runtime::Error& error) const {
    auto* slot = device.ordinal < kRemembered ? &functions_[device.ordinal] : nullptr;
    if (CUfunc_st* known = slot ? slot->load() : nullptr) return known;
    CUfunc_st* function = device.function({image_->digest, std::end(image_->digest)}, code_,
                                          {name_.data, name_.size}, launch_.shared_bytes, error);
    if (slot != nullptr) *slot = function;
    return function;
  }

  const format::Image* image_;
  const char* code_;
  format::PtxLaunch launch_;
  runtime::Text name_;
  Table<Operand> operands_;
  mutable std::atomic<CUfunc_st*> functions_[kRemembered] = {};  // by device
};

}  // namespace

const Thunk* lower_ptx(const ThunkSource& source) {
  const runtime::Module& module = source.module;
  const runtime::Text payload = module.text(source.record.payload);
  if (source.record.target >= module.images.count || payload.size <= sizeof(format::PtxLaunch) ||
      source.operands.count > kMaxParameters || source.children.count != 0) {
    return source.refuse("is a PTX launch, so it needs an image, a grid and a name");
  }
  const format::Image& image = module.images[source.record.target];
  const char* code = host::find_ptx({image.digest, std::end(image.digest)});
  if (code == nullptr) {
    source.error.fail(
        "the module holds PTX that this process has not traced or loaded, so it is not trusted. "
        "Use jaxsplice.export");
    return nullptr;
  }
  return make_gpu_thunk<PtxThunk>(source, &image, code, payload, source.operands);
}

}  // namespace jaxsplice::cuda

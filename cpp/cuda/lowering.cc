#include "cuda/thunks.h"

namespace jaxsplice::cuda {
namespace {

using format::ThunkKind;

struct ThunkType {
  ThunkKind kind;
  bool capturable;
  const Thunk* (*lower)(const ThunkSource&);
};

constexpr ThunkType kThunkTypes[] = {
    {ThunkKind::kSequence, true, runtime::lower_sequence},
    {ThunkKind::kKernel, true, cuda::lower_kernel},
    {ThunkKind::kPtx, true, cuda::lower_ptx},
    {ThunkKind::kCopy, true, cuda::lower_copy},
    {ThunkKind::kFill, true, cuda::lower_fill},
    {ThunkKind::kOverlap, true, cuda::lower_overlap},
    {ThunkKind::kCallback, false, cuda::lower_callback},
    {ThunkKind::kSwitch, false, cuda::lower_switch},
    {ThunkKind::kWhile, false, cuda::lower_while},
    {ThunkKind::kTry, false, cuda::lower_try},
    {ThunkKind::kRaise, false, cuda::lower_raise},
};

const ThunkType* type_of(ThunkKind kind) {
  for (const ThunkType& type : kThunkTypes) {
    if (type.kind == kind) return &type;
  }
  return nullptr;
}

}  // namespace

const Thunk* lower(const ThunkSource& source) {
  const ThunkKind kind = source.record.kind;
  if (kind == ThunkKind::kRoutine) return source.refuse("is code for the CPU");
  if (kind != ThunkKind::kPtx && runtime::lower_thunk(source) == nullptr) return nullptr;
  for (const Operand& operand : source.operands) {
    if (operand.buffer == format::kNone && kind != ThunkKind::kKernel) {
      return source.refuse("uses a constant, which is not in the GPU's memory");
    }
  }
  return type_of(kind)->lower(source);
}

bool load(const host::LoadedModule& module, Execution& execution) {
  const int ordinal = StreamExecutor::of(execution).device.ordinal;
  const uint64_t bit = ordinal < 64 ? uint64_t{1} << ordinal : 0;
  if (module.loaded_on & bit) return true;
  for (const Thunk* thunk : module.to_load) {
    if (!static_cast<const GpuThunk*>(thunk)->load(execution)) return false;
  }
  module.loaded_on |= bit;
  return true;
}

bool is_capturable(const runtime::Module& module) {
  for (const format::Thunk& thunk : module.thunks) {
    if (!type_of(thunk.kind)->capturable) return false;
  }
  return true;
}

}  // namespace jaxsplice::cuda

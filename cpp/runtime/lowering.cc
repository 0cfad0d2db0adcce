#include "runtime/program.h"

namespace jaxsplice::runtime {
namespace {

struct ThunkType {
  format::ThunkKind kind;
  bool has_children;
  const Thunk* (*lower)(const ThunkSource&);
};

constexpr ThunkType kThunkTypes[] = {
    {format::ThunkKind::kSequence, true, lower_sequence},
    {format::ThunkKind::kKernel, false, lower_kernel},
    {format::ThunkKind::kCallback, false, lower_callback},
    {format::ThunkKind::kCopy, false, lower_copy},
    {format::ThunkKind::kFill, false, lower_fill},
    {format::ThunkKind::kTry, true, lower_try},
    {format::ThunkKind::kRaise, false, lower_raise},
    {format::ThunkKind::kSwitch, true, lower_switch},
    {format::ThunkKind::kWhile, true, lower_while},
    {format::ThunkKind::kOverlap, true, lower_overlap},
    {format::ThunkKind::kRoutine, true, lower_routine},
};

bool is_fixed(const format::Buffer& buffer, Table<int64_t> dims) {
  bool fixed = !(buffer.flags & format::kBufferBatched);
  for (int64_t dim : dims) fixed &= dim >= 0;
  return fixed;
}

Operand resolve(const Module& module, const format::Slice& slice) {
  const bool written = slice.flags & format::kSliceWritten;
  const auto offset = static_cast<size_t>(slice.offset);
  if (slice.flags & format::kSlicePassed) {
    const Array type = {nullptr, module.words[slice.dims].data, slice.dims.count, slice.dtype};
    return {type, slice.buffer, slice.repeated_axes, offset, type.bytes(), false, written};
  }
  const format::Buffer& buffer = module.buffers[slice.buffer];
  const bool whole = slice.flags & format::kSliceWhole;
  const Table<int64_t> dims = module.words[whole ? buffer.dims : slice.dims];
  Operand operand = {{nullptr, dims.data, dims.count, slice.dtype},
                     slice.buffer,
                     slice.repeated_axes,
                     offset,
                     0,
                     whole && !is_fixed(buffer, dims),
                     written};
  if (!operand.whole) operand.bytes = operand.fixed.bytes();
  if (buffer.role == format::Role::kConstant) {
    operand.fixed.data = const_cast<char*>(module.text(buffer.data).data) + operand.offset;
    operand.buffer = format::kNone;
  }
  return operand;
}

// A thunk that has been made. Its parent takes it, so that no thunk has two.
struct Node {
  const Thunk* thunk;
  uint32_t depth;
  uint32_t memory;  // that it uses, apart from what its routines pass on
};

constexpr uint32_t kOfTheCall = 1, kPassed = 2;

uint32_t memory_of(const ThunkSource& source) {
  uint32_t memory = 0;
  for (uint32_t k = 0; k < source.operands.count; ++k) {
    const format::Slice& slice = source.module.slices[source.record.slices.first + k];
    if (source.operands[k].buffer == format::kNone) continue;
    memory |= slice.flags & format::kSlicePassed ? kPassed : kOfTheCall;
  }
  return memory;
}

template <class T>
T* allocate(Linker& linker, uint32_t count) {
  return static_cast<T*>(linker.allocate(sizeof(T) * (count + 1)));
}

}  // namespace

const Thunk* lower_thunk(const ThunkSource& source) {
  for (const ThunkType& type : kThunkTypes) {
    if (type.kind != source.record.kind) continue;
    if (!type.has_children && source.children.count != 0) return source.refuse("has children");
    return type.lower(source);
  }
  if (source.record.kind == format::ThunkKind::kPtx) {
    source.error.fail("the module launches PTX, which runs only on a CUDA GPU");
    return nullptr;
  }
  return source.refuse("is of the unknown kind ", static_cast<uint32_t>(source.record.kind));
}

const Thunk* lower(const Module& module, Linker& linker, Error& error) {
  const uint32_t count = module.thunks.count;
  auto* operands = allocate<Operand>(linker, module.slices.count);
  auto* nodes = allocate<Node>(linker, count);
  auto* children = allocate<const Thunk*>(linker, count);
  if (operands == nullptr || nodes == nullptr || children == nullptr) {
    error.fail("out of memory while lowering the module");
    return nullptr;
  }
  for (uint32_t i = 0; i < module.slices.count; ++i)
    operands[i] = resolve(module, module.slices[i]);

  uint32_t adopted = 0;
  for (uint32_t i = 0; i < count; ++i) {
    const format::Thunk& record = module.thunks[i];
    const ThunkSource source = {module,
                                record,
                                {operands + record.slices.first, record.slices.count},
                                {children + adopted, record.children.count},
                                linker,
                                error};
    uint32_t depth = 1, memory = memory_of(source);
    for (int64_t child : module.words[record.children]) {
      if (child < 0 || child >= i || nodes[child].thunk == nullptr) {
        return source.refuse("has a child that is missing or has another parent");
      }
      children[adopted++] = nodes[child].thunk;
      nodes[child].thunk = nullptr;
      if (nodes[child].depth >= depth) depth = nodes[child].depth + 1;
      if (record.kind != format::ThunkKind::kRoutine) {
        memory |= nodes[child].memory;
      } else if (nodes[child].memory & kOfTheCall) {
        return source.refuse("is a routine, but has a child whose slices are not passed");
      }
    }
    if (depth > format::kMaxDepth) {
      error.fail("thunks are nested over ", format::kMaxDepth, " deep. Flatten the program");
      return nullptr;
    }
    nodes[i] = {linker.lower(source), depth, memory};
    if (nodes[i].thunk == nullptr) return nullptr;
  }
  if (adopted != count - 1) {
    damaged(error, "some thunks have no parent");
    return nullptr;
  }
  if (nodes[count - 1].memory & kPassed) {
    damaged(error, "a slice is passed, but by no routine");
    return nullptr;
  }
  return nodes[count - 1].thunk;
}

}  // namespace jaxsplice::runtime

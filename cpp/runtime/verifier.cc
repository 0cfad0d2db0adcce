#include "runtime/dtype.h"
#include "runtime/module.h"

namespace jaxsplice::runtime {
namespace {

using format::Role;

// The size of an array, or -1 if a dimension is a variable or the size overflows.
int64_t fixed_bytes(uint32_t dtype, Table<int64_t> dims) {
  int64_t bytes = dtype_size(dtype);
  for (int64_t dim : dims) {
    if (dim < 0 || __builtin_mul_overflow(bytes, dim, &bytes)) return -1;
  }
  return bytes;
}

int64_t fixed_bytes(const Module& module, const format::Buffer& buffer) {
  if (buffer.flags & format::kBufferBatched) return -1;
  return fixed_bytes(buffer.dtype, module.words[buffer.dims]);
}

// Each of these returns what is wrong with a record, or null.

const char* check_type(const Module& module, uint32_t dtype, format::Range dims) {
  if (dtype_size(dtype) == 0) return "has an unknown dtype";
  if (dims.count > format::kMaxRank) return "has more than 32 dimensions";
  if (!module.words.holds(dims)) return "has its dimensions out of range";
  int64_t room = dtype_size(dtype);
  for (int64_t dim : module.words[dims]) {
    if (dim < -int64_t{format::kMaxVariables}) return "has a dimension variable out of range";
    if (dim > 0 && __builtin_mul_overflow(room, dim, &room)) return "is too large";
  }
  return nullptr;
}

const char* check_buffer(const Module& module, const format::Buffer& buffer) {
  if (buffer.role > Role::kConstant) return "has an unknown role";
  if (&buffer != module.buffers.data && (&buffer - 1)->role > buffer.role) return "is out of order";
  if (buffer.flags & ~format::kBufferBatched) return "has unknown flags";
  if (const char* fault = check_type(module, buffer.dtype, buffer.dims)) return fault;
  if (buffer.role == Role::kAliased) {
    if (buffer.alias >= module.buffers.count || module.buffers[buffer.alias].role != Role::kOperand)
      return "aliases no operand";
  } else if (buffer.alias != format::kNone) {
    return "has an alias that its role forbids";
  }
  if (buffer.role != Role::kConstant) return buffer.data.count == 0 ? nullptr : "has stray data";
  if (!module.bytes.holds(buffer.data) || buffer.data.first % kModuleAlignment != 0) {
    return "has its data out of place";
  }
  return fixed_bytes(module, buffer) == buffer.data.count ? nullptr : "has data of the wrong size";
}

const char* check_passed_slice(const Module& module, const format::Slice& slice) {
  if (slice.buffer >= format::kMaxRoutineArrays) return "names no passed array";
  if (slice.flags & ~(format::kSlicePassed | format::kSliceWritten)) return "has unknown flags";
  if (const char* fault = check_type(module, slice.dtype, slice.dims)) return fault;
  if (fixed_bytes(slice.dtype, module.words[slice.dims]) < 0) return "has no fixed size";
  return slice.offset % dtype_size(slice.dtype) == 0 ? nullptr : "is misaligned";
}

const char* check_slice(const Module& module, const format::Slice& slice) {
  if (slice.flags & format::kSlicePassed) return check_passed_slice(module, slice);
  if (slice.buffer >= module.buffers.count) return "names no buffer";
  if (slice.flags & ~(format::kSliceWhole | format::kSliceWritten)) return "has unknown flags";
  const format::Buffer& buffer = module.buffers[slice.buffer];
  if (slice.flags & format::kSliceWritten) {
    if (buffer.role == Role::kOperand || buffer.role == Role::kConstant) {
      return "writes a read-only buffer";
    }
    if (slice.repeated_axes != 0) return "is written, but has repeated axes";
  }
  if (slice.flags & format::kSliceWhole) {
    const bool same = slice.dtype == buffer.dtype && slice.dims.count == 0 && slice.offset == 0;
    return same ? nullptr : "is whole, but differs from its buffer";
  }
  if (const char* fault = check_type(module, slice.dtype, slice.dims)) return fault;
  const int64_t room = fixed_bytes(module, buffer);
  const int64_t bytes = fixed_bytes(slice.dtype, module.words[slice.dims]);
  if (room < 0 || bytes < 0) return "is partial, but has no fixed size";
  if (bytes > room || slice.offset > static_cast<uint64_t>(room - bytes)) {
    return "reaches past the end of its buffer";
  }
  return slice.offset % dtype_size(slice.dtype) == 0 ? nullptr : "is misaligned";
}

const char* check_thunk(const Module& module, const format::Thunk& thunk) {
  const auto index = &thunk - module.thunks.data;
  const format::Range before = index == 0 ? format::Range{} : (&thunk - 1)->slices;
  if (!module.slices.holds(thunk.slices) || thunk.slices.first != before.first + before.count) {
    return "has its slices out of place";
  }
  if (!module.bytes.holds(thunk.payload)) return "has its payload out of range";
  if (!module.words.holds(thunk.children)) return "has its children out of range";
  return nullptr;
}

const char* check_image(const Module& module, const format::Image& image) {
  const bool held = module.bytes.holds(image.triple) && module.bytes.holds(image.features) &&
                    module.bytes.holds(image.data);
  return held ? nullptr : "has bytes out of range";
}

const char* check_callback(const Module& module, const format::Callback& callback) {
  if (callback.kind < format::CallbackKind::kLive || callback.kind > format::CallbackKind::kChannel)
    return "is of an unknown kind";
  if (callback.flags &
      ~(format::kCallbackHasEffect | format::kCallbackDetached | format::kCallbackOnDevice))
    return "has unknown flags";
  const bool held = module.bytes.holds(callback.key) && module.bytes.holds(callback.data);
  return held ? nullptr : "has bytes out of range";
}

template <class T>
bool check_all(const Module& module, Table<T> table, const char* noun,
               const char* (*check)(const Module&, const T&), Error& error) {
  for (uint32_t i = 0; i < table.count; ++i) {
    if (const char* fault = check(module, table[i])) return damaged(error, noun, i, " ", fault);
  }
  return true;
}

}  // namespace

bool verify(const Module& module, Error& error) {
  if (module.thunks.count == 0) return damaged(error, "it has no thunks");
  return check_all(module, module.buffers, "buffer ", check_buffer, error) &&
         check_all(module, module.slices, "slice ", check_slice, error) &&
         check_all(module, module.thunks, "thunk ", check_thunk, error) &&
         check_all(module, module.images, "image ", check_image, error) &&
         check_all(module, module.callbacks, "callback ", check_callback, error);
}

}  // namespace jaxsplice::runtime

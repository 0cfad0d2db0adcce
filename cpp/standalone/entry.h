// What the generated entry point of a standalone library calls. Like the runtime, it is
// freestanding.
#ifndef JAXSPLICE_STANDALONE_ENTRY_H_
#define JAXSPLICE_STANDALONE_ENTRY_H_

#include "runtime/program.h"

namespace jaxsplice::standalone {

// A workspace is a message, padding, the table of arrays, scratch, and then the kernels' heap.
inline constexpr size_t kMessageBytes = 512;
inline constexpr size_t kAlignment = 128;  // of an HVX vector

constexpr size_t aligned(size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

constexpr size_t workspace_bytes(size_t arrays, size_t scratch, size_t heap) {
  return kMessageBytes + kAlignment + aligned(arrays * sizeof(runtime::Array)) + aligned(scratch) +
         heap;
}

// Room for the lowered form of a module.
constexpr size_t arena_bytes(size_t thunks, size_t slices) {
  return (thunks + 2) * 160 + (slices + 1) * (sizeof(runtime::Operand) + sizeof(jaxsplice_arg));
}

// The first call lowers the module into this. It starts as zeros, and needs no constructor.
struct State {
  runtime::Program program;
  uint32_t stage = 0;  // atomic
};

struct Library {
  const char* module;
  size_t module_bytes;
  // Each image of the module holds only a uint32: its index here.
  const jaxsplice_library* images;
  size_t heap_bytes;
  char* arena;
  size_t arena_bytes;
  State* state;
};

// `data` has the address of each operand and output. Returns 0, or 1 with a message at the start of
// the workspace. Calls may overlap if their workspaces do not.
int run(const Library& library, void* workspace, const void* const* data);

// Leaves a message in the workspace, and returns 1.
int fail(void* workspace, const char* message);

}  // namespace jaxsplice::standalone

#endif  // JAXSPLICE_STANDALONE_ENTRY_H_

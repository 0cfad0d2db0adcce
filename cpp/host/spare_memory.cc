#include "host/spare_memory.h"

#include <cstdint>
#include <cstdlib>

namespace jaxsplice::host {
namespace {

constexpr size_t kProcessLimit = size_t{256} << 20;
// malloc keeps smaller blocks itself, for each thread.
constexpr size_t kMinKept = size_t{64} << 10;

}  // namespace

// Stands before its memory.
struct alignas(64) SpareMemory::Block {
  size_t bytes;
  Block* next;
};

SpareMemory& SpareMemory::of_process() {
  // Never destroyed, because a kernel may still be running at exit.
  static SpareMemory& memory = *new SpareMemory(kProcessLimit);
  return memory;
}

void* SpareMemory::allocate(size_t bytes) {
  if (bytes > SIZE_MAX - 2 * sizeof(Block)) return nullptr;
  bytes = (bytes + alignof(Block) - 1) / alignof(Block) * alignof(Block);
  Block* block = bytes < kMinKept ? nullptr : take(bytes);
  if (block == nullptr) {
    block = static_cast<Block*>(std::aligned_alloc(alignof(Block), sizeof(Block) + bytes));
    if (block == nullptr) return nullptr;
    *block = {bytes, nullptr};
  }
  return block + 1;
}

void SpareMemory::release(void* memory) {
  Block* const block = static_cast<Block*>(memory) - 1;
  if (block->bytes < kMinKept || block->bytes > limit_) return std::free(block);
  const std::lock_guard lock(mutex_);
  block->next = kept_;
  kept_ = block;
  trim(limit_);
}

size_t SpareMemory::kept_bytes() {
  const std::lock_guard lock(mutex_);
  size_t total = 0;
  for (const Block* block = kept_; block != nullptr; block = block->next) total += block->bytes;
  return total;
}

// The smallest kept block that is large enough, unless more than half of it would be wasted.
SpareMemory::Block* SpareMemory::take(size_t bytes) {
  const std::lock_guard lock(mutex_);
  Block** best = nullptr;
  for (Block** link = &kept_; *link != nullptr; link = &(*link)->next) {
    const size_t size = (*link)->bytes;
    if (size < bytes || size / 2 > bytes) continue;
    if (best == nullptr || size < (*best)->bytes) best = link;
  }
  if (best == nullptr) return nullptr;
  Block* const block = *best;
  *best = block->next;
  return block;
}

// Keeps the most recent blocks that fit.
void SpareMemory::trim(size_t limit) {
  for (Block** link = &kept_; *link != nullptr;) {
    Block* const block = *link;
    if (block->bytes <= limit) {
      limit -= block->bytes;
      link = &block->next;
    } else {
      *link = block->next;
      std::free(block);
    }
  }
}

}  // namespace jaxsplice::host

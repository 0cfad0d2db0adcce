#include "host/fortran_memory.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "host/landing.h"
#include "jaxsplice/detail/fortran_allocations.h"

namespace jaxsplice::host {
namespace {

using detail::FortranAllocations;

struct Block {
  size_t bytes;
  const FortranAllocations* library;
  uint64_t call;  // 0 if it was made outside any
};

// Blocks are spread over many of these by their address, so that threads seldom meet.
struct alignas(64) Shard {
  void lock() {
    while (is_locked.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_locked.store(false, std::memory_order_release); }

  std::atomic<bool> is_locked{false};
  std::unordered_map<void*, Block> blocks;
};
constexpr int kShardBits = 10;

// Leaked, because XLA's threads may outlive static destructors.
std::array<Shard, 1 << kShardBits>& shards() {
  static auto* instance = new std::array<Shard, 1 << kShardBits>;
  return *instance;
}

Shard& shard_of(void* address) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  return shards()[reinterpret_cast<uintptr_t>(address) * kGoldenRatio >> (64 - kShardBits)];
}

void on_allocated(const FortranAllocations* library, void* address, size_t bytes) {
  Landing* const landing = Landing::current();
  Shard& shard = shard_of(address);
  const std::lock_guard lock(shard);
  shard.blocks[address] = {bytes, library, landing ? landing->number() : 0};
}

void on_freeing(void* address) {
  Shard& shard = shard_of(address);
  const std::lock_guard lock(shard);
  shard.blocks.erase(address);
}

using Sizes = std::map<void*, size_t>;

// Removes from `unseen` each block whose address is in one of `places`, or in a block so removed.
__attribute__((no_sanitize("address", "thread"))) void remove_reachable(
    std::vector<std::string_view> places, Sizes& unseen) {
  while (!places.empty() && !unseen.empty()) {
    const auto start = reinterpret_cast<uintptr_t>(places.back().data());
    const uintptr_t end = start + places.back().size();
    places.pop_back();
    const void *const lowest = unseen.begin()->first, *const highest = unseen.rbegin()->first;
    constexpr size_t kWord = sizeof(void*);
    for (uintptr_t word = (start + kWord - 1) & -kWord; word + kWord <= end; word += kWord) {
      void* const value = *reinterpret_cast<void* volatile*>(word);
      if (value < lowest || value > highest) continue;
      if (const auto block = unseen.extract(value)) {
        places.emplace_back(static_cast<const char*>(value), block.mapped());
      }
    }
  }
}

// Returns any library that has a block from this call, or null.
const FortranAllocations* library_of(uint64_t call) {
  for (Shard& shard : shards()) {
    const std::lock_guard lock(shard);
    for (const auto& [address, block] : shard.blocks) {
      if (block.call == call) return block.library;
    }
  }
  return nullptr;
}

}  // namespace

void watch_fortran_memory(const SharedLibrary& library) {
  auto* const reports =
      static_cast<FortranAllocations*>(library.find(JAXSPLICE_FORTRAN_ALLOCATIONS));
  if (library.holds(reports)) *reports = {on_allocated, on_freeing};
}

void free_abandoned_blocks(uint64_t call) {
  const FortranAllocations* const reports = library_of(call);
  const auto library = reports ? SharedLibrary::holding(reports) : std::nullopt;
  if (!library) return;
  std::vector<std::string_view> lasting = library->variables();
  Sizes abandoned;
  // No block can be freed while it is being read.
  std::vector<std::unique_lock<Shard>> locks(shards().begin(), shards().end());
  for (const Shard& shard : shards()) {
    for (const auto& [address, block] : shard.blocks) {
      if (block.library != reports) continue;
      if (block.call == call) {
        abandoned.emplace(address, block.bytes);
      } else {
        lasting.emplace_back(static_cast<const char*>(address), block.bytes);
      }
    }
  }
  remove_reachable(std::move(lasting), abandoned);
  for (const auto& [address, bytes] : abandoned) {
    shard_of(address).blocks.erase(address);
    std::free(address);
  }
}

}  // namespace jaxsplice::host

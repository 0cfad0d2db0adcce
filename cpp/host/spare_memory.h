// Memory for kernels' scratch. malloc hands large blocks back to the system, and faulting their
// pages in again can take longer than the kernel does, so this keeps some for the next call.
#ifndef JAXSPLICE_HOST_SPARE_MEMORY_H_
#define JAXSPLICE_HOST_SPARE_MEMORY_H_

#include <cstddef>
#include <mutex>

namespace jaxsplice::host {

class SpareMemory {
 public:
  // It keeps at most `limit` bytes that are not in use.
  explicit SpareMemory(size_t limit) : limit_(limit) {}
  SpareMemory(const SpareMemory&) = delete;
  SpareMemory& operator=(const SpareMemory&) = delete;
  ~SpareMemory() { trim(0); }

  // The one that all kernels share.
  static SpareMemory& of_process();

  // Aligned to 64 bytes, or null.
  void* allocate(size_t bytes);
  void release(void* memory);

  size_t kept_bytes();

 private:
  struct Block;

  Block* take(size_t bytes);
  void trim(size_t limit);

  const size_t limit_;
  std::mutex mutex_;
  Block* kept_ = nullptr;  // the last to be released comes first
};

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_SPARE_MEMORY_H_

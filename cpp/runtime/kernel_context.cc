#include "runtime/kernel_context.h"

namespace jaxsplice::runtime {

// Stands before the scratch memory that it describes.
struct alignas(64) KernelContext::Block {
  Block* next;
  size_t bytes;
  bool in_use;
};

void KernelContext::on_fail(jaxsplice_context* self, const char* message) {
  KernelRun& run = static_cast<KernelContext*>(self)->run_;
  __atomic_store_n(&self->failed, 1, __ATOMIC_RELAXED);
  if (__atomic_exchange_n(&run.failed, 1, __ATOMIC_RELAXED) != 0) return;
  run.execution.error.fail("kernel '", run.name, "' failed: ", message ? message : "no message");
}

void KernelContext::on_parallel_for(jaxsplice_context* self, int64_t count,
                                    void (*body)(void*, int64_t, int64_t), void* data) {
  if (count <= 0) return;
  auto* const context = static_cast<KernelContext*>(self);
  KernelRun& run = context->run_;
  const Doing sharing(run.activity(), __builtin_return_address(0));
  Executor& executor = run.execution.executor;
  const int threads = count == 1 || run.threads_busy ? 1 : executor.num_threads();
  if (threads == 1) return context->run_range(body, data, 0, count);
  struct Job {
    KernelContext* context;
    Chunks chunks;
    void (*body)(void*, int64_t, int64_t);
    void* data;
    int64_t done;  // chunks that this thread has run by itself
  };
  Job job = {context, Chunks(count, threads * kChunksPerThread, 1), body, data, 0};
  const auto run_chunks = [](void* raw, int64_t begin, int64_t end) {
    const Job& shared = *static_cast<Job*>(raw);
    if (__atomic_load_n(&shared.context->failed, __ATOMIC_RELAXED)) return;
    shared.context->run_range(shared.body, shared.data, shared.chunks.begin(shared.done + begin),
                              shared.chunks.end(shared.done + end - 1));
  };
  const auto left = [&] { return job.chunks.number - job.done; };
  Pacer* const pacer = __atomic_exchange_n(&run.pacer, nullptr, __ATOMIC_ACQUIRE);
  if (const uint64_t start = pacer ? executor.nanoseconds() : 0;
      pacer && pacer->starts_alone(start)) {
    // The steps grow, so that a long loop is noticed early and a short one seldom reads the clock.
    const uint64_t most_per_chunk = Pacer::kLongestAlone / static_cast<uint64_t>(job.chunks.number);
    int64_t step = 4;
    do {
      if (step > left()) step = left();
      run_chunks(&job, 0, step);
      job.done += step;
      step *= 4;
    } while (left() > 0 &&
             executor.nanoseconds() - start < most_per_chunk * static_cast<uint64_t>(job.done));
  }
  if (left() > 0) executor.run_ranges(left(), run_chunks, &job);
  if (pacer != nullptr) __atomic_store_n(&run.pacer, pacer, __ATOMIC_RELEASE);
}

void KernelContext::run_range(void (*body)(void*, int64_t, int64_t), void* data, int64_t begin,
                              int64_t end) {
  const Doing running(run_.activity(), kInGeneratedCode);
  if (run_.is_routine) return body(data, begin, end);
  run_foreign([&] { body(data, begin, end); });
}

// Reuses the first idle block, after replacing it if it is too small.
KernelContext::Block* KernelContext::take_block(size_t bytes) {
  Executor& executor = run_.execution.executor;
  Block** link = &blocks_;
  while (*link != nullptr && (*link)->in_use) link = &(*link)->next;
  Block* block = *link;
  if (block == nullptr || block->bytes < bytes) {
    if (bytes > SIZE_MAX / 2) return nullptr;
    auto* fresh = static_cast<Block*>(executor.allocate(sizeof(Block) + bytes));
    if (fresh == nullptr) return nullptr;
    *fresh = {block ? block->next : nullptr, bytes, false};
    if (block != nullptr) executor.release(block);
    *link = block = fresh;
  }
  block->in_use = true;
  return block;
}

void* KernelContext::on_scratch(jaxsplice_context* self, size_t bytes) {
  auto& context = *static_cast<KernelContext*>(self);
  while (__atomic_test_and_set(&context.locked_, __ATOMIC_ACQUIRE)) {
  }
  Block* block = context.take_block(bytes);
  __atomic_clear(&context.locked_, __ATOMIC_RELEASE);
  if (block != nullptr) return block + 1;
  on_fail(self, "there is no memory for its scratch. Check the size that it asks for");
  return nullptr;
}

void KernelContext::on_reset_scratch(jaxsplice_context* self) {
  for (Block* block = static_cast<KernelContext*>(self)->blocks_; block; block = block->next) {
    block->in_use = false;
  }
}

void KernelContext::release_blocks() {
  while (Block* block = blocks_) {
    blocks_ = block->next;
    run_.execution.executor.release(block);
  }
}

}  // namespace jaxsplice::runtime

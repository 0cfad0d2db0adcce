// Lets a C++ compiler build generated CUDA, and runs it with real barriers, shuffles and shared
// memory.
//
// By default a block's threads are fibers. Each runs until it has to wait, and both they and the
// blocks go in a new random order every time, so a missing barrier gives a wrong result. With
// SIMULATE_WITH_THREADS they are threads, and two blocks run at once, for the sake of the
// sanitizers.
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __shared__ thread_local
#define __align__(bytes)
#define __launch_bounds__(threads)
#define shared_memory (*shared_of_block)

struct Place {
  unsigned x;
};
static thread_local Place blockIdx, threadIdx;
thread_local char (*shared_of_block)[];

namespace simulator {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kWholeBlock = kMaxThreads;

struct Launch {
  void (*call)(char* const* arrays);
  unsigned blocks, threads, shared_bytes;
  unsigned team;  // how many threads of a warp wait for each other; 0 if no thread ever waits
  char* const* arrays;
};

[[noreturn]] inline void fail(const char* problem) {
  fprintf(stderr, "the simulated GPU found that %s\n", problem);
  abort();
}

inline void shuffle(unsigned* items, unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    const unsigned other = random() % (i + 1);
    items[i] = items[other];
    items[other] = i;
  }
}

// What the threads of one running block have in common. It has a barrier for each team within a
// warp, by the number of its first thread, and a last one for them all.
struct Block {
  explicit Block(const Launch& own) : launch(own), shared((char*)malloc(own.shared_bytes)) {}
  ~Block() { free(shared); }
  void enter(unsigned number) {
    memset(shared, 0xff, launch.shared_bytes);
    block = number;
  }
  unsigned members(unsigned barrier) const {
    return barrier == kWholeBlock ? launch.threads : launch.team;
  }

  const Launch& launch;
  char* const shared;
  unsigned block = 0;
  unsigned long long offered[kMaxThreads];
#ifdef SIMULATE_WITH_THREADS
  pthread_barrier_t barriers[kWholeBlock + 1];
#else
  unsigned arrived[kWholeBlock + 1] = {}, openings[kWholeBlock + 1] = {};
#endif
};
static thread_local Block* running;

inline void run_thread(Block& block, unsigned thread) {
  running = &block;
  blockIdx.x = block.block;
  threadIdx.x = thread;
  shared_of_block = reinterpret_cast<char (*)[]>(block.shared);
  block.launch.call(block.launch.arrays);
}

#ifdef SIMULATE_WITH_THREADS

inline void wait(unsigned barrier) { pthread_barrier_wait(&running->barriers[barrier]); }

inline void run(const Launch& launch) {
  struct Worker {
    Block* block;
    unsigned first, thread;
    pthread_t handle;
  };
  const auto work = [](void* data) -> void* {
    const auto& [block, first, thread, handle] = *static_cast<Worker*>(data);
    for (unsigned number = first; number < block->launch.blocks; number += 2) {
      if (thread == 0) block->enter(number);
      pthread_barrier_wait(&block->barriers[kWholeBlock]);
      run_thread(*block, thread);
      pthread_barrier_wait(&block->barriers[kWholeBlock]);
    }
    return nullptr;
  };
  Block blocks[] = {Block(launch), Block(launch)};
  static Worker workers[2 * kMaxThreads];
  for (Block& block : blocks) {
    for (unsigned k = launch.team ? 0 : kWholeBlock; k <= kWholeBlock; ++k) {
      pthread_barrier_init(&block.barriers[k], nullptr, block.members(k));
    }
  }
  for (unsigned k = 0; k < 2 * launch.threads; ++k) {
    workers[k] = {&blocks[k % 2], k % 2, k / 2, {}};
    if (pthread_create(&workers[k].handle, nullptr, work, &workers[k]))
      fail("a thread cannot start");
  }
  for (unsigned k = 0; k < 2 * launch.threads; ++k) pthread_join(workers[k].handle, nullptr);
}

#else

constexpr size_t kStackBytes = 128 << 10;

struct Fiber {
  ucontext_t context;
  bool has_ended;
  unsigned barrier, opening;  // it waits for as long as the barrier has opened this often
};
static ucontext_t scheduler;
static Fiber* fibers;

inline void wait(unsigned barrier) {
  Fiber& self = fibers[threadIdx.x];
  self.barrier = barrier;
  self.opening = running->openings[barrier];
  if (++running->arrived[barrier] == running->members(barrier)) {
    running->arrived[barrier] = 0;
    ++running->openings[barrier];
  }
  swapcontext(&self.context, &scheduler);
}

inline void run_fibers(Block& block, char* stacks) {
  const unsigned count = block.launch.threads;
  for (unsigned k = 0; k < count; ++k) {
    fibers[k].has_ended = false;
    fibers[k].barrier = 0;
    fibers[k].opening = block.openings[0] - 1;
    getcontext(&fibers[k].context);
    fibers[k].context.uc_stack = {stacks + k * kStackBytes, 0, kStackBytes};
    fibers[k].context.uc_link = &scheduler;
    void (*start)() = [] {
      run_thread(*running, threadIdx.x);
      fibers[threadIdx.x].has_ended = true;
    };
    makecontext(&fibers[k].context, start, 0);
  }
  // One warp goes as far as it can before the next starts, as it may on a GPU.
  const unsigned warp_count = (count + kWarp - 1) / kWarp;
  for (unsigned left = count, warps[kMaxThreads / kWarp], lanes[kWarp]; left > 0;) {
    bool has_moved = false;
    shuffle(warps, warp_count);
    for (unsigned w = 0; w < warp_count;) {
      bool warp_has_moved = false;
      shuffle(lanes, kWarp);
      for (const unsigned lane : lanes) {
        if ((threadIdx.x = warps[w] * kWarp + lane) >= count) continue;
        Fiber& fiber = fibers[threadIdx.x];
        if (fiber.has_ended || block.openings[fiber.barrier] == fiber.opening) continue;
        swapcontext(&scheduler, &fiber.context);
        left -= fiber.has_ended;
        has_moved = warp_has_moved = true;
      }
      w += !warp_has_moved;
    }
    if (!has_moved) fail("some threads wait at a barrier or a shuffle that the others never reach");
  }
}

inline void run(const Launch& launch) {
  Block block(launch);
  running = &block;
  const bool waits = launch.team > 0;
  fibers = waits ? new Fiber[launch.threads] : nullptr;
  char* const stacks = waits ? new char[launch.threads * kStackBytes] : nullptr;
  unsigned *const blocks = new unsigned[launch.blocks](), threads[kMaxThreads] = {};
  shuffle(blocks, launch.blocks);
  for (unsigned b = 0; b < launch.blocks; ++b) {
    block.enter(blocks[b]);
    if (waits) {
      run_fibers(block, stacks);
    } else {
      shuffle(threads, launch.threads);
      for (unsigned k = 0; k < launch.threads; ++k) run_thread(block, threads[k]);
    }
  }
  delete[] blocks;
  delete[] stacks;
  delete[] fibers;
}

#endif

// Replaces the element by `update` of it, and returns the old one.
template <class T, class Update>
T atomically(T* address, Update update) {
  T old, updated;
  __atomic_load(address, &old, __ATOMIC_SEQ_CST);
  do {
    updated = update(old);
  } while (!__atomic_compare_exchange(address, &old, &updated, false, __ATOMIC_SEQ_CST,
                                      __ATOMIC_SEQ_CST));
  return old;
}

}  // namespace simulator

inline void __syncthreads() { simulator::wait(simulator::kWholeBlock); }
inline void __threadfence() {}

inline void __syncwarp(unsigned mask) {
  const unsigned team = simulator::running->launch.team, first = threadIdx.x / team * team;
  if (mask != 0xffffffffu >> (simulator::kWarp - team) << first % simulator::kWarp) {
    simulator::fail("a mask is not that of its thread's team");
  }
  simulator::wait(first);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, unsigned distance) {
  if (distance >= simulator::running->launch.team) simulator::fail("a shuffle leaves its team");
  simulator::running->offered[threadIdx.x] = x;
  __syncwarp(mask);
  x = T(simulator::running->offered[threadIdx.x ^ distance]);
  __syncwarp(mask);
  return x;
}

#define ATOMIC(name, result)                                              \
  template <class T>                                                      \
  T name(T* address, T x) {                                               \
    return simulator::atomically(address, [&](T old) { return result; }); \
  }
ATOMIC(atomicAdd, old + x)
ATOMIC(atomicMin, x < old ? x : old)
ATOMIC(atomicMax, x > old ? x : old)
ATOMIC(atomicAnd, old& x)
ATOMIC(atomicOr, old | x)
ATOMIC(atomicXor, old ^ x)
#undef ATOMIC

template <class T>
T atomicCAS(T* address, T expected, T x) {
  return simulator::atomically(address, [&](T old) { return old == expected ? x : old; });
}

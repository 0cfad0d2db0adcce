// The slope of reverse mode, and the tape that records how slopes were added.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_TAPE_H_
#define JAXSPLICE_DETAIL_AUTODIFF_TAPE_H_

#include "../../abi.h"
#include "directions.h"

namespace jaxsplice::detail::autodiff {

template <class Value>
class Tape;

// A multiple of the slope of one node. A function of one number only changes the weight, so the
// tape grows only where two different nodes meet.
template <class Value>
struct Link {
  Value weight = Value();
  uint32_t node = 0;
  Tape<Value>* tape = nullptr;

  JAXSPLICE_HOST_DEVICE constexpr bool moves() const { return tape != nullptr; }

  template <class Factor>
  JAXSPLICE_HOST_DEVICE constexpr Link times(const Factor& factor) const {
    return {static_cast<Value>(weight * factor), node, tape};
  }

  JAXSPLICE_HOST_DEVICE constexpr Link operator+(const Link& other) const {
    if (!moves()) return other;
    if (!other.moves()) return *this;
    if (node == other.node) return {weight + other.weight, node, tape};
    return {Value(1), tape->record(weight, node, other.weight, other.node), tape};
  }
};

// What the results pass back to one node. One that no result depends on does not move, and so
// passes nothing on. It holds -0, which no sum can give, since a flag would double its size.
template <class Value>
class Adjoint {
 public:
  const Value& sum() const { return sum_; }
  void add(const Value& term) { sum_ = (sum_ + ScalarOf<Value>(0)) + term; }

  bool moves() const {
    const ScalarOf<Value> plain = scalar(sum_), still = -0.0f;
    return __builtin_memcmp(&plain, &still, sizeof(plain)) != 0 || autodiff::moves(sum_);
  }

 private:
  Value sum_ = Value(-0.0f);
};

// The first nodes are the inputs. Memory comes from the kernel's scratch, and serves every
// recording. If there is none, the call has failed, and nothing more is recorded.
template <class Value>
class Tape {
 public:
  using Adjoint = autodiff::Adjoint<Value>;

  Tape(jaxsplice_context* context, int64_t inputs)
      : context_(context), inputs_(static_cast<uint32_t>(inputs)), size_(inputs_), end_(inputs_) {
    if (inputs > kMaxNodes) fail_for_length();
  }

  JAXSPLICE_HOST_DEVICE uint32_t record(Value weight_a, uint32_t a, Value weight_b, uint32_t b) {
#ifndef __CUDA_ARCH__
    if (__builtin_expect(this_thread() != owner_ || size_ == end_, 0) && !make_room()) return 0;
#endif
    *next_++ = {weight_a, weight_b, a, b};
    return size_++;
  }

  // Ends a recording, and returns an adjoint for each node, or null if the call has failed. Those
  // of the inputs keep what earlier sweeps added to them.
  Adjoint* finish() {
    if (__atomic_load_n(&context_->failed, __ATOMIC_RELAXED)) return nullptr;
    if (adjoints_ == nullptr || size_ > num_adjoints_) {
      Adjoint* const before = adjoints_;
      adjoints_ = static_cast<Adjoint*>(allocate(0, end_, sizeof(Adjoint)));
      if (adjoints_ == nullptr) return nullptr;
      num_adjoints_ = end_;
      for (uint32_t i = 0; i < inputs_; ++i) adjoints_[i] = before ? before[i] : Adjoint();
    }
    for (uint32_t i = inputs_; i < size_; ++i) adjoints_[i] = Adjoint();
    return adjoints_;
  }

  // Carries the adjoints back to the inputs, and empties the tape.
  void sweep() {
    if (size_ == inputs_) return;
    Adjoint* const adjoints = adjoints_;
    uint32_t node = size_;
    for (const Entry* entry = next_;; block_ = block_->previous, entry = block_->end) {
      for (const Entry* const begin = block_->begin(); entry != begin;) {
        --entry;
        const Adjoint adjoint = adjoints[--node];
        if (!adjoint.moves()) continue;
        adjoints[entry->a].add(adjoint.sum() * entry->weight_a);
        adjoints[entry->b].add(adjoint.sum() * entry->weight_b);
      }
      if (block_->previous == nullptr) break;
    }
    size_ = inputs_;
    enter(block_);
  }

 private:
  struct Entry {
    Value weight_a, weight_b;
    uint32_t a, b;
  };
  // Stands before its entries.
  struct alignas(16) Block {
    Block *previous, *next;
    Entry* end;
    Entry* begin() { return reinterpret_cast<Entry*>(this + 1); }
  };

  static constexpr uint32_t kMaxNodes = 4'000'000'000;
  // A block is as long as the tape before it, within these bounds.
  static constexpr uint32_t kMinBlock = 256, kMaxBlock = 1 << 20;

  static const void* this_thread() {
#if __has_builtin(__builtin_thread_pointer) && !defined(__hexagon__) && !defined(__CUDACC__)
    return __builtin_thread_pointer();
#else
    return nullptr;
#endif
  }

  void enter(Block* block) {
    block_ = block;
    next_ = block->begin();
    end_ = size_ + static_cast<uint32_t>(block->end - next_);
  }

  __attribute__((noinline)) bool make_room() {
    if (this_thread() != owner_) {
      context_->fail(context_,
                     "it computes on threads of its own, which reverse mode cannot follow. Use "
                     "js::Context::parallel_for");
      return false;
    }
    if (__atomic_load_n(&context_->failed, __ATOMIC_RELAXED)) return false;
    if (size_ > kMaxNodes) return fail_for_length();
    Block* next = block_ ? block_->next : nullptr;
    if (next == nullptr) {
      const uint32_t length = size_ < kMinBlock ? kMinBlock : size_ > kMaxBlock ? kMaxBlock : size_;
      next = static_cast<Block*>(allocate(sizeof(Block), length, sizeof(Entry)));
      if (next == nullptr) return false;
      *next = {block_, nullptr, next->begin() + length};
      if (block_ != nullptr) block_->next = next;
    }
    enter(next);
    return true;
  }

  void* allocate(size_t header, size_t count, size_t each) {
    const bool fits = count <= (SIZE_MAX - header) / each;
    return context_->scratch(context_, fits ? header + count * each : SIZE_MAX);
  }

  bool fail_for_length() {
    context_->fail(context_,
                   "it takes over 4 billion operations, which is too many for reverse mode. Split "
                   "it into several calls, or use jax.jvp");
    return false;
  }

  jaxsplice_context* const context_;
  const void* const owner_ = this_thread();
  const uint32_t inputs_;
  uint32_t size_;
  uint32_t end_;  // the size at which the block is full
  Block* block_ = nullptr;
  Entry* next_ = nullptr;
  Adjoint* adjoints_ = nullptr;
  uint32_t num_adjoints_ = 0;
};

}  // namespace jaxsplice::detail::autodiff

#endif  // JAXSPLICE_DETAIL_AUTODIFF_TAPE_H_

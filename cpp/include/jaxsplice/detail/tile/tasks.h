// Runs the trips of a generated kernel's threaded loops, each with working memory of its own.
#ifndef JAXSPLICE_DETAIL_TILE_TASKS_H_
#define JAXSPLICE_DETAIL_TILE_TASKS_H_

#include "../../context.h"

namespace jaxsplice::tile {

// Memory is handed on from range to range and from loop to loop, so there is only about as much as
// there are threads that take part.
class Tasks {
 public:
  Tasks(Context& context, int64_t bytes) : context_(context), bytes_(bytes) {
    for (unsigned i = 0; i < (bytes > 0 ? kSlots : 0); ++i) slots_[i] = {};
  }

  // Calls body(begin, end, memory) on ranges that cover [0, count). It returns null, or the message
  // of a failure. This returns whether there was none.
  template <class Body>
  bool run(int64_t count, Body body) {
    context_.parallel_for(count, [&](int64_t begin, int64_t end) {
      Slot* const slot = bytes_ > 0 ? take() : nullptr;
      if (!context_.failed()) {
        if (const char* message = body(begin, end, slot ? slot->memory : nullptr))
          context_.fail(message);
      }
      if (slot != nullptr) __atomic_clear(&slot->taken, __ATOMIC_RELEASE);
    });
    return !context_.failed();
  }

 private:
  struct Slot {
    bool taken;
    char* memory;
  };
  // More than there can be threads at work, times the depth of their loops.
  static constexpr unsigned kSlots = 1024;

  Slot* take() {
    // Each thread starts where its stack suggests, and so keeps finding the memory in its own
    // cache.
    const auto megabyte = reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) >> 20;
    unsigned i = static_cast<unsigned>(megabyte % kSlots);
    while (__atomic_test_and_set(&slots_[i].taken, __ATOMIC_ACQUIRE)) i = (i + 1) % kSlots;
    if (slots_[i].memory == nullptr) slots_[i].memory = context_.scratch<char>(bytes_);
    return &slots_[i];
  }

  Context& context_;
  const int64_t bytes_;
  Slot slots_[kSlots];
};

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_TASKS_H_

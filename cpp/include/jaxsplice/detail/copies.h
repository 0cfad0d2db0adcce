// Runs code that might write to its operands, such as Fortran or C, on copies of them. The arrays
// themselves are JAX's, and must never change.
#ifndef JAXSPLICE_DETAIL_COPIES_H_
#define JAXSPLICE_DETAIL_COPIES_H_

#include <string.h>

#include <memory>

#include "../abi.h"

#pragma GCC visibility push(hidden)
namespace jaxsplice::detail {

class OperandCopies {
 public:
  // `bytes` has the size of one batch element of each parameter that is copied, and 0 for others.
  OperandCopies(const jaxsplice_arg* args, const size_t* bytes, uint32_t num_params)
      : args_(args), bytes_(bytes), num_params_(num_params) {
    size_t lines = 0;
    for (uint32_t k = 0; k < num_params; ++k) lines += lines_for(bytes[k]);
    if (lines > kNearbyLines) heap_.reset(new Line[lines]);
    Line* next = heap_ ? heap_.get() : nearby_;
    for (uint32_t k = 0; k < num_params; next += lines_for(bytes[k++])) {
      own_[k] = {next, args[k].dims, args[k].stride};
      if (args[k].stride == 0) shared_bytes_ += bytes[k];
    }
  }

  // Calls `element(args)` for each of `count` batch elements, until the context fails.
  //
  // Copying a large table that all of them share would cost far more than looking one value up in
  // it. So it is copied once, and only if that copy then changed is the work done again, with a
  // copy for each element. That needs code that `is_repeatable`: one that updates nothing in place.
  template <class Element>
  void run(const jaxsplice_context* context, int64_t count, bool is_repeatable, Element element) {
    if (is_repeatable && count > 1 && shared_bytes_ > kLargeBytes) {
      run_each(context, count, /*copies_shared=*/false, element);
      if (!has_shared_changed()) return;
    }
    run_each(context, count, /*copies_shared=*/true, element);
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  static constexpr size_t kNearbyLines = 32, kLargeBytes = 512;

  static size_t lines_for(size_t bytes) { return (bytes + sizeof(Line) - 1) / sizeof(Line); }

  template <class Element>
  void run_each(const jaxsplice_context* context, int64_t count, bool copies_shared,
                Element& element) {
    for (int64_t i = 0; i < count && !__atomic_load_n(&context->failed, __ATOMIC_RELAXED); ++i) {
      for (uint32_t k = 0; k < num_params_; ++k) {
        char* const original = static_cast<char*>(args_[k].data) + i * args_[k].stride;
        if (bytes_[k] == 0) {
          own_[k].data = original;
        } else if (copies_shared || i == 0 || args_[k].stride != 0) {
          memcpy(own_[k].data, original, bytes_[k]);
        }
      }
      element(own_);
    }
  }

  bool has_shared_changed() const {
    for (uint32_t k = 0; k < num_params_; ++k) {
      const bool is_shared = bytes_[k] != 0 && args_[k].stride == 0;
      if (is_shared && memcmp(own_[k].data, args_[k].data, bytes_[k]) != 0) return true;
    }
    return false;
  }

  const jaxsplice_arg* args_;
  const size_t* bytes_;
  uint32_t num_params_;
  size_t shared_bytes_ = 0;
  jaxsplice_arg own_[JAXSPLICE_MAX_PARAMS];
  std::unique_ptr<Line[]> heap_;
  Line nearby_[kNearbyLines];
};

}  // namespace jaxsplice::detail
#pragma GCC visibility pop

#endif  // JAXSPLICE_DETAIL_COPIES_H_

// Arrays in a DSP's memory, where a large one may have to be a table of separate rows.
//
//   const js::Allocator allocator = {my_allocate, my_release, nullptr};
//   js::DeviceArray<int8_t, 3> image;
//   if (const char* error = image.create({64, 32, 16}, {1}, js::Scope::kVtcm, allocator)) ...
//   image.copy_from(pixels);  // 64 rows of 32 * 16 elements
//   image(2, 3, 4) += 1;
//
// It needs no C++ library, and allocates only through the allocator.
#ifndef JAXSPLICE_DEVICE_ARRAY_H_
#define JAXSPLICE_DEVICE_ARRAY_H_

#include <stddef.h>

#include "view.h"

namespace jaxsplice {

// Ordinary memory, or Hexagon's tightly coupled vector memory.
enum class Scope { kGlobal, kVtcm };

// The application's own. `allocate` returns null if it has no room.
struct Allocator {
  void* (*allocate)(void* user, Scope scope, size_t bytes, size_t alignment);
  void (*release)(void* user, Scope scope, void* memory);
  void* user;
};

// Where the logical axes are divided into physical ones: {} for one block, or {k} for a table with
// a row for each index of the first k axes.
struct AxisSeparators {
  template <class... Axis>
  AxisSeparators(Axis... axis)
      : count(sizeof...(Axis)), first((0 + ... + static_cast<int>(axis))) {}
  int count, first;
};

template <class Scalar, int Rank>
class DeviceArray {
 public:
  static_assert(Rank > 0, "a scalar is an array of shape {1}");
  static constexpr size_t kAlignment = 128;  // of each row: one HVX vector

  DeviceArray() = default;
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { reset(); }

  // Allocates uninitialised rows in `scope`, and any table in global memory. Returns null, or why
  // it failed; the array then holds nothing.
  const char* create(const int64_t (&dims)[Rank], AxisSeparators axis_separators, Scope scope,
                     const Allocator& allocator) {
    reset();
    if (axis_separators.count > 1)
      return "a physical shape has 1 or 2 axes: give one separator at most";
    if (axis_separators.count == 1 &&
        (axis_separators.first < 1 || axis_separators.first >= Rank)) {
      return "an axis separator must stand between two axes";
    }
    size_t sizes[2] = {1, 1}, room = sizeof(Scalar) + sizeof(void*);
    for (int k = 0; k < Rank; ++k) {
      if (dims[k] < 0 || (dims[k] > 0 && __builtin_mul_overflow(room, dims[k], &room))) {
        return "a dimension is negative, or the array is too large for this processor";
      }
      sizes[k >= axis_separators.first] *= static_cast<size_t>(dims[k]);
    }
    allocator_ = allocator, scope_ = scope, split_ = axis_separators.first;
    if (split_ > 0 && sizes[0] > 0) {
      void* table = allocate(Scope::kGlobal, sizes[0] * sizeof(void*), alignof(void*));
      if (table == nullptr)
        return reset(), "the allocator has no global memory for the table of rows";
      rows_ = static_cast<Scalar**>(table);
    }
    for (row_size_ = sizes[1]; num_rows_ < sizes[0]; ++num_rows_) {
      void* row = row_size_ > 0 ? allocate(scope, row_size_ * sizeof(Scalar), kAlignment) : nullptr;
      if (row == nullptr && row_size_ > 0)
        return reset(), "the allocator has no room in that scope";
      rows_[num_rows_] = static_cast<Scalar*>(row);
    }
    for (int k = 0; k < Rank; ++k) dims_[k] = dims[k];
    return nullptr;
  }

  // Releases the memory.
  void reset() {
    while (num_rows_ > 0) {
      if (Scalar* row = rows_[--num_rows_]) allocator_.release(allocator_.user, scope_, row);
    }
    if (rows_ != &only_row_) allocator_.release(allocator_.user, Scope::kGlobal, rows_);
    rows_ = &only_row_, only_row_ = nullptr, row_size_ = 0, split_ = 0;
    for (int64_t& dim : dims_) dim = 0;
  }

  Scope scope() const { return scope_; }

  // The physical shape: 1 for one row, or 2 for a table of them.
  int physical_rank() const { return 1 + (split_ > 0); }
  size_t num_rows() const { return num_rows_; }
  size_t row_size() const { return row_size_; }
  Scalar* const* rows() const { return rows_; }

  // From and to size() elements in row-major order.
  void copy_from(const Scalar* source) {
    for (size_t i = 0; i < num_rows_ && row_size_ > 0; ++i) {
      __builtin_memcpy(rows_[i], source + i * row_size_, row_size_ * sizeof(Scalar));
    }
  }
  void copy_to(Scalar* target) const {
    for (size_t i = 0; i < num_rows_ && row_size_ > 0; ++i) {
      __builtin_memcpy(target + i * row_size_, rows_[i], row_size_ * sizeof(Scalar));
    }
  }

  // The logical view, whatever the layout. It has the members of js::In, and checks no bounds.
  int64_t dim(int k) const { return dims_[k]; }
  int64_t size() const { return static_cast<int64_t>(num_rows_ * row_size_); }
  Scalar& operator[](int64_t i) const {
    return rows_[static_cast<size_t>(i) / row_size_][static_cast<size_t>(i) % row_size_];
  }
  template <class... Index>
  Scalar& operator()(Index... index) const {
    static_assert(sizeof...(Index) == Rank, "give one index for each dimension of the array");
    const int64_t indices[] = {static_cast<int64_t>(index)...};
    int64_t place[2] = {};
    for (int k = 0; k < Rank; ++k) place[k >= split_] = place[k >= split_] * dims_[k] + indices[k];
    return rows_[place[0]][place[1]];
  }

  // The last `Inner` axes as a kernel's parameter, such as view<js::In, 2>(i). `i` counts through
  // the axes before them in row-major order. They must lie in one row, or else the view is empty.
  template <template <class, int> class View, int Inner = Rank>
  View<Scalar, Inner> view(int64_t i = 0) const {
    static_assert(Inner > 0 && Inner <= Rank);
    constexpr int64_t none[Inner] = {};
    if (Rank - Inner < split_) return View<Scalar, Inner>(nullptr, none);
    for (int k = Rank - Inner; k < Rank; ++k) i *= dims_[k];
    return View<Scalar, Inner>(size() > 0 ? &(*this)[i] : nullptr, dims_ + Rank - Inner);
  }

 private:
  void* allocate(Scope scope, size_t bytes, size_t alignment) const {
    return allocator_.allocate(allocator_.user, scope, bytes, alignment);
  }

  Allocator allocator_ = {};
  Scope scope_ = Scope::kGlobal;
  int64_t dims_[Rank] = {};
  int split_ = 0;
  size_t num_rows_ = 0, row_size_ = 0;
  Scalar* only_row_ = nullptr;
  Scalar** rows_ = &only_row_;
};

}  // namespace jaxsplice

#endif  // JAXSPLICE_DEVICE_ARRAY_H_

// A matrix product on the compiler's vector extensions. It needs no C library.
#ifndef JAXSPLICE_DETAIL_TILE_MATMUL_H_
#define JAXSPLICE_DETAIL_TILE_MATMUL_H_

#include "../../context.h"

// Generated code is built with contraction off, and compilers have no common way to write a fused
// multiply-add of vectors. So the functions that multiply turn it on for themselves.
#if defined(__clang__)
#define JAXSPLICE_FUSING
#define JAXSPLICE_FUSE_HERE _Pragma("clang fp contract(fast)")
#else
#define JAXSPLICE_FUSING __attribute__((optimize("fp-contract=fast")))
#define JAXSPLICE_FUSE_HERE
#endif

namespace jaxsplice::tile {

// A block of kRows x kVectors accumulators, and one row of the right side, fill the registers.
#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kVectors = 4;
#elif defined(__AVX__)
inline constexpr int kVectorBytes = 32, kVectors = 2;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kVectors = 4;
#else
inline constexpr int kVectorBytes = 16, kVectors = 2;
#endif
inline constexpr int kRows = 6;
// The right side is copied a panel at a time into this much memory, which stays in the L1 cache.
inline constexpr int kPanelBytes = 16384;

template <class T>
struct Matrix {
  const T* data;
  int64_t row_stride, column_stride;
};

// The sum of a vector's lanes, by halves.
template <class T, int Bytes>
inline __attribute__((always_inline)) T sum_lanes(const void* lanes) {
  if constexpr (Bytes == sizeof(T)) {
    T sum;
    __builtin_memcpy(&sum, lanes, Bytes);
    return sum;
  } else {
    typedef T Half __attribute__((vector_size(Bytes / 2)));
    Half low, high;
    __builtin_memcpy(&low, lanes, Bytes / 2);
    __builtin_memcpy(&high, static_cast<const char*>(lanes) + Bytes / 2, Bytes / 2);
    low += high;
    return sum_lanes<T, Bytes / 2>(&low);
  }
}

template <class T>
struct Matmul {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  static constexpr int kLanes = kVectorBytes / sizeof(T), kColumns = kVectors * kLanes;
  static constexpr int kDepth = kPanelBytes / (kVectors * kVectorBytes);

  // The rows of the left side that stay in the L2 cache while every panel passes over them.
  static constexpr int64_t kBand = 192, kPiece = 4 * kColumns, kFewRows = 16;

  // Columns past `width` are zero.
  static void pack(Matrix<T> b, int64_t depth, int64_t width, T* __restrict panel) {
    if (b.column_stride == 1 && width == kColumns) {
      for (int64_t p = 0; p < depth; ++p) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          reinterpret_cast<Vector*>(panel + p * kColumns)[v] =
              reinterpret_cast<const Vector*>(b.data + p * b.row_stride)[v];
        }
      }
      return;
    }
    for (int64_t j = 0; j < width; ++j) {
      const T* column = b.data + j * b.column_stride;
#pragma GCC unroll 4
      for (int64_t p = 0; p < depth; ++p) panel[p * kColumns + j] = column[p * b.row_stride];
    }
    for (int64_t j = width; j < kColumns; ++j) {
      for (int64_t p = 0; p < depth; ++p) panel[p * kColumns + j] = 0;
    }
  }

  template <int Rows>
  JAXSPLICE_FUSING __attribute__((noinline)) static void block(Matrix<T> a, const T* panel,
                                                               int64_t panel_stride, int64_t depth,
                                                               T* c, int64_t stride, bool adds) {
    JAXSPLICE_FUSE_HERE
    // Starting each panel from zero keeps the runs of additions short, and so their error small.
    Vector sums[Rows][kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] = Vector{};
    }
    for (int64_t p = 0; p < depth; ++p) {
      // With `auto`, the type would lose its leave to be unaligned.
      const Vector* row = reinterpret_cast<const Vector*>(panel + p * panel_stride);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const T x = a.data[i * a.row_stride + p * a.column_stride];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[i][v] += x * row[v];
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        Vector* out = reinterpret_cast<Vector*>(c + i * stride) + v;
        *out = adds ? *out + sums[i][v] : sums[i][v];
      }
    }
  }

  // Rows x Columns dot products, of operands that both lie along the sum.
  template <int Rows, int Columns>
  JAXSPLICE_FUSING static void dots(Matrix<T> a, Matrix<T> b, int64_t k, T* c, int64_t stride) {
    JAXSPLICE_FUSE_HERE
    Vector sums[Rows][Columns] = {};
    const int64_t whole = k / kLanes * kLanes;
    for (int64_t p = 0; p < whole; p += kLanes) {
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) {
        const Vector x = *reinterpret_cast<const Vector*>(a.data + i * a.row_stride + p);
#pragma GCC unroll 4
        for (int j = 0; j < Columns; ++j) {
          sums[i][j] += x * *reinterpret_cast<const Vector*>(b.data + j * b.column_stride + p);
        }
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Columns; ++j) {
        const Vector lanes = sums[i][j];
        c[i * stride + j] = sum_lanes<T, kVectorBytes>(&lanes);
      }
    }
    for (int64_t p = whole; p < k; ++p) {
      for (int i = 0; i < Rows; ++i) {
        for (int j = 0; j < Columns; ++j) {
          c[i * stride + j] += a.data[i * a.row_stride + p] * b.data[j * b.column_stride + p];
        }
      }
    }
  }

  static void by_dots(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, T* c,
                      int64_t stride) {
    for (int64_t j = 0; j < n; j += 2) {
      const bool pair = n - j > 1;
      const Matrix<T> columns = {b.data + j * b.column_stride, 1, b.column_stride};
      for (int64_t i = 0; i < m; i += m - i >= 4 ? 4 : 1) {
        const Matrix<T> rows = {a.data + i * a.row_stride, a.row_stride, 1};
        T* const out = c + i * stride + j;
        if (m - i >= 4) {
          pair ? dots<4, 2>(rows, columns, k, out, stride)
               : dots<4, 1>(rows, columns, k, out, stride);
        } else {
          pair ? dots<1, 2>(rows, columns, k, out, stride)
               : dots<1, 1>(rows, columns, k, out, stride);
        }
      }
    }
  }

  // c = a b, for an m x k and a k x n matrix, with k > 0. Whole panels are written, so `stride`,
  // the distance between the rows of c, is at least n rounded up to a multiple of kColumns.
  __attribute__((always_inline)) static void run(int64_t m, int64_t n, int64_t k, Matrix<T> a,
                                                 Matrix<T> b, T* c, int64_t stride,
                                                 Context* threads = nullptr) {
    // Copying the right side pays only if enough rows use it, and enough columns fill it.
    const bool copies = a.column_stride != 1 || b.row_stride != 1 || k < 2 * kLanes ||
                        (m > kFewRows && 2 * n > kColumns);
    if (threads == nullptr && m <= kBand)
      return (copies ? band : by_dots)(m, n, k, a, b, c, stride);
    const int64_t bands = (m + kBand - 1) / kBand, rows = (m / bands / kRows + 1) * kRows;
    // A few rows are shared out by their columns instead.
    const int64_t pieces = threads && bands < 8 ? (n + kPiece - 1) / kPiece : 1;
    const auto work = copies ? band : by_dots;
    const auto part = [&](int64_t index) {
      const int64_t i = index / pieces * rows, j = index % pieces * kPiece;
      if (i >= m) return;
      work(m - i < rows ? m - i : rows, pieces == 1 || n - j < kPiece ? n - j : kPiece, k,
           {a.data + i * a.row_stride, a.row_stride, a.column_stride},
           {b.data + j * b.column_stride, b.row_stride, b.column_stride}, c + i * stride + j,
           stride);
    };
    if (threads != nullptr) return threads->parallel_for(bands * pieces, part);
    for (int64_t index = 0; index < bands; ++index) part(index);
  }

  __attribute__((noinline)) static void band(int64_t m, int64_t n, int64_t k, Matrix<T> a,
                                             Matrix<T> b, T* c, int64_t stride) {
    alignas(64) T panel[kDepth * kColumns];
    for (int64_t p = 0; p < k; p += kDepth) {
      const int64_t depth = k - p < kDepth ? k - p : kDepth;
      for (int64_t j = 0; j < n; j += kColumns) {
        const T* corner = b.data + p * b.row_stride + j * b.column_stride;
        const bool in_place =
            b.column_stride == 1 && n - j >= kColumns && m <= kFewRows && k <= kFewRows;
        if (!in_place) {
          pack({corner, b.row_stride, b.column_stride}, depth, n - j < kColumns ? n - j : kColumns,
               panel);
        }
        for (int64_t i = 0; i < m;) {
          const Matrix<T> rows = {a.data + i * a.row_stride + p * a.column_stride, a.row_stride,
                                  a.column_stride};
          // Eight rows go as four and four, which keep the multipliers busier than six and two.
          const int count = m - i >= kRows && m - i != 8 ? kRows : m - i >= 4 ? 4 : 1;
          (count == kRows ? block<kRows>
           : count == 4   ? block<4>
                          : block<1>)(rows, in_place ? corner : panel,
                                    in_place ? b.row_stride : kColumns, depth, c + i * stride + j,
                                    stride, p > 0);
          i += count;
        }
      }
    }
  }
};

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_MATMUL_H_

// The micro-kernels of a matrix product. They need no C library.
#ifndef JAXSPLICE_DETAIL_TILE_MATMUL_H_
#define JAXSPLICE_DETAIL_TILE_MATMUL_H_

#include "memory.h"

namespace jaxsplice::tile {

template <class T>
struct Matrix {
  const T* data;
  int64_t row_stride, column_stride;
  JAXSPLICE_OP Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// A vector has Width lanes. Six rows of MostVectors sums, and one row of the right side, fill the
// registers.
template <class T, int Width, int MostVectors>
class Matmul {
 public:
  // c = a b, or c += a b, for an m x k and a k x n matrix, with k > 0. It is inlined, so that sizes
  // that are constants leave only the micro-kernels that they need.
  JAXSPLICE_OP static void run(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, T* c,
                               int64_t stride, bool adds) {
    const int64_t whole = n / kColumns * kColumns, rest = n - whole;
    for (int64_t p = 0; p < k; p += kDepth, adds = true) {
      const int64_t depth = k - p < kDepth ? k - p : kDepth;
      for (int64_t j = 0; j < whole; j += kColumns) {
        panel<MostVectors>(m, kColumns, depth, a.from(0, p), b.from(p, j), c + j, stride, adds);
      }
      if (rest == 0) continue;
      const Matrix<T> left = a.from(0, p), right = b.from(p, whole);
      if (rest <= Width) {
        panel<1>(m, rest, depth, left, right, c + whole, stride, adds);
      } else if (rest <= 2 * Width) {
        panel<2>(m, rest, depth, left, right, c + whole, stride, adds);
      } else {
        panel<MostVectors>(m, rest, depth, left, right, c + whole, stride, adds);
      }
    }
  }

 private:
  using V = Vector<T, Width>;
  static constexpr int kColumns = MostVectors * Width, kRows = 6, kFewRows = 12;
  // A panel of the right side stays in the L1 cache while all rows pass over it. Each starts its
  // sums from zero, which keeps the runs of additions short, and so their error small.
  static constexpr int kDepth = 128;

  template <int Vectors>
  JAXSPLICE_OP static void panel(int64_t m, int64_t width, int64_t depth, Matrix<T> a, Matrix<T> b,
                                 T* c, int64_t stride, bool adds) {
    constexpr int columns = Vectors * Width;
    alignas(64) T copy[kDepth * columns];
    // Rows that are far apart would compete for the same few places in the cache.
    const bool is_close = b.row_stride <= 2 * columns || m <= kFewRows || depth <= 8;
    if (b.column_stride != 1 || width < columns || !is_close) {
      pack<Vectors>(b, depth, width, copy);
      b = {copy, columns, 1};
    }
    int64_t i = 0;
    // Eight rows go as four and four, which keep the multipliers busier than six and two.
    for (const int64_t end = m - (m % kRows == 2 && m > 2 ? 8 : m % kRows); i < end; i += kRows) {
      block<kRows, Vectors>(a.from(i, 0), b, width, depth, c + i * stride, stride, adds);
    }
    if (m % kRows == 0) return;
    for (; m - i >= 4; i += 4)
      block<4, Vectors>(a.from(i, 0), b, width, depth, c + i * stride, stride, adds);
    if (m % 2 == 0 && m > 2) return;
    for (; i < m; ++i)
      block<1, Vectors>(a.from(i, 0), b, width, depth, c + i * stride, stride, adds);
  }

  // Columns past `width` are zero.
  template <int Vectors>
  __attribute__((noinline)) static void pack(Matrix<T> b, int64_t depth, int64_t width,
                                             T* __restrict copy) {
    for (int64_t p = 0; p < depth; ++p) {
      const T* row = b.data + p * b.row_stride;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        store(copy + (p * Vectors + v) * Width,
              part(row + v * Width * b.column_stride, b.column_stride, width - v * Width));
      }
    }
  }

  // Up to `count` elements, and zeros after them.
  JAXSPLICE_OP static V part(const T* first, int64_t stride, int64_t count) {
    if constexpr (Width == 1) {
      return count > 0 ? *first : T(0);
    } else if (stride == 1) {
      return count >= Width ? load<V>(first) : load<V>(first, leading(count));
    } else {
      return count >= Width ? load<V>(strided(first, stride))
                            : load_some<V>(strided(first, stride), leading(count));
    }
  }

  JAXSPLICE_OP static auto leading(int64_t count) {
    return iota<Signed<V>>(0) < splat<Signed<V>>(count);
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) static void block(Matrix<T> a, Matrix<T> b, int64_t width,
                                              int64_t depth, T* c, int64_t stride, bool adds) {
    V sums[Rows * Vectors];
#pragma GCC unroll 24
    for (int s = 0; s < Rows * Vectors; ++s) sums[s] = V{};
    for (int64_t p = 0; p < depth; ++p) {
      V row[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) row[v] = load<V>(b.data + p * b.row_stride + v * Width);
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
        const V x = splat<V>(a.data[i * a.row_stride + p * a.column_stride]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v)
          sums[i * Vectors + v] = mul_add(x, row[v], sums[i * Vectors + v]);
      }
    }
    if (width < Vectors * Width) {
      alignas(64) T results[Rows * Vectors * Width];
#pragma GCC unroll 24
      for (int s = 0; s < Rows * Vectors; ++s) store(results + s * Width, sums[s]);
      return store_edge(results, Rows, Vectors * Width, width, c, stride, adds);
    }
    if (adds) {
#pragma GCC unroll 24
      for (int s = 0; s < Rows * Vectors; ++s)
        sums[s] += load<V>(c + s / Vectors * stride + s % Vectors * Width);
    }
#pragma GCC unroll 24
    for (int s = 0; s < Rows * Vectors; ++s)
      store(c + s / Vectors * stride + s % Vectors * Width, sums[s]);
  }

  __attribute__((noinline)) static void store_edge(const T* results, int rows, int columns,
                                                   int64_t width, T* c, int64_t stride, bool adds) {
    for (int i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < width; j += Width) {
        T* const out = c + i * stride + j;
        const V sum = load<V>(results + i * columns + j),
                total = adds ? sum + part(out, 1, width - j) : sum;
        if constexpr (Width == 1) {
          *out = total;
        } else {
          store(out, total, leading(width - j));
        }
      }
    }
  }
};

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_MATMUL_H_

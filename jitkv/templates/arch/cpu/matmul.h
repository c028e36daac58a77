// Small fp32 matrices and their product.
#pragma once
#include <new>

#include "arch/cpu/vector.h"

namespace jitkv {

// A view. Its rows are aligned for any vector, and padded to whole panels.
struct Matrix {
  static constexpr int kPanel = 2 * kMostLanes;
  float* data;
  int64_t stride;

  JITKV_DEVICE float* operator[](int64_t row) const { return data + row * stride; }
  JITKV_DEVICE Matrix from(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
};

// Owns a matrix, which starts as zeros.
struct MatrixBuffer : Matrix {
  static constexpr std::align_val_t kAlignment{kMostLanes * sizeof(float)};

  MatrixBuffer(int64_t rows, int64_t columns) {
    stride = ceil_div(columns, kPanel) * kPanel;
    // A column of rows that lie a power of two apart would fill only a few of the cache's sets.
    if (stride % 128 == 0) stride += kMostLanes;
    data = new (kAlignment) float[rows * stride]();
  }
  MatrixBuffer(const MatrixBuffer&) = delete;
  ~MatrixBuffer() { operator delete[](data, kAlignment); }
};

// C = A @ B. It may go on past `columns`, to the end of their panel.
struct Matmul {
  Matrix c, a, b;
  int rows, columns, depth;
  bool accumulates;               // whether it adds to C
  const float* scales = nullptr;  // of C's rows, before it does

  // Each element is summed in the order of the depth, so its bits do not depend on the shape.
  void run() const {
    vectorised([self = *this]<int kLanes>() JITKV_INLINE {
      int column = 0;
      // AVX-512 has the registers for twice as many sums.
      if constexpr (kLanes == 16) {
        for (; column + 2 * kLanes < self.columns; column += 4 * kLanes) self.panel<kLanes, 4>(column);
      }
      for (; column < self.columns; column += 2 * kLanes) self.panel<kLanes, 2>(column);
    });
  }

 private:
  template <int kLanes, int kVectors>
  JITKV_DEVICE void panel(int column) const {
    int row = 0;
    for (; row + 6 <= rows; row += 6) tile<kLanes, 6, kVectors>(row, column);
    if (row + 4 <= rows) tile<kLanes, 4, kVectors>(row, column), row += 4;
    if (row + 2 <= rows) tile<kLanes, 2, kVectors>(row, column), row += 2;
    if (row < rows) tile<kLanes, 1, kVectors>(row, column);
  }

  // As much of C as the registers hold.
  template <int kLanes, int kRows, int kVectors>
  JITKV_DEVICE void tile(int row, int column) const {
    using V = Vector<kLanes>;
    V sums[kRows][kVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        const V factor = broadcast<V>(a[row + i][k]);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j)
          sums[i][j] = multiply_add(factor, vector_at<kLanes>(b[k] + column + j * kLanes), sums[i][j]);
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const V scale = broadcast<V>(scales ? scales[row + i] : 1);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        V& result = vector_at<kLanes>(c[row + i] + column + j * kLanes);
        result = accumulates ? multiply_add(result, scale, sums[i][j]) : sums[i][j];
      }
    }
  }
};

}  // namespace jitkv

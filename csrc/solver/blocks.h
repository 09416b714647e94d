// A symmetric matrix of dense blocks, laid out by fosls_fast/_linalg/pattern.py.
#pragma once

#include <algorithm>
#include <vector>

#include "blas.h"
#include "lanes.h"

namespace fosls {

using Indices = std::vector<Index>;
constexpr int kMany = 4;     // vectors, from which a matrix product repays its call
constexpr int kAhead = 512;  // numbers, by which a stream is fetched before it is needed

// The blocks on the diagonal are read from an array of their own, so that matrices can share the
// rest.
struct Matrix {
  const double *diagonal, *whole;
};

// The blocks (i, i) for each i, and then (a[k], b[k]) with a > b, each in row order from its
// offset.
struct Blocks {
  Indices sizes, starts, a, b, offsets;

  // Calls act(i, j, block) for each block.
  template <typename Act>
  FOSLS_INLINE void each(Matrix matrix, Act act) const {
    for (size_t i = 0; i < sizes.size(); ++i) act(i, i, matrix.diagonal + offsets[i]);
    for (size_t k = 0; k < a.size(); ++k) act(a[k], b[k], matrix.whole + offsets[sizes.size() + k]);
  }
};

FOSLS_INLINE double dot(const double* a, const double* b, Index count) {
  Lanes sum{}, p, q;
  Index n = 0;
  for (; n + kLanes <= count; n += kLanes) {
    load(p, a + n, kLanes), load(q, b + n, kLanes), sum += p * q;
  }
  double rest = 0;
  for (; n < count; ++n) rest += a[n] * b[n];
  return total(sum) + rest;
}

// Adds the matrix times x [k, n] to y, for the first `sizes` rows and columns of each block.
FOSLS_EACH_ISA inline void multiply(const Blocks& blocks, Matrix matrix, const Index* sizes,
                                    const double* x, int k, int n, double* y) {
  blocks.each(matrix, [&](Index i, Index j, const double* block) __attribute__((always_inline)) {
    const double *xi = x + blocks.starts[i], *xj = x + blocks.starts[j];
    double *yi = y + blocks.starts[i], *yj = y + blocks.starts[j];
    const int rows = sizes[i], columns = sizes[j], stride = blocks.sizes[j];
    if (k >= kMany) {
      gemm("TN", rows, k, columns, 1, block, stride, xj, n, 1, yi, n);
      if (i != j) gemm("NN", columns, k, rows, 1, block, stride, xi, n, 1, yj, n);
      return;
    }
    for (Index at = 0; at < Index{k} * n; at += n) {
      for (Index m = 0; m < rows; ++m) {
        const double* __restrict row = block + m * stride, weight = xi[at + m];
        for (Index c = 0; !at && c < columns; c += kLanes) __builtin_prefetch(row + c + kAhead);
        for (Index c = 0; i != j && c < columns; ++c) yj[at + c] += weight * row[c];
        yi[at + m] += dot(row, xj + at, columns);
      }
    }
  });
}

// The first few rows of each block of a matrix, side by side so that they are read at full speed.
class Rows {
 public:
  Rows(const Blocks& blocks, Matrix matrix, const Index* rows, const Index* columns) {
    size_t length = 0;
    const auto both_ways = [&](auto act) {
      blocks.each(matrix, [&](Index i, Index j, const double* block) {
        act(i, j, block, blocks.sizes[j], 1);
        if (i != j) act(j, i, block, 1, blocks.sizes[j]);
      });
    };
    both_ways(
        [&](Index i, Index j, const double*, Index, Index) { length += rows[i] * columns[j]; });
    values_.reserve(length), parts_.reserve(blocks.sizes.size() + 2 * blocks.a.size());
    both_ways([&](Index i, Index j, const double* block, Index down, Index across) {
      parts_.push_back(
          {int(blocks.starts[i]), int(blocks.starts[j]), int(rows[i]), int(columns[j])});
      for (Index m = 0; m < rows[i]; ++m) {
        for (Index n = 0; n < columns[j]; ++n) values_.push_back(block[m * down + n * across]);
      }
    });
  }

  // Subtracts these rows times x [k, n] from y.
  FOSLS_EACH_ISA void subtract(const double* x, Index k, Index n, double* y) const {
    const double* row = values_.data();
    for (const auto [top, left, rows, columns] : parts_) {
      for (int m = 0; m < rows; ++m, row += columns) {
        for (Index at = 0; at < k * n; at += n) y[at + top + m] -= dot(row, x + at + left, columns);
      }
    }
  }

 private:
  struct Part {
    int top, left, rows, columns;
  };
  std::vector<Part> parts_;
  std::vector<double> values_;
};

}  // namespace fosls

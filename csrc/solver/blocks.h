// A symmetric matrix of dense blocks, laid out by fosls_fast/_linalg/pattern.py.
#pragma once

#include <algorithm>
#include <vector>

#include "blas.h"
#include "lanes.h"

namespace fosls {

using Indices = std::vector<Index>;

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

// Adds the matrix times x to y, for the first `rows` and `columns` of each block, with rows ≤
// columns.
FOSLS_EACH_ISA inline void multiply(const Blocks& blocks, Matrix matrix, const Index* rows,
                                    const Index* columns, const double* x, double* y) {
  blocks.each(matrix, [&](Index i, Index j, const double* block) __attribute__((always_inline)) {
    const double *xi = x + blocks.starts[i], *xj = x + blocks.starts[j];
    double *yi = y + blocks.starts[i], *yj = y + blocks.starts[j];
    const Index mirrored = i == j ? 0 : rows[j];
    for (Index m = 0; m < (i == j ? rows[i] : columns[i]); ++m) {
      const double* row = block + m * blocks.sizes[j];
      const double weight = xi[m];
      for (Index n = 0; n < mirrored; ++n) yj[n] += weight * row[n];
      if (m >= rows[i]) continue;
      Lanes sum{}, p, q;
      Index n = 0;
      for (; n + kLanes <= columns[j]; n += kLanes) {
        load(p, row + n, kLanes), load(q, xj + n, kLanes), sum += p * q;
      }
      double rest = 0;
      for (; n < columns[j]; ++n) rest += row[n] * xj[n];
      yi[m] += total(sum) + rest;
    }
  });
}

}  // namespace fosls

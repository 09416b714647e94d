// The lower triangle of JᵀJ, half the work of a general product.
#pragma once

#include <atomic>
#include <vector>

#include "runtime.h"

namespace fosls {
namespace {

// Threads take square blocks of the result as they come free. One thread sums a block from the
// first row of J to the last, so the result does not depend on who took it.
template <class T>
void gram(const Context& context, const T* matrix, Index rows, Index columns, T* out) {
  constexpr int L = kLanes<T>, kPanel = kBlockSlabs * L, kLargestSide = 240;
  if (rows == 0 || columns == 0) return;
  const int workers =
      workers_for(context, 0.5 * rows * columns * columns / L, ceil_div(columns, kPanel));
  Index cuts = ceil_div(columns, kLargestSide);
  while (workers > 1 && cuts * cuts < 4 * workers) ++cuts;
  const int side = int(ceil_div(ceil_div(columns, cuts), kPanel) * kPanel);
  cuts = ceil_div(columns, side);

  struct Buffers {
    Matrix<T> left, right, sums;
  };
  std::vector<Buffers> buffers(workers);
  Arena<T>::lay_out(context, [&](Arena<T>& arena) {
    for (Buffers& b : buffers) {
      b = {arena.matrix(side, kDepth / L), arena.matrix(kDepth, side / L),
           arena.matrix(side, side / L)};
    }
  });

  const auto add_block = [&](const Buffers& b, Index top, Index first) {
    const int height = int(std::min<Index>(side, columns - top));
    const int width = int(std::min<Index>(side, columns - first));
    for (Index k = 0; k < rows; k += kDepth) {
      const int depth = int(std::min<Index>(kDepth, rows - k));
      pack_transposed(b.left, matrix + k * columns + top, columns, depth, height);
      pack(b.right, matrix + k * columns + first, columns, depth, width);
      for (int j = 0; j < width; j += kPanel) {
        const int skipped = top == first ? j : 0;
        multiply(b.sums.from(j / L, skipped), b.left.from(0, skipped), b.right.from(j / L, 0),
                 height - skipped, depth, int(ceil_div(std::min(kPanel, width - j), L)), k > 0);
      }
    }
    for (int i = 0; i < height; ++i) {
      add_row(out + (top + i) * columns + first, b.sums, i, top == first ? i + 1 : width);
    }
  };

  std::atomic<Index> next{0};
  in_parallel(context, workers, [&](int worker) {
    // Diagonal by diagonal from the far corner, so that the half blocks come last.
    for (Index task; (task = next++) < cuts * cuts;) {
      const Index j = task % cuts, i = j + cuts - 1 - task / cuts;
      if (i < cuts) add_block(buffers[worker], i * side, j * side);
    }
  });
}

}  // namespace
}  // namespace fosls

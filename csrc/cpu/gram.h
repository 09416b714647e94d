// The lower triangle of JᵀJ, half the work of a general product.
#pragma once

#include <atomic>
#include <vector>

#include "runtime.h"

namespace fosls {
namespace {

// J is packed a chunk of rows at a time. Threads then take square blocks of the result as they
// come free; one thread sums a whole block, so the result does not depend on which.
template <class T>
void gram(const Context& context, const T* matrix, Index rows, Index columns, T* out) {
  constexpr int L = kLanes<T>, kPanel = kBlockSlabs * L, kLargestSide = 192;
  if (rows == 0 || columns == 0) return;
  const Index chunk = ceil_div(rows, ceil_div(rows, 640));
  const int workers =
      workers_for(context, 0.5 * chunk * columns * columns / L, ceil_div(columns, kPanel));
  Index cuts = ceil_div(columns, kLargestSide);
  while (workers > 1 && cuts * cuts < 4 * workers) ++cuts;
  const int side = int(ceil_div(ceil_div(columns, cuts), kPanel) * kPanel);
  cuts = ceil_div(columns, side);

  // One matrix for each `side` columns, so that a block's factors are compact in memory.
  std::vector<Matrix<T>> left(cuts), right(cuts), sums(workers);
  Arena<T>::lay_out(context, [&](Arena<T>& arena) {
    for (Matrix<T>& m : left) m = arena.matrix(side, ceil_div(chunk, L));
    for (Matrix<T>& m : right) m = arena.matrix(chunk, side / L);
    for (Matrix<T>& m : sums) m = arena.matrix(side, side / L);
  });
  const auto extent = [&](Index cut) { return int(std::min<Index>(side, columns - cut * side)); };

  const auto add_block = [&](Matrix<T> block, Index i, Index j, int depth) {
    const int height = extent(i), width = extent(j);
    for (int k = 0; k < depth; k += kDepth) {
      for (int column = 0; column < width; column += kPanel) {
        const int top = i == j ? column : 0;
        multiply(block.from(column / L, top), left[i].from(k / L, top),
                 right[j].from(column / L, k), height - top, std::min(kDepth, depth - k),
                 int(ceil_div(std::min(kPanel, width - column), L)), k > 0);
      }
    }
    for (int row = 0; row < height; ++row) {
      T* const to = out + (i * side + row) * columns + j * side;
      if (row + 4 < height) prefetch(to + 4 * columns, width);
      add_row(to, block, row, i == j ? row + 1 : width);
    }
  };

  for (Index start = 0; start < rows; start += chunk) {
    const int depth = int(std::min(chunk, rows - start));
    in_parallel(context, workers, [&](int worker) {
      const auto [begin, end] = share(depth, L, worker, workers);
      for (Index k = begin; k < end; k += L) {
        for (Index i = 0; i < cuts; ++i) {
          const T* from = matrix + (start + k) * columns + i * side;
          gather(left[i][k / L], from, columns, filled<T>(end - k), extent(i));
          pack(right[i].from(0, k), from, columns, filled<T>(end - k), extent(i));
        }
      }
    });
    std::atomic<Index> next{0};
    in_parallel(context, workers, [&](int worker) {
      // Diagonal by diagonal from the far corner, so that the half blocks come last.
      for (Index task; (task = next++) < cuts * cuts;) {
        const Index j = task % cuts, i = j + cuts - 1 - task / cuts;
        if (i < cuts) add_block(sums[worker], i, j, depth);
      }
    });
  }
}

}  // namespace
}  // namespace fosls

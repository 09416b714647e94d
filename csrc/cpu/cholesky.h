// The Cholesky factor of a dense matrix. Torch's takes several times as long on AMD's processors.
#pragma once

#include <cmath>

#include "runtime.h"

namespace fosls {
namespace {

// Left-looking, on U = Lᵀ: a panel of rows loses the products of all rows above it in one
// multiplication, and is then solved against its own diagonal block, slab by slab.
template <class T>
void cholesky(const Context& context, const T* matrix, Index size, T* out) {
  constexpr int L = kLanes<T>, kPanel = 48;
  const int n = int(size), slabs = int(ceil_div(n, L));
  Matrix<T> u{}, above{};
  Arena<T>::lay_out(context, [&](Arena<T>& arena) {
    u = arena.matrix(n, slabs), above = arena.matrix(kPanel, slabs);
  });
  for (int k = 0; k < n; k += kPanel) {
    const int height = std::min(kPanel, n - k), first = k / L, own = int(ceil_div(height, L));
    transpose(above, u.from(first, 0), k, own);
    for (int s = 0; s < first; ++s) {
      for (int i = 0; i < height; ++i) above[s][i] = -above[s][i];
    }
    const auto entry = [&](int j, int i) { return u[first + i / L][k + j][i % L]; };
    T inverses[kPanel];  // of the pivots
    const auto finish = [&](int begin, int end) {
      for (int s = begin; s < end; ++s) {
        gather(u[s] + k, matrix + s * L * size + k, size, filled<T>(n - s * L), height);
      }
      multiply(u.from(begin, k), above, u.from(begin, 0), height, k, end - begin, true);
      for (int s = begin; s < end; ++s) {
        Vector<T>* const rows = u[s] + k;
        const int count = std::min(height, (s - first + 1) * L);
        for (int j = 0; j < count; ++j) {
          if (first + j / L == s) inverses[j] = 1 / std::sqrt(entry(j, j));
          const Vector<T> row = rows[j] *= inverses[j];
          for (int i = j + 1; i < count; ++i) rows[i] -= entry(j, i) * row;
        }
        scatter(out + s * L * size + k, rows, size, filled<T>(n - s * L), count);
      }
    };
    finish(first, first + own);
    const int rest = slabs - first - own;
    const int workers = workers_for(context, double(rest) * height * (k + height), rest);
    in_parallel(context, workers, [&](int worker) {
      const auto [begin, end] = share(rest, kBlockSlabs, worker, workers);
      if (begin < end) finish(first + own + int(begin), first + own + int(end));
    });
  }
}

}  // namespace
}  // namespace fosls

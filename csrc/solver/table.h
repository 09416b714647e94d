// The functions of a space at points, eight at a time. fosls_fast/_spaces/table.py describes each
// operation, and reference.py beside it has their twins.
//
// Legendre polynomials are cheaper to compute again than to read from memory, so only the rows of
// cells with a transform are kept.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "blas.h"
#include "lanes.h"

namespace fosls {

constexpr int kMostDegree = 40;

// The recurrence x P[n - 1] = b[n] P[n] + b[n - 1] P[n - 2], and 1 / b.
inline const auto kSteps = [] {
  std::array<std::array<double, 2>, kMostDegree + 1> steps{};
  for (int n = 1; n <= kMostDegree; ++n) {
    const double b = n / std::sqrt(4.0 * n * n - 1);
    steps[n] = {b, 1 / b};
  }
  return steps;
}();

struct Table {
  int d, slots;
  Index rows, points, unknowns, widest, enriched_points;
  const double *centres, *frames, *bends;         // by cell
  const Index *degrees, *sizes, *starts, *extra;  // extra is -1 without corner functions
  const Index* powers;                            // [polynomials, d]
  const Index *cells, *firsts;                    // by row
  const double *x, *normals;                      // [P, d]; [d, P], or null for whole gradients
  const double* corner;                           // [slots, 1 + d, enriched_points]
  std::vector<Index> corner_at, kept_at;          // by row; the latter is -1 if it is not kept
  Scratch kept;

  int components() const { return normals ? 2 : 1 + d; }
  Index count(Index row) const { return firsts[row + 1] - firsts[row]; }

  // t [n, c] for the points from the row's q-th on, with c either 1 or `components()`.
  template <int D>
  FOSLS_INLINE void tabulate(Index row, Index q, int c, Lanes* __restrict t) const {
    const Index cell = cells[row], at = firsts[row] + q, left = count(row) - q;
    const double* frame = frames + cell * D * D;
    Lanes y[D] = {}, normal[D] = {}, p[D][kMostDegree + 1], slope[D][kMostDegree + 1];
    Lanes turn[D][D], square{};  // the gradients of the cell's coordinates, and |y|²
    bool aligned = bends[cell] == 0;
    for (int a = 0; a < D; ++a) {
#pragma GCC unroll 8
      for (int i = 0; i < kLanes; ++i) y[a][i] = x[(at + (i < left ? i : 0)) * D + a];
      y[a] -= centres[cell * D + a];
      if (normals) load(normal[a], normals + a * points + at, left);
      square += y[a] * y[a];
      for (int b = 0; b < D; ++b) aligned &= a == b || frame[a * D + b] == 0;
    }
    for (int a = 0; a < D; ++a) {
      Lanes local{}, rate{}, before{}, slope_before{};  // rate: of local, along the derivative
      const double bend = a ? 0 : bends[cell];
      for (int b = 0; b < D; ++b) {
        turn[a][b] = frame[a * D + b] + 2 * bend * y[b];
        local += frame[a * D + b] * y[b], rate += turn[a][b] * normal[b];
      }
      local += bend * square;
      if (!normals) rate += aligned ? frame[a * D + a] : 1;
      p[a][0] = Lanes{} + 1, slope[a][0] = Lanes{};
      for (int n = 1; n <= degrees[cell]; ++n) {
        const auto [b, inverse] = kSteps[n];
        p[a][n] = (local * p[a][n - 1] - before) * inverse;
        slope[a][n] = (rate * p[a][n - 1] + local * slope[a][n - 1] - slope_before) * inverse;
        before = b * p[a][n - 1], slope_before = b * slope[a][n - 1];
      }
    }
    const int skipped = extra[cell] < 0 ? 0 : slots;
    for (Index i = 0, n = sizes[cell] - skipped; i < n; ++i) {
      const Index* e = powers + i * D;
      Lanes value = p[0][e[0]], g[D] = {slope[0][e[0]]}, *own = t + (i ? i + skipped : 0) * c;
#pragma GCC unroll 3
      for (int a = 1; a < D; ++a) {
        for (int b = 0; b < a; ++b) g[b] *= p[a][e[a]];
        g[a] = value * slope[a][e[a]], value *= p[a][e[a]];
      }
      own[0] = value;
      if (c == 1) continue;
      if (normals) {
        for (int a = 1; a < D; ++a) g[0] += g[a];
        own[1] = g[0];
      } else if (aligned) {
        for (int a = 0; a < D; ++a) own[1 + a] = g[a];
      } else {
        for (int b = 0; b < D; ++b) {
          own[1 + b] = Lanes{};
          for (int a = 0; a < D; ++a) own[1 + b] += turn[a][b] * g[a];
        }
      }
    }
    for (int i = 0; i < skipped; ++i) {
      Lanes jet[1 + D], along{};
      for (int a = 0; a <= D; ++a) {
        load(jet[a], corner + (i * (1 + D) + a) * enriched_points + corner_at[row] + q, left);
      }
      for (int a = 0; a < D; ++a) along += jet[1 + a] * normal[a];
      if (normals) jet[1] = along;
      for (int a = 0; a < c; ++a) t[(1 + i) * c + a] = jet[a];
    }
  }

  // The same, computed in `t` or else kept. Sets c to the components that the result has.
  FOSLS_INLINE const Lanes* chunk(Index row, Index q, int& c, Lanes* t) const {
    if (kept_at[row] >= 0) {
      return kept.get() + kept_at[row] + q / kLanes * sizes[cells[row]] * (c = components());
    }
    d == 1   ? tabulate<1>(row, q, c, t)
    : d == 2 ? tabulate<2>(row, q, c, t)
             : tabulate<3>(row, q, c, t);
    return t;
  }
};

// Writes weights [c, P] times each function's jet on one row to `out`, whose rows are `stride`
// apart. Scratch: [widest, c].
FOSLS_EACH_ISA inline void mix(const Table& table, Index row, const double* weights, int c,
                               double* out, Index stride, Lanes* scratch) {
  const Index count = table.count(row);
  for (Index q = 0; q < count; q += kLanes) {
    int step = c;
    const Lanes* t = table.chunk(row, q, step, scratch);
    Lanes w[4];
    for (int a = 0; a < std::min(c, 4); ++a) {
      load(w[a], weights + a * table.points + table.firsts[row] + q, count - q);
    }
    for (Index i = 0; i < table.sizes[table.cells[row]]; ++i) {
      Lanes sum{};
      for (int a = 0; a < std::min(c, 4); ++a) sum += w[a] * t[i * step + a];
      store(sum, out + i * stride + q, count - q);
    }
  }
}

// Writes a row's functions times an upper triangle to `out`.
FOSLS_EACH_ISA inline void transform(const Table& table, Index row, const double* triangle,
                                     Lanes* out) {
  const Index n = table.sizes[table.cells[row]];
  int c = table.components();
  for (Index q = 0; q < table.count(row); q += kLanes, out += n * c) {
    table.chunk(row, q, c, out);
    for (Index j = n - 1; j >= 0; --j) {
      Lanes sum[4] = {};
      for (Index i = 0; i <= j; ++i) {
#pragma GCC unroll 4
        for (int a = 0; a < 4; ++a) {
          if (a < c) sum[a] += triangle[i * n + j] * out[i * c + a];
        }
      }
#pragma GCC unroll 4
      for (int a = 0; a < 4; ++a) {
        if (a < c) out[j * c + a] = sum[a];
      }
    }
  }
}

// out [k, c, P] for functions [k, N]. Scratch: [widest, c].
FOSLS_EACH_ISA inline void jets(const Table& table, const double* functions, Index k, int c,
                                double* out, Lanes* scratch) {
  for (Index row = 0; row < table.rows; ++row) {
    const Index cell = table.cells[row], n = table.sizes[cell], count = table.count(row);
    for (Index q = 0; q < count; q += kLanes) {
      int stride = c;
      const Lanes* t = table.chunk(row, q, stride, scratch);
      for (Index f = 0; f < k; ++f) {
        const double* u = functions + f * table.unknowns + table.starts[cell];
        Lanes sum[4] = {};
        for (Index i = 0; i < n; ++i) {
#pragma GCC unroll 4
          for (int a = 0; a < 4; ++a) {
            if (a < c) sum[a] += u[i] * t[i * stride + a];
          }
        }
#pragma GCC unroll 4
        for (int a = 0; a < 4; ++a) {
          if (a < c)
            store(sum[a], out + (f * c + a) * table.points + table.firsts[row] + q, count - q);
        }
      }
    }
  }
}

// Adds to out [k, N], for an integrand [k, c, P]. Scratch: [widest, c + k].
FOSLS_EACH_ISA inline void integrate(const Table& table, const double* integrand, const double* w,
                                     Index k, int c, double* out, Lanes* scratch) {
  Lanes* __restrict sums = scratch + table.widest * c;
  for (Index row = 0; row < table.rows; ++row) {
    const Index cell = table.cells[row], n = table.sizes[cell], count = table.count(row);
    for (Index i = 0; i < k * n; ++i) sums[i] = Lanes{};
    for (Index q = 0; q < count; q += kLanes) {
      int stride = c;
      const Lanes* t = table.chunk(row, q, stride, scratch);
      const Index at = table.firsts[row] + q;
      Lanes weight, v[4] = {};
      load(weight, w + at, count - q);
      for (Index f = 0; f < k; ++f) {
#pragma GCC unroll 4
        for (int a = 0; a < 4; ++a) {
          if (a < c)
            load(v[a], integrand + (f * c + a) * table.points + at, count - q), v[a] *= weight;
        }
        for (Index i = 0; i < n; ++i) {
          Lanes sum = sums[f * n + i];
#pragma GCC unroll 4
          for (int a = 0; a < 4; ++a) {
            if (a < c) sum += v[a] * t[i * stride + a];
          }
          sums[f * n + i] = sum;
        }
      }
    }
    for (Index f = 0; f < k; ++f) {
      double* own = out + f * table.unknowns + table.starts[cell];
      for (Index i = 0; i < n; ++i) own[i] += total(sums[f * n + i]);
    }
  }
}

// The weights of value·uv + (left·∇u) v + u (right·∇v) + ∇u·tensor ∇v at P points; any may be null.
struct Integrand {
  const double *value, *left, *right, *tensor;  // [P]; [r, P] twice; [1 or r², P]
  bool scalar;
  Index points;
};

constexpr int kDepth = 96;  // vectors of each function that one matrix product sums over

// Adds one row's block for u of `a` and v of `b`. Scratch: [widest of both, 2 kDepth + 8].
FOSLS_EACH_ISA inline void product(const Table& a, const Table& b, Index row, const Integrand& f,
                                   double* block, Lanes* scratch) {
  const Index i_cell = a.cells[row], j_cell = b.cells[row], count = b.count(row);
  const int m = a.sizes[i_cell], n = b.sizes[j_cell], r = std::min(a.components() - 1, 3);
  const int each = (f.value != nullptr) + (f.left != nullptr) + (f.tensor ? r : 0);
  const int depth = std::min<Index>(kDepth / each, (count + kLanes - 1) / kLanes) * each;
  Lanes *us = scratch + 4 * (m + n), *vs = us + m * depth;  // the block is us vsᵀ
  for (Index q = 0, k = 0; q < count; q += kLanes) {
    int ca = f.left || f.tensor ? 1 + r : 1, cb = ca;
    const Lanes* u = a.chunk(row, q, ca, scratch);
    const Lanes* v = &a == &b ? (cb = ca, u) : b.chunk(row, q, cb, scratch + 4 * m);
    const Index at = b.firsts[row] + q, left = count - q;
    Lanes w[4];
    if (f.value) {
      load(w[0], f.value + at, left);
      for (int s = 0; f.right && s < r; ++s) load(w[1 + s], f.right + s * f.points + at, left);
      for (int i = 0; i < m; ++i) us[i * depth + k] = u[i * ca];
      for (int j = 0; j < n; ++j) {
        Lanes sum = w[0] * v[j * cb];
        for (int s = 1; f.right && s <= r; ++s) sum += w[s] * v[j * cb + s];
        vs[j * depth + k] = sum;
      }
      ++k;
    }
    if (f.left) {
      for (int s = 0; s < r; ++s) load(w[s], f.left + s * f.points + at, left);
      for (int j = 0; j < n; ++j) vs[j * depth + k] = v[j * cb];
      for (int i = 0; i < m; ++i) {
        Lanes sum{};
        for (int s = 0; s < r; ++s) sum += w[s] * u[i * ca + 1 + s];
        us[i * depth + k] = sum;
      }
      ++k;
    }
    for (int s = 0; f.tensor && s < r; ++s, ++k) {
      const int first = f.scalar ? s : 0, terms = f.scalar ? 1 : r;
      for (int t = 0; t < terms; ++t) {
        load(w[t], f.tensor + (f.scalar ? 0 : s * r + t) * f.points + at, left);
      }
      for (int i = 0; i < m; ++i) us[i * depth + k] = u[i * ca + 1 + s];
      for (int j = 0; j < n; ++j) {
        Lanes sum{};
        for (int t = 0; t < terms; ++t) sum += w[t] * v[j * cb + 1 + first + t];
        vs[j * depth + k] = sum;
      }
    }
    if (k < depth && left > kLanes) continue;
    // The block (i, j) is stored for i ≥ j. A periodic cell that meets itself takes both halves.
    const auto *p = reinterpret_cast<double*>(us), *t = reinterpret_cast<double*>(vs);
    const int ld = depth * kLanes;
    if (i_cell >= j_cell) gemm("TN", n, m, k * kLanes, 1, t, ld, p, ld, 1, block, n);
    if (i_cell <= j_cell && &a != &b) gemm("TN", m, n, k * kLanes, 1, p, ld, t, ld, 1, block, m);
    k = 0;
  }
}

}  // namespace fosls

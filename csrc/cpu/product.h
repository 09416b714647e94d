// The matrix products of a program, on blocks of sums that fill the registers.
#pragma once

#include "matrix.h"

namespace fosls {
namespace {

// A row of a tile is this many vectors, so a vector of units is the right factor of a product just
// as it lies.
constexpr int kRowVectors = kBlockSlabs;

template <class T>
constexpr int kRowPoints = kRowVectors * kLanes<T>;

// sums += Σ_k left(i, k) right[k], where left(i, k) is left[i kDown + k kAcross].
template <int kDown, int kAcross, class T, int R, int C>
FOSLS_INLINE void add_products(Vector<T> (&sums)[R][C], const T* left, const Vector<T>* right,
                               int depth) {
  _Pragma("GCC unroll 4") for (int k = 0; k < depth; ++k, left += kAcross, right += C) {
    Vector<T> factors[C];
    FOSLS_UNROLL
    for (int j = 0; j < C; ++j) factors[j] = right[j];
    FOSLS_UNROLL
    for (int i = 0; i < R; ++i) {
      FOSLS_UNROLL
      for (int j = 0; j < C; ++j) sums[i][j] += left[i * kDown] * factors[j];
    }
  }
}

// to = W from, on `blocks` blocks of R rows. W is packed [block][depth][R].
template <class T, int R, int>
struct ApplyBlocks {
  static void run(Vector<T>* to, const T* weights, const Vector<T>* from, int blocks, int depth) {
    constexpr int C = kRowVectors;
    for (; blocks--; weights += R * depth, to += R * C) {
      Vector<T> sums[R][C];
      FOSLS_UNROLL
      for (int n = 0; n < R * C; ++n) sums[n / C][n % C] = Vector<T>{};
      add_products<1, R>(sums, weights, from, depth);
      FOSLS_UNROLL
      for (int n = 0; n < R * C; ++n) to[n] = sums[n / C][n % C];
    }
  }
};

constexpr int kApplyRows = block_rows(kRowVectors);

// Packs weights whose entry (i, k) is from[i down + k across].
template <class T>
void pack_weights(T* to, const T* from, int rows, int depth, Index down, Index across) {
  even_blocks<kApplyRows>(rows, [&](int row, int height, int blocks) {
    for (; blocks--; row += height) {
      for (int k = 0; k < depth; ++k) {
        for (int i = 0; i < height; ++i) *to++ = from[(row + i) * down + k * across];
      }
    }
  });
}

template <class T>
void apply_weights(Vector<T>* to, const T* weights, const Vector<T>* from, int rows, int depth) {
  even_blocks<kApplyRows>(rows, [&](int row, int height, int blocks) {
    kBlocks<ApplyBlocks, T, kApplyRows, 1>[height - 1](
        to + row* kRowVectors, weights + Index(row)* depth, from, blocks, depth);
  });
}

// to[point][j] = units j L to j L + L - 1 of `from` at each point, for j < `columns`. Past the
// `units` there are zeros.
template <class T>
void transpose_units(Vector<T>* to, const Vector<T>* from, int units, int columns) {
  constexpr int L = kLanes<T>;
  for (int j = 0; j < columns; ++j, from += L * kRowVectors, units -= L) {
    for (int g = 0; g < kRowVectors; ++g) {
      const auto square = [&](int count) __attribute__((always_inline)) {
        Vector<T> v[L];
        FOSLS_UNROLL
        for (int i = 0; i < L; ++i) v[i] = i < count ? from[i * kRowVectors + g] : Vector<T>{};
        transpose<T>(v);
        FOSLS_UNROLL
        for (int i = 0; i < L; ++i) to[(g * L + i) * columns + j] = v[i];
      };
      units >= L ? square(L) : square(units);  // a whole one needs no test per row
    }
  }
}

// to [rows][C] += Σ_pairs Σ_points p(row, point) panel[pair][point], on `blocks` blocks of R rows.
template <class T, int R, int C>
struct OuterBlocks {
  static void run(Vector<T>* to, const T* rows, const Pair* pairs, int count,
                  const Vector<T>* panel, int blocks) {
    constexpr int P = kRowPoints<T>;
    if constexpr (R <= block_rows(C)) {
      for (; blocks--; rows += R * P, to += R * C) {
        Vector<T> sums[R][C];
        FOSLS_UNROLL
        for (int n = 0; n < R * C; ++n) sums[n / C][n % C] = Vector<T>{};
        for (int s = 0; s < count; ++s) {
          add_products<P, 1>(sums, rows + Index(pairs[s].p) * P, panel + s * P * C, P);
        }
        FOSLS_UNROLL
        for (int n = 0; n < R * C; ++n) to[n] += sums[n / C][n % C];
      }
    }
  }
};

// Calls body(first column, columns) for the panels of a matrix with `depth` numbers in a row. A sum
// of outer products is kept panel after panel, each [rows][columns] vectors.
template <class T, class Body>
FOSLS_INLINE void each_panel(int depth, Body&& body) {
  even_blocks<kRowVectors>(ceil_div(depth, kLanes<T>), [&](int column, int columns, int panels) {
    for (; panels--; column += columns) body(column, columns);
  });
}

// sum += Σ_points Σ_pairs p qᵀ. `scratch` holds a panel for each pair.
template <class T>
void add_outer(Vector<T>* sum, const Vector<T>* arena, const Pair* pairs, int count, int rows,
               int depth, Vector<T>* scratch) {
  constexpr int L = kLanes<T>, P = kRowPoints<T>;
  each_panel<T>(depth, [&](int column, int columns) {
    for (int s = 0; s < count; ++s) {
      transpose_units<T>(scratch + s * P * columns,
                         arena + Index(pairs[s].q + column * L) * kRowVectors, depth - column * L,
                         columns);
    }
    row_blocks(rows, columns, [&](int row, int height, int n) {
      kBlocks<OuterBlocks, T, kMostBlockRows, kRowVectors>[(height - 1) * kRowVectors + columns -
                                                           1](
          sum + Index(column)* rows + row* columns,
          reinterpret_cast<const T*>(arena) + Index(row)* P, pairs, count, scratch, n);
    });
  });
}

}  // namespace
}  // namespace fosls

// One matrix layout, and the products of it that all kernels are made of.
#pragma once

#include <array>

#include "vector.h"

namespace fosls {
namespace {

// A matrix cut into slabs, each one vector wide, with the rows of a slab consecutive in memory.
// A product can then take any matrix as its left factor, right factor or result, with no packing.
template <class T>
struct Matrix {
  Vector<T>* data;
  Index stride;  // from one slab to the next, in vectors

  Vector<T>* operator[](Index slab) const { return data + slab * stride; }
  Matrix from(Index slab, Index row) const { return {data + slab * stride + row, stride}; }
};

// Cuts `count` into the fewest blocks of at most `Largest`, as equal as can be, so that no thin
// remainder runs slowly. Calls body(start, size, blocks) for each of the one or two sizes.
template <int Largest, class Body>
FOSLS_INLINE void even_blocks(unsigned count, Body&& body) {
  const unsigned blocks = (count + Largest - 1) / Largest;
  if (blocks == 1 || count % Largest == 0)
    return body(0, blocks == 1 ? int(count) : Largest, int(blocks));
  const unsigned size = count / blocks, longer = count % blocks;
  if (longer) body(0, int(size + 1), int(longer));
  body(int(longer * (size + 1)), int(size), int(blocks - longer));
}

// Kernel<R, C>::run for each block size up to Rows by Columns, at [(R - 1) Columns + C - 1].
template <template <class, int, int> class Kernel, class T, int Columns, int... I>
constexpr auto block_table(std::integer_sequence<int, I...>) {
  return std::array{&Kernel<T, I / Columns + 1, I % Columns + 1>::run...};
}

template <template <class, int, int> class Kernel, class T, int Rows, int Columns>
constexpr auto kBlocks =
    block_table<Kernel, T, Columns>(std::make_integer_sequence<int, Rows * Columns>{});

// Stops the compiler from keeping each address derived from `pointer` in a register of its own.
template <class T>
FOSLS_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// The sums of a block fill three quarters of the registers.
constexpr int kBlockSlabs = 3, kMostBlockRows = 8;
constexpr int block_rows(int slabs) { return std::min(kRegisters * 3 / 4 / slabs, kMostBlockRows); }

// `even_blocks` for the rows of blocks that are this many vectors wide.
template <class Body>
FOSLS_INLINE void row_blocks(int rows, int slabs, Body&& body) {
  if (slabs == 3) return even_blocks<block_rows(3)>(rows, body);
  if (slabs == 2) return even_blocks<block_rows(2)>(rows, body);
  even_blocks<block_rows(1)>(rows, body);
}

// A panel of the right factor, kBlockSlabs by kDepth, takes half of a 48 KB first-level cache;
// kBand rows of the left factor stay in the second level while the panels pass.
constexpr int kDepth = 128, kBand = 256;

// sums = a b, for R rows of a and C slabs of b.
template <class T, int R, int C>
FOSLS_INLINE void multiply_block(Vector<T> (&sums)[C][R], Matrix<T> a, Matrix<T> b, int depth) {
  constexpr int L = kLanes<T>;
  FOSLS_UNROLL
  for (int n = 0; n < C * R; ++n) sums[n / R][n % R] = Vector<T>{};
  const Vector<T>*left = a.data, *right = b.data;
  const auto step = [&](int k) FOSLS_LAMBDA {
    Vector<T> factors[C];
    FOSLS_UNROLL
    for (int j = 0; j < C; ++j) factors[j] = right[j * b.stride + k];
    FOSLS_UNROLL
    for (int i = 0; i < R; ++i) {
      FOSLS_UNROLL
      for (int j = 0; j < C; ++j)
        sums[j][i] += reinterpret_cast<const T*>(left + i)[k] * factors[j];
    }
  };
  for (; depth >= L; depth -= L, left += a.stride, right += L) {
    _Pragma("GCC unroll 4") for (int k = 0; k < L; ++k) step(k);
  }
  for (int k = 0; k < depth; ++k) step(k);
}

// c (+)= a b on `blocks` blocks, one under another, of R rows by C slabs.
template <class T, int R, int C>
struct MultiplyBlocks {
  static void run(Matrix<T> c, Matrix<T> a, Matrix<T> b, int blocks, int depth, bool add) {
    if (R > block_rows(C)) return;  // never asked for
    for (int row = 0; row < blocks * R; row += R) {
      Vector<T> sums[C][R];
      multiply_block(sums, a.from(0, row), b, depth);
      FOSLS_UNROLL
      for (int j = 0; j < C; ++j) {
        Vector<T>* const out = opaque(c[j] + row);
        if (add) {
          FOSLS_UNROLL
          for (int i = 0; i < R; ++i) sums[j][i] += out[i];
        }
        FOSLS_UNROLL
        for (int i = 0; i < R; ++i) out[i] = sums[j][i];
      }
    }
  }
};

// c = a b, or with `add` c += a b. c has `rows` rows and `slabs` slabs; b has `depth` rows.
template <class T>
void multiply(Matrix<T> c, Matrix<T> a, Matrix<T> b, int rows, int depth, int slabs, bool add) {
  constexpr auto& kernels = kBlocks<MultiplyBlocks, T, kMostBlockRows, kBlockSlabs>;
  for (int band = 0; band < rows; band += kBand) {
    for (int k = 0; k < depth; k += kDepth) {
      even_blocks<kBlockSlabs>(slabs, [&](int slab, int width, int panels) {
        for (; panels--; slab += width) {
          row_blocks(std::min(kBand, rows - band), width, [&](int row, int height, int n) {
            kernels[(height - 1) * kBlockSlabs + width - 1](
                c.from(slab, band + row), a.from(k / kLanes<T>, band + row), b.from(slab, k), n,
                std::min(kDepth, depth - k), add || k > 0);
          });
        }
      });
    }
  }
}

// `correlate` on `blocks` blocks, side by side, of R by C sums.
template <class T, int R, int C>
struct CorrelateBlocks {
  static void run(Matrix<T> c, Matrix<T> a, Matrix<T> b, int blocks, int slabs) {
    for (int column = 0; column < blocks * C; column += C) {
      Vector<T> sums[R][C];
      FOSLS_UNROLL
      for (int i = 0; i < R * C; ++i) sums[i / C][i % C] = Vector<T>{};
      const Vector<T>*left = a.data, *right = b.data + column;
      for (int slab = 0; slab < slabs; ++slab, left += a.stride, right += b.stride) {
        FOSLS_UNROLL
        for (int i = 0; i < R * C; ++i) sums[i / C][i % C] += left[i / C] * right[i % C];
      }
      FOSLS_UNROLL
      for (int i = 0; i < R * C; ++i) opaque(c[i / C] + column)[i % C] += sums[i / C][i % C];
    }
  }
};

// c[i][j] += Σ_slab a[slab][i] b[slab][j], lane by lane: a bᵀ, but for a last sum over the lanes.
template <class T>
void correlate(Matrix<T> c, Matrix<T> a, Matrix<T> b, int a_rows, int b_rows, int slabs) {
  constexpr int kSide = kRegisters == 32 ? 5 : 3;
  constexpr auto& kernels = kBlocks<CorrelateBlocks, T, kSide, kSide>;
  even_blocks<kSide>(a_rows, [&](int i, int height, int strips) {
    for (; strips--; i += height) {
      even_blocks<kSide>(b_rows, [&](int j, int width, int n) {
        kernels[(height - 1) * kSide + width - 1](c.from(i, j), a.from(0, i), b.from(0, j), n,
                                                  slabs);
      });
    }
  });
}

// to = fromᵀ, where `from` has `rows` rows and `slabs` slabs.
template <class T>
void transpose(Matrix<T> to, Matrix<T> from, int rows, int slabs) {
  constexpr int L = kLanes<T>;
  for (int slab = 0; slab < slabs; ++slab) {
    for (int row = 0; row < rows; row += L) {
      const auto square = [&](int count) __attribute__((always_inline)) {
        Vector<T> v[L];
        load_transposed<T>(v, from[slab] + row, count);
        FOSLS_UNROLL
        for (int i = 0; i < L; ++i) to[row / L][slab * L + i] = v[i];
      };
      rows - row >= L ? square(L) : square(rows - row);  // a whole one needs no test per row
    }
  }
}

// A row-major array, whose rows lie `stride` apart, as a Matrix.
template <class T>
void pack(Matrix<T> to, const T* from, Index stride, int rows, int columns) {
  for (int i = 0; i < rows; ++i, from += stride) {
    for (int j = 0; j < columns; j += kLanes<T>) {
      to[j / kLanes<T>][i] = load(from + j, filled<T>(columns - j));
    }
  }
}

template <class T>
void pack_transposed(Matrix<T> to, const T* from, Index stride, int rows, int columns) {
  for (int i = 0; i < rows; i += kLanes<T>) {
    gather(to[i / kLanes<T>], from + i * stride, stride, filled<T>(rows - i), columns);
  }
}

// Adds the first `columns` elements of a Matrix's row to an array.
template <class T>
FOSLS_INLINE void add_row(T* to, Matrix<T> from, int row, int columns) {
  for (int j = 0; j < columns; j += kLanes<T>) {
    const int n = filled<T>(columns - j);
    store(to + j, load(to + j, n) + from[j / kLanes<T>][row], n);
  }
}

}  // namespace
}  // namespace fosls

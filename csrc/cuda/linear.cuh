// A tile's linear layers: forward, back, and the derivatives in their parameters.
//
// Wide layers are packed in blocks of 32 × 32, each in the order in which a warp's lanes hold it:
// [e][i][lane] quads, for row i of quad g and the columns of quad 2t + e. Thin layers, whose one
// side is the few inputs or outputs, are packed [thin side][padded wide side] and take plain FMAs.
#pragma once

#include "product.cuh"

namespace fosls::cuda {

// The sizes of a tile and of its arrays: wide ones [row][stride], thin ones [column][thin_stride].
// Rows from points × count to `rows` are zero in all of them.
struct Extent {
  int points, count, rows, stride, thin_stride;
};

// y = x Wᵀ, for a packed W [outputs, inputs].
template <class T>
FOSLS_DEVICE void multiply(Engine engine, const Extent& tile, T* y, const T* x, const T* weight,
                           int outputs, int inputs) {
  const int steps = padded(inputs) / 16;
  share_pairs(padded(outputs) / 32, tile.rows / 32, [&](int m, int n) {
    const T *blocks = weight + m * steps * 512, *rows = x + 32 * n * tile.stride;
    const auto a = [&](int step, int g, int t) {
      const T* from = blocks + step * 512 + (4 * g + t) * kVector<T>;
      return Operand<T>{
          {load<32>(from), load<32>(from + 128), load<32>(from + 256), load<32>(from + 384)}};
    };
    const auto b = [&](int step, int g, int t) {
      const T* from = rows + g * tile.stride + (step >> 1) * 32 + (2 * t + (step & 1)) * kVector<T>;
      const int down = 8 * tile.stride;
      return Operand<T>{
          {load(from), load(from + down), load(from + 2 * down), load(from + 3 * down)}};
    };
    const Block<T> c = product<T>(engine, steps, a, b);
    const int g = thread() % 32 / 4, t = thread() % 4;
    T* to = y + (32 * n + 2 * t) * tile.stride + 32 * m + place<T>(g);
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      const int j = row / 2, e = row % 2;
      store(to + (8 * j + e) * tile.stride,
            Quad<T>{{c.at[0][e][j], c.at[1][e][j], c.at[2][e][j], c.at[3][e][j]}});
    }
  });
}

// sum += dzᵀ h, packed like W [outputs, inputs].
template <class T>
FOSLS_DEVICE void wide_gradient(Engine engine, const Extent& tile, T* sum, bool first, const T* dz,
                                const T* h, int outputs, int inputs) {
  const auto columns = [&](const T* array) {
    return [array, stride = tile.stride](int step, int g, int t) {
      const T* from = array + (16 * step + 2 * t) * stride + g * kVector<T>;
      const Quad<T> rows[4] = {load(from), load(from + stride), load(from + 8 * stride),
                               load(from + 9 * stride)};
      Operand<T> transposed;
#pragma unroll
      for (int n = 0; n < 16; ++n) transposed.at[n / 4][n % 4] = rows[n % 4][n / 4];
      return transposed;
    };
  };
  const int across = padded(inputs) / 32;
  share_pairs(across, padded(outputs) / 32, [&](int k, int m) {
    const Block<T> c =
        product<T>(engine, tile.rows / 16, columns(dz + 32 * m), columns(h + 32 * k));
    T* to = sum + (m * across + k) * 1024 + thread() % 32 * kVector<T>;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const T(&row)[4] = c.at[n % 4][n / 4];
      deposit<32>(to + 128 * n, Quad<T>{{row[0], row[1], row[2], row[3]}}, first);
    }
  });
}

// wide = thin W, for W [columns][width].
template <class T>
FOSLS_DEVICE void expand(const Extent& tile, T* wide, const T* thin, const T* weight, int columns,
                         int width) {
  share_quads<T>(width, [&](int column, int first, int step) {
#pragma unroll 1
    for (int q = first; q < tile.rows / 4; q += step) {
      const T *x = thin + place<T>(q), *w = weight + column;
      Quad<T> sum[4] = {};
#pragma unroll 1
      for (int c = 0; c < columns; ++c, x += tile.thin_stride, w += padded(width)) {
        const Quad<T> rows = load(x), units = load(w);
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] += rows[i] * units;
      }
      T* const to = wide + place<T>(q) * tile.stride + column;
#pragma unroll
      for (int i = 0; i < 4; ++i) store(to + place<T>(0, i) * tile.stride, sum[i]);
    }
  });
}

// Calls emit(row, c, value) for each entry of wide Wᵀ, for W [columns][width].
template <class T, class Emit>
FOSLS_DEVICE void contract(const Extent& tile, const T* wide, const T* weight, int columns,
                           int width, Emit&& emit) {
  share_pairs(tile.rows / 32, columns, [&](int n, int c) {
    const int row = 32 * n + thread() % 32;
    const T *x = wide + row * tile.stride, *w = weight + c * padded(width);
    Quad<T> sum{};
#pragma unroll 1
    for (int block = 0; block < width; block += 32) {
#pragma unroll
      for (int q = 0; q < 8; ++q)
        sum += load(x + block + place<T>(q)) * load(w + block + place<T>(q));
    }
    if (row < tile.points * tile.count) emit(row, c, (sum[0] + sum[1]) + (sum[2] + sum[3]));
  });
}

// sum [columns][width] += thinᵀ wide.
template <class T>
FOSLS_DEVICE void thin_gradient(const Extent& tile, T* sum, bool first, const T* thin,
                                const T* wide, int columns, int width) {
  share_quads<T>(width, [&](int column, int begin, int step) {
#pragma unroll 1
    for (int c = begin; c < columns; c += step) {
      Quad<T> total{};
#pragma unroll 1
      for (int block = 0; block < tile.rows; block += 32) {
        const T *x = thin + c * tile.thin_stride + block, *y = wide + block * tile.stride + column;
        Quad<T> part{};
#pragma unroll
        for (int q = 0; q < 8; ++q) {
          const Quad<T> rows = load(x + place<T>(q));
#pragma unroll
          for (int i = 0; i < 4; ++i) part += rows[i] * load(y + place<T>(q, i) * tile.stride);
        }
        total += part;
      }
      deposit(sum + c * padded(width) + column, total, first);
    }
  });
}

// A wide or a thin array, read one number at a time.
template <class T>
struct View {
  const T* data;
  int down, across;

  FOSLS_DEVICE T operator()(int row, int column) const {
    return data[row * down + column * across];
  }
};

template <class T>
FOSLS_DEVICE void bias_gradient(const Extent& tile, T* sum, bool first, View<T> dz, int outputs) {
  share_range(outputs, [&](int m) {
    T total = 0;
#pragma unroll 4
    for (int p = 0; p < tile.points; ++p) total += dz(p * tile.count, m);
    deposit(sum + m, total, first);
  });
}

// A layer's columns of the Jacobian: its gradient at each point, not summed over them.
template <class T>
FOSLS_DEVICE void jacobian_columns(const Extent& tile, T* matrix, Index parameters,
                                   const Stage& stage, View<T> dz, View<T> h) {
  share_range(stage.weight_at < 0 ? 0 : stage.outputs * stage.inputs, [&](int entry) {
    const int m = entry / stage.inputs, k = entry % stage.inputs;
#pragma unroll 1
    for (int p = 0, row = 0; p < tile.points; ++p) {
      T total = 0;
#pragma unroll 2
      for (int s = 0; s < tile.count; ++s, ++row) total += dz(row, m) * h(row, k);
      matrix[p * parameters + stage.weight_at + entry] = total;
    }
  });
  share_range(stage.bias_at < 0 ? 0 : stage.outputs, [&](int m) {
#pragma unroll 1
    for (int p = 0; p < tile.points; ++p) {
      matrix[p * parameters + stage.bias_at + m] = dz(p * tile.count, m);
    }
  });
}

}  // namespace fosls::cuda

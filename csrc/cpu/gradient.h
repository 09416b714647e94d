// From a backward sweep to the parameters: summed over points, or as rows of a Jacobian.
#pragma once

#include "tile.h"

namespace fosls {
namespace {

// One thread's sum of the parameter gradient.
template <class T>
class Gradient {
  static constexpr int L = kLanes<T>;
  // Summing in two stages keeps float32 accurate over millions of points.
  static constexpr int kGroupsPerFlush = 256;

 public:
  explicit Gradient(const Network<T>& net) : net_(net), sums_(net.depth), biases_(net.depth) {}

  // `flat` [P] is where the result goes; null takes it from the arena.
  void place(Arena<T>& arena, T* flat) {
    flat_ = flat ? flat : reinterpret_cast<T*>(arena.vectors(ceil_div(net_.parameters, L)));
    for (int l = 0; l < net_.depth; ++l) {
      const Layer<T>& layer = net_.layers[l];
      if (layer.bias_at >= 0) biases_[l] = arena.vectors(layer.outputs);
      if (layer.weight_at < 0) continue;
      const int whole = by_vector(layer);
      sums_[l].weight = arena.matrix(layer.outputs, ceil_div(whole, L));
      sums_[l].rest = arena.dense_matrix(layer.inputs - whole, layer.outputs);
    }
  }

  void begin() { std::fill_n(flat_, net_.parameters, T(0)); }

  // Runs the tile's backward sweep and adds its gradient.
  void add(Tile<T>& tile) {
    const bool fresh = groups_ == 0;
    for (int l = 0; fresh && l < net_.depth; ++l) {
      if (biases_[l]) std::fill_n(biases_[l], net_.layers[l].outputs, Vector<T>{});
    }
    const auto visit = [&](int l, Matrix<T> dz) {
      const Layer<T>& layer = net_.layers[l];
      const auto [weight, rest] = sums_[l];
      const int out = layer.outputs, whole = by_vector(layer), thin = layer.inputs - whole;
      if (!weight.data) return;
      if (whole) {
        multiply(weight, dz, tile.entering_transposed(l, whole), out, tile.slabs() * L,
                 int(ceil_div(whole, L)), !fresh);
      }
      if (thin) {
        if (fresh) std::fill_n(rest.data, Index(thin) * out, Vector<T>{});
        correlate(rest, dz, tile.entering(l).from(0, whole), out, thin, tile.slabs());
      }
    };
    tile.backward(visit, biases_.data());
    if ((groups_ += tile.groups()) >= kGroupsPerFlush) flush();
  }

  void flush() {
    if (std::exchange(groups_, 0) == 0) return;
    for (int l = 0; l < net_.depth; ++l) {
      const Layer<T>& layer = net_.layers[l];
      const auto [weight, rest] = sums_[l];
      const Index in = layer.inputs, out = layer.outputs, whole = by_vector(layer);
      if (biases_[l]) add_lanes(flat_ + layer.bias_at, biases_[l], out);
      if (!weight.data) continue;
      T* const to = flat_ + layer.weight_at;
      if (!whole) add_lanes(to, rest.data, in * out);
      for (int i = 0; whole && i < out; ++i) {
        add_row(to + i * in, weight, i, int(whole));
        add_lanes(to + i * in + whole, rest[i], in - whole);
      }
    }
  }

  const T* flat() const { return flat_; }

 private:
  // The inputs whose sums lie along vectors. Each weight of the others has a vector of sums, which
  // needs no transpose and pads no width, but takes L times the memory: right for thin layers, for
  // small ones that would be padded, and for a few inputs left over from whole vectors.
  static int by_vector(const Layer<T>& layer) {
    const int in = layer.inputs;
    if (std::min(in, layer.outputs) <= 8 || (Index(in) * layer.outputs <= 2000 && in % L)) return 0;
    return in % L <= L / 2 ? in - in % L : in;
  }

  struct Sums {
    Matrix<T> weight{}, rest{};
  };
  const Network<T>& net_;
  std::vector<Sums> sums_;
  std::vector<Vector<T>*> biases_;
  T* flat_ = nullptr;
  int groups_ = 0;
};

// Runs the tile's backward sweep and writes point n's gradient [P] at matrix + n stride.
template <class T>
void write_jacobian(T* matrix, Index stride, const Network<T>& net, Tile<T>& tile) {
  constexpr int L = kLanes<T>;
  const int count = tile.streams();
  tile.backward([&](int l, Matrix<T> dz) {
    const Layer<T>& layer = net.layers[l];
    const int in = layer.inputs, out = layer.outputs;
    const Matrix<T> h = layer.weight_at >= 0 ? tile.entering_transposed(l, in) : Matrix<T>{};
    for (int g = 0, slab = 0; g < tile.groups(); ++g, slab += count) {
      T* const rows = matrix + tile.point(g) * stride;
      if (layer.bias_at >= 0) scatter(rows + layer.bias_at, dz[slab], stride, tile.lanes(g), out);
      for (int lane = 0; h.data && lane < tile.lanes(g); ++lane) {
        T* to = rows + lane * stride + layer.weight_at;
        for (int i = 0; i < out; ++i, to += in) {
          for (int j = 0; j < in; j += L) {
            Vector<T> sum{};
            for (int s = slab; s < slab + count; ++s) {
              sum += reinterpret_cast<const T*>(dz[s] + i)[lane] * h[j / L][s * L + lane];
            }
            store(to + j, sum, filled<T>(in - j));
          }
        }
      }
    }
  });
}

}  // namespace
}  // namespace fosls

// The routine behind every kernel: a tile of points through the network and back, within cache.
//
// Vectors run along points. A tile is a few groups of one vector of points each, and a layer's
// streams are a Matrix with a row for each unit and a slab for each group and stream. So no width
// is padded, and activations and residual rows are computed lane by lane.
#pragma once

#include <vector>

#include "layer.h"
#include "runtime.h"

namespace fosls {
namespace {

// What a kernel needs of the backward sweep.
enum class Sweep { none, gradient, jacobian };

// The network as all threads read it.
template <class T>
struct Weights {
  const Network<T>& net;
  Sweep sweep;
  bool inward;  // whether the backward sweep goes on to the seeds
  int lowest;   // the last layer that it reaches
  struct Packed {
    Matrix<T> forward, transposed;
  };
  std::vector<Packed> packed;
  Index size = 0;
  int widest = 0;

  Weights(const Network<T>& net, Sweep sweep, bool inward = false)
      : net(net),
        sweep(net.parameters || inward ? sweep : Sweep::none),
        inward(inward),
        lowest(inward ? 0 : net.depth),
        packed(net.depth) {
    for (int l = net.depth - 1; l >= 0; --l) {
      const Layer<T>& layer = net.layers[l];
      if (layer.weight_at >= 0 || layer.bias_at >= 0) lowest = std::min(lowest, l);
      size += Index(layer.inputs) * layer.outputs;
      widest = std::max({widest, layer.inputs, layer.outputs});
    }
  }

  bool passes_back(int l) const { return inward || l > lowest; }

  void place(Arena<T>& arena) {
    for (int l = 0; l < net.depth; ++l) {
      const int in = net.layers[l].inputs, out = net.layers[l].outputs;
      packed[l].forward = arena.matrix(out, ceil_div(in, kLanes<T>));
      if (passes_back(l)) packed[l].transposed = arena.matrix(in, ceil_div(out, kLanes<T>));
    }
  }

  void fill(int worker, int workers) {
    for (int l = 0; l < net.depth; ++l) {
      const int in = net.layers[l].inputs;
      const auto [begin, end] = share(net.layers[l].outputs, kLanes<T>, worker, workers);
      const T* rows = net.layers[l].weight + begin * in;
      pack(packed[l].forward.from(0, begin), rows, in, end - begin, in);
      if (!passes_back(l)) continue;
      pack_transposed(packed[l].transposed.from(begin / kLanes<T>, 0), rows, in, end - begin, in);
    }
  }

  // More groups reuse each weight more; fewer keep the streams in a nearer cache.
  int groups(const Seeds<T>& seeds) const {
    const int slabs = size > 1 << 20 ? 24 : 12;
    return std::max(1, slabs / seeds.count);
  }
};

// The most that a tile must hold for any of a call's batches.
struct Capacity {
  Index groups = 0, slabs = 0, coefficients = 0, rows = 0;
};

template <class T>
class Tile {
  using V = Vector<T>;
  static constexpr int L = kLanes<T>;

 public:
  explicit Tile(const Weights<T>& weights)
      : weights_(weights), net_(weights.net), kept_(net_.depth), routines_(net_.depth) {}

  void place(Arena<T>& arena, const Capacity& capacity) {
    const Index slabs = capacity.slabs, widest = weights_.widest;
    const int last = net_.depth - 1;
    // With no backward sweep, the layers take turns in these.
    for (Matrix<T>& scratch : scratch_) scratch = arena.matrix(last ? widest : 0, slabs);
    const bool keep = weights_.sweep != Sweep::none;
    const Matrix<T> slopes = arena.matrix(keep ? 0 : widest, 3 * capacity.groups);
    input_ = arena.dense_matrix(net_.layers[0].inputs, slabs);
    for (int l = 0; l < last; ++l) {
      const int width = net_.layers[l].outputs, count = kept_slopes(net_.layers[l].activation);
      const Matrix<T> h = keep ? arena.matrix(width, slabs) : scratch_[l % 2];
      kept_[l] = {keep && count ? arena.matrix(width, slabs) : h, h,
                  keep ? arena.matrix(width, count * capacity.groups) : slopes};
    }
    kept_[last].z = arena.dense_matrix(outputs(), slabs);
    kept_[last].h = arena.dense_matrix(outputs(), slabs);
    coefficients_ = arena.vectors(capacity.coefficients);
    rows_ = arena.vectors(capacity.rows);
    if (keep) transposed_ = arena.matrix(slabs * L, ceil_div(widest, L));
  }

  int outputs() const { return net_.layers[net_.depth - 1].outputs; }
  int groups() const { return groups_; }
  int slabs() const { return groups_ * seeds_->count; }
  int streams() const { return seeds_->count; }
  Index point(int group) const { return start_ + group * L; }
  int lanes(int group) const { return filled<T>(end_ - point(group)); }

  // The output jet, dense: a group's vectors are in the order of a point's elements.
  V* output(int group) const { return kept_.back().h[group * streams()]; }
  // Where `backward` expects the gradient in the output jet, laid out in the same way.
  V* cotangent(int group) const { return kept_.back().z[group * streams()]; }
  // Room for the kernel's own use, `Capacity::rows` vectors.
  V* rows() const { return rows_; }

  // Between a group's vectors and an array with `size` elements a point.
  void read(V* to, const T* array, int group, Index size) const {
    if (size) gather(to, array + point(group) * size, size, lanes(group), size);
  }
  void write(T* array, const V* from, int group, Index size) const {
    if (size) scatter(array + point(group) * size, from, size, lanes(group), size);
  }

  // The gradient in the seeds, which `backward` has left in their place.
  void write_input(T* array) const {
    for (int g = 0; g < groups_; ++g) write(array, input(g), g, streams() * input_.stride);
  }

  void forward(const Seeds<T>& seeds, Range points) {
    for (int l = 0; seeds_ != &seeds && l + 1 < net_.depth; ++l) {
      routines_[l] = Routines<T>(net_.layers[l], net_.layers[l + 1].outputs, seeds);
    }
    seeds_ = &seeds;
    start_ = points.begin;
    end_ = points.end;
    groups_ = int(ceil_div(end_ - start_, L));
    for (int g = 0; g < groups_; ++g) {
      read(input(g), seeds.streams, g, streams() * input_.stride);
      if (seeds.coefficients) {
        read(coefficients(g), seeds.coefficients, g, seeds.terms);
      } else {
        std::fill_n(coefficients(g), seeds.terms, V{} + 1);
      }
    }
    for (int l = 0; l < net_.depth; ++l) {
      const Layer<T>& layer = net_.layers[l];
      const Matrix<T> z = kept_[l].z, h = kept_[l].h;
      if (const auto whole = routines_[l].whole) {
        for (int g = 0, slab = 0; g < groups_; ++g, slab += streams()) {
          const Factors<T> factors{weights_.packed[l].forward, entering(l).from(slab, 0),
                                   layer.outputs, layer.inputs};
          whole(h.from(slab, 0), factors, layer.bias, nullptr, h, seeds, coefficients(g));
        }
        continue;
      }
      const bool linear = layer.activation == Activation::none;
      const auto finish = [&](int g, int slab) {
        if (!linear) {
          const Kept<T> own = kept(l, g);
          routines_[l].values(own, layer.bias, layer.outputs);
          routines_[l].forward(own, {}, layer.outputs, seeds, coefficients(g));
        } else if (layer.bias) {
          for (int i = 0; i < layer.outputs; ++i) h[slab][i] += layer.bias[i];
        }
      };
      apply(linear ? h : z, weights_.packed[l].forward, entering(l), layer.outputs, layer.inputs,
            finish);
    }
  }

  // Calls visit(l, dz) with the gradient in each layer's pre-activations, from the last down.
  // Adds its value stream to `biases[l]`, where there are any.
  template <class Visit>
  void backward(Visit&& visit, V* const* biases = nullptr) {
    Matrix<T> dz = kept_.back().z;
    const auto sums = [&](int l) { return biases ? biases[l] : nullptr; };
    const auto add_values = [&](int l, const V* values) {
      V* const to = sums(l);
      for (int i = 0, width = to ? net_.layers[l].outputs : 0; i < width; ++i) to[i] += values[i];
    };
    for (int g = 0; g < groups_; ++g) add_values(net_.depth - 1, cotangent(g));
    for (int l = net_.depth - 1; l >= 0; --l) {
      visit(l, dz);
      if (!weights_.passes_back(l)) return;
      const int width = net_.layers[l].inputs;
      const Matrix<T> d = l ? scratch_[l % 2] : input_;
      const Matrix<T> weight = weights_.packed[l].transposed;
      const int depth = net_.layers[l].outputs;
      if (const auto whole = l ? routines_[l - 1].whole_back : nullptr) {
        for (int g = 0, slab = 0; g < groups_; ++g, slab += streams()) {
          whole(d.from(slab, 0), {weight, dz.from(slab, 0), width, depth}, nullptr, sums(l - 1),
                kept(l - 1, g).h, *seeds_, coefficients(g));
        }
      } else {
        apply(d, weight, dz, width, depth, [&](int g, int slab) {
          if (l == 0) return;
          routines_[l - 1].backward(kept(l - 1, g), d.from(slab, 0), width, *seeds_,
                                    coefficients(g));
          add_values(l - 1, d[slab]);
        });
      }
      dz = d;
    }
  }

  // The streams that enter layer l.
  Matrix<T> entering(int l) const { return l ? kept_[l - 1].h : input_; }

  // The first of their `units`, with vectors along those, and a row for each slab and lane.
  Matrix<T> entering_transposed(int l, int units) const {
    transpose(transposed_, entering(l), units, slabs());
    return transposed_;
  }

 private:
  // to = weight from, then finish(group, its first slab). A panel at a time, so that `finish`
  // finds it in the first-level cache, unless all of `to` fits there or the weights are too large
  // to read again.
  template <class Finish>
  void apply(Matrix<T> to, Matrix<T> weight, Matrix<T> from, int rows, int depth, Finish finish) {
    const int count = streams();
    const bool at_once = rows <= 32 || Index(rows) * depth > 1 << 15;
    const int step = at_once ? groups_ : count % kBlockSlabs ? kBlockSlabs : 1;
    for (int g = 0; g < groups_;) {
      const int end = std::min(groups_, g + step), slab = g * count;
      multiply(to.from(slab, 0), weight, from.from(slab, 0), rows, depth, (end - g) * count, false);
      for (; g < end; ++g) finish(g, g * count);
    }
  }

  V* input(int group) const { return input_[group * streams()]; }
  V* coefficients(int group) const { return coefficients_ + Index(group) * seeds_->terms; }

  Kept<T> kept(int l, int group) const {
    const auto [z, h, slopes] = kept_[l];
    const int slab = group * streams();
    return {z.from(slab, 0), h.from(slab, 0),
            slopes.from(kept_slopes(net_.layers[l].activation) * group, 0)};
  }

  const Weights<T>& weights_;
  const Network<T>& net_;
  std::vector<Kept<T>> kept_;
  std::vector<Routines<T>> routines_;
  Matrix<T> input_{}, scratch_[2]{}, transposed_{};
  V *coefficients_ = nullptr, *rows_ = nullptr;
  const Seeds<T>* seeds_ = nullptr;
  Index start_ = 0, end_ = 0;
  int groups_ = 0;
};

}  // namespace
}  // namespace fosls

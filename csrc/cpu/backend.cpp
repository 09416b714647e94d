// The CPU kernels. Compiled once for each instruction set, under the name FOSLS_BACKEND.
#include "cholesky.h"
#include "gradient.h"
#include "gram.h"
#include "interpreter.h"

namespace fosls {
namespace {

// One call: the network packed, and each thread with its own tile and sums.
template <class T>
class Pass {
  static constexpr int L = kLanes<T>;

 public:
  struct alignas(64) Worker {
    Tile<T> tile;
    Gradient<T> gradient;
    double loss;
  };

  Pass(const Context& context, const Network<T>& net, Sweep sweep, bool inward = false)
      : context_(context), weights_(net, sweep, inward) {}

  bool goes_back() const { return weights_.sweep != Sweep::none; }

  Index room = 0;  // the vectors that `body` needs in `Tile::rows`, beyond the batches' rows

  // Calls body(worker, batch) after the forward sweep of each tile, and returns the sum of the
  // workers' losses. `gradient` [P] receives the sum of their gradients.
  template <class Body>
  double run(const Batch<T>* batches, int count, T* gradient, Body&& body) {
    prepare(batches, count, gradient);
    const int workers = int(workers_.size());
    const bool sums = weights_.sweep == Sweep::gradient;
    in_parallel(context_, workers, [&](int w) {
      Worker& worker = workers_[w];
      if (sums) worker.gradient.begin();
      for (const Batch<T>* batch = batches; batch != batches + count; ++batch) {
        const Index step = weights_.groups(batch->seeds) * L;
        const auto [begin, end] = share(batch->seeds.points, L, w, workers);
        for (Index start = begin; start < end; start += step) {
          worker.tile.forward(batch->seeds, {start, std::min(end, start + step)});
          body(worker, *batch);
        }
      }
      if (sums) worker.gradient.flush();
    });
    if (sums) {
      add_up(context_, gradient, weights_.net.parameters, workers,
             [&](int w) { return workers_[w].gradient.flat(); });
    }
    double loss = 0;
    for (const Worker& worker : workers_) loss += worker.loss;
    return loss;
  }

 private:
  void prepare(const Batch<T>* batches, int count, T* gradient) {
    const Network<T>& net = weights_.net;
    Capacity capacity{0, 0, 0, room};
    Index most_groups = 0;
    double slabs = 0;
    for (const Batch<T>* batch = batches; batch != batches + count; ++batch) {
      const Seeds<T>& seeds = batch->seeds;
      const Index all = ceil_div(seeds.points, L);
      const Index groups = std::min<Index>(all, weights_.groups(seeds));
      const Index row = Index(seeds.count) * net.layers[net.depth - 1].outputs + 1;
      capacity.groups = std::max(capacity.groups, groups);
      capacity.slabs = std::max(capacity.slabs, groups * seeds.count);
      capacity.coefficients = std::max(capacity.coefficients, groups * seeds.terms);
      if (all) capacity.rows = std::max(capacity.rows, batch->rows * row);
      most_groups = std::max(most_groups, all);
      slabs += double(all) * seeds.count;
    }
    // An activation costs about as much as 16 more inputs would.
    const double work = slabs * (weights_.size + 16.0 * weights_.widest) * (goes_back() ? 3 : 1);
    const int workers = workers_for(context_, work, most_groups);
    workers_.reserve(workers);
    for (int w = 0; w < workers; ++w) workers_.push_back({Tile<T>(weights_), Gradient<T>(net), 0});
    Arena<T>::lay_out(context_, [&](Arena<T>& arena) {
      weights_.place(arena);
      for (int w = 0; w < workers; ++w) {
        workers_[w].tile.place(arena, capacity);
        if (weights_.sweep != Sweep::gradient) continue;
        workers_[w].gradient.place(arena, w == 0 ? gradient : nullptr);
      }
    });
    const int packers = workers_for(context_, double(weights_.size), workers);
    in_parallel(context_, packers, [&](int w) { weights_.fill(w, packers); });
  }

  const Context& context_;
  Weights<T> weights_;
  std::vector<Worker> workers_;
};

// A group's residual rows r [rows], with their coefficients a [rows, size] as vectors.
template <class T>
struct Rows {
  Index size;
  Vector<T>*r, *a;

  Rows(const Tile<T>& tile, const Batch<T>& batch, int group)
      : size(Index(tile.streams()) * tile.outputs()), r(tile.rows()), a(r + batch.rows) {
    tile.read(r, batch.b, group, batch.rows);
    tile.read(a, batch.a, group, batch.rows * size);
    const Vector<T>* out = tile.output(group);
    for (int row = 0; row < batch.rows; ++row) {
      Vector<T> sum{};
      for (Index i = 0; i < size; ++i) sum += a[row * size + i] * out[i];
      r[row] = sum - r[row];
    }
  }
};

template <class T>
void jet_forward(const Context& context, const Network<T>& net, const Seeds<T>& seeds, T* out) {
  const Batch<T> only{seeds, nullptr, nullptr, 0};
  prefer_huge_pages(out,
                    seeds.points * seeds.count * net.layers[net.depth - 1].outputs * sizeof(T));
  Pass<T>(context, net, Sweep::none).run(&only, 1, nullptr, [&](auto& worker, auto&) {
    const Tile<T>& tile = worker.tile;
    for (int g = 0; g < tile.groups(); ++g) {
      tile.write(out, tile.output(g), g, Index(seeds.count) * tile.outputs());
    }
  });
}

template <class T>
void jet_backward(const Context& context, const Network<T>& net, const Seeds<T>& seeds,
                  const T* cotangent, T* gradient, T* streams_gradient) {
  const Batch<T> only{seeds, nullptr, nullptr, 0};
  Pass<T> pass(context, net, Sweep::gradient, streams_gradient != nullptr);
  if (!pass.goes_back()) return;
  pass.run(&only, 1, gradient, [&](auto& worker, auto&) {
    Tile<T>& tile = worker.tile;
    for (int g = 0; g < tile.groups(); ++g) {
      tile.read(tile.cotangent(g), cotangent, g, Index(seeds.count) * tile.outputs());
    }
    worker.gradient.add(tile);
    if (streams_gradient) tile.write_input(streams_gradient);
  });
}

template <class T>
void loss_and_gradient(const Context& context, const Network<T>& net, const Batch<T>* batches,
                       int count, T* loss, T* gradient) {
  Pass<T> pass(context, net, Sweep::gradient);
  *loss = T(pass.run(batches, count, gradient, [&](auto& worker, const Batch<T>& batch) {
    Tile<T>& tile = worker.tile;
    Vector<T> sum{};
    for (int g = 0; g < tile.groups(); ++g) {
      const auto [size, r, a] = Rows<T>(tile, batch, g);
      for (int row = 0; row < batch.rows; ++row) sum += r[row] * r[row];
      for (Index i = 0; i < size; ++i) {
        Vector<T> half{};
        for (int row = 0; row < batch.rows; ++row) half += r[row] * a[row * size + i];
        tile.cotangent(g)[i] = 2 * half;
      }
    }
    for (int lane = 0; lane < kLanes<T>; ++lane) worker.loss += sum[lane];
    if (pass.goes_back()) worker.gradient.add(tile);
  }));
}

// A row of the formula is one of a program's, which holds a few of the tile's groups.
template <class T>
void formula_and_gradient(const Context& context, const Network<T>& net, const Seeds<T>& seeds,
                          const Formula<T>& formula, T* loss, T* gradient, T* streams_gradient) {
  using V = Vector<T>;
  const Batch<T> only{seeds, nullptr, nullptr, 0};
  const Index size = Index(seeds.count) * net.layers[net.depth - 1].outputs;
  Pass<T> pass(context, net, Sweep::gradient, streams_gradient != nullptr);
  pass.room = Index(formula.rows) * kRowVectors + std::max(formula.given, formula.extra);
  V lane{};
  for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
  *loss = T(pass.run(&only, 1, gradient, [&](auto& worker, auto&) {
    Tile<T>& tile = worker.tile;
    V *const rows = tile.rows(), *const dense = rows + Index(formula.rows) * kRowVectors, sum{};
    for (int first = 0; first < tile.groups(); first += kRowVectors) {
      for (int j = 0; j < kRowVectors; ++j) {
        const int g = std::min(first + j, tile.groups() - 1);
        tile.read(dense, formula.data, g, formula.given);
        for (Index i = 0; i < size + formula.given; ++i) {
          rows[i * kRowVectors + j] = i < size ? tile.output(g)[i] : dense[i - size];
        }
      }
      const auto cursor = [&](int operand) {
        return Cursor<T>{rows + (operand >> 2) * kRowVectors, 0};
      };
      run_instructions<T>(formula.code, formula.length, cursor, 1);
      for (int g = first; g < std::min(first + kRowVectors, tile.groups()); ++g) {
        const V* const results = rows + (size + formula.given) * kRowVectors + g - first;
        // The padding's data are zeros, which may have given NaN.
        const auto result = [&](Index i) {
          return lane < T(tile.lanes(g)) ? results[i * kRowVectors] : V{};
        };
        for (Index i = 0; i < size; ++i) tile.cotangent(g)[i] = result(i);
        sum += result(size);
        for (int i = 0; i < formula.extra; ++i) dense[i] = result(size + 1 + i);
        tile.write(formula.out, dense, g, formula.extra);
      }
    }
    for (int i = 0; i < kLanes<T>; ++i) worker.loss += sum[i];
    if (pass.goes_back()) worker.gradient.add(tile);
    if (streams_gradient) tile.write_input(streams_gradient);
  }));
}

template <class T>
void jacobian(const Context& context, const Network<T>& net, const Batch<T>& batch, T* r,
              T* matrix) {
  prefer_huge_pages(matrix, batch.seeds.points * batch.rows * net.parameters * sizeof(T));
  Pass<T> pass(context, net, Sweep::jacobian);
  pass.run(&batch, 1, nullptr, [&](auto& worker, auto&) {
    Tile<T>& tile = worker.tile;
    for (int g = 0; g < tile.groups(); ++g) tile.write(r, Rows<T>(tile, batch, g).r, g, batch.rows);
    const Index size = Index(tile.streams()) * tile.outputs();
    for (int row = 0; pass.goes_back() && row < batch.rows; ++row) {
      for (int g = 0; g < tile.groups(); ++g) {
        const T* a = batch.a + (tile.point(g) * batch.rows + row) * size;
        gather(tile.cotangent(g), a, batch.rows * size, tile.lanes(g), size);
      }
      write_jacobian(matrix + row * net.parameters, batch.rows * net.parameters, net, tile);
    }
  });
}

template <class T>
constexpr Kernels<T> kKernels{
    jet_forward<T>, jet_backward<T>, loss_and_gradient<T>, formula_and_gradient<T>,
    jacobian<T>,    gram<T>,         cholesky<T>,          run<T>};

}  // namespace

extern const Backend FOSLS_BACKEND;
const Backend FOSLS_BACKEND{kKernels<float>, kKernels<double>};

}  // namespace fosls

// The fused kernel for float32 on compute capability 9.0, compiled for sm_90a alone. See
// layout.cuh.
#include "../ends.cuh"
#include "jets.cuh"
#include "wide.cuh"

namespace fosls::cuda::hopper {

// kExact: three TF32 terms to a product, not one.
template <bool kTanh, bool kExact>
class Tile : public Ends<float, true> {
 public:
  FOSLS_DEVICE Tile(const Job<float>& job, unsigned index) : Ends(job, index) {
    extent_.rows = job.arena.rows;  // every slot is computed, so all must have seeds
  }

  // Copies the thin layers' weights to shared memory, where each thread finds its two units'.
  static FOSLS_DEVICE void prepare(const Job<float>& job) {
    const Stage &first = job.shape.stages[0], &last = job.shape.stages[job.shape.depth - 1];
    share_range((first.inputs + last.outputs) * units(), [&](int i) {
      const int c = i / units(), unit = i % (units() / job.copies);
      const int width = padded(c < first.inputs ? first.outputs : last.inputs);
      const int at = c < first.inputs ? first.packed_weight_at() + c * width
                                      : last.packed_weight_at() + (c - first.inputs) * width;
      operand(2)[i] = unit < width ? job.packed[at + unit] : 0;
    });
  }

  FOSLS_DEVICE void run() const {
    if (thread() == 0) prefetch_rows();
    read_seeds();
    __syncthreads();
    const Slots z = forward();
    turn();
    if (job_.backward) backward(z);
  }

 private:
  static FOSLS_DEVICE float* operand(int i) {
    return static_cast<float*>(shared_memory()) + 2 * i * part_size(units());
  }

  FOSLS_DEVICE Seat seat() const { return Seat(job_.copies); }
  FOSLS_DEVICE int own_points() const { return part_.each / 4 >> (job_.copies - 1); }
  FOSLS_DEVICE int own_rows() const { return own_points() * extent_.count; }
  FOSLS_DEVICE int quarter() const { return 4 * seat().copy + seat().t; }

  // The seeds with the first layer's weights, or the output jet with the last's.
  FOSLS_DEVICE Thin thin(bool output) const {
    const int inputs = stage(0).inputs;
    return {(output ? out() : seeds()) + quarter() * own_rows(),
            operand(2) + output * inputs * units() + thread() / 4 * 2,
            output ? stage(last()).outputs : inputs, extent_.thin_stride};
  }

  template <int S>
  FOSLS_DEVICE Activated<kTanh, S> activate(int l, const Jets<S>& z) const {
    Products<float> own = products();
    own.coefficients += quarter() * points_of(S) * own.count;
    return {stage(l).activation, z, own};
  }

  FOSLS_DEVICE float* gradient(int at) const { return sums(job_, seat().copy) + kGradientAt + at; }

  // The same for the thread's units of a layer of `width`; null past its end.
  FOSLS_DEVICE float* own_gradient(int at, int width) const {
    return seat().unit < padded(width) ? gradient(at + seat().unit) : nullptr;
  }

  FOSLS_DEVICE float2 bias(int l) const {
    if (seat().unit >= padded(stage(l).outputs)) return {};
    return *reinterpret_cast<const float2*>(job_.packed + stage(l).packed_at + seat().unit);
  }

  // Where layer l's z waits for the backward sweep.
  FOSLS_DEVICE float* stash(int l) const {
    return job_.overflow + (Index{blockIdx.x} * (last() - 1) + l) * part_size(units());
  }

  // What this tile reads after its forward sweep, and the seeds of the block's next.
  FOSLS_DEVICE void prefetch_rows() const {
    const Index size = extent_.count * stage(last()).outputs;
    if (job_.operation == Operation::jet_backward) {
      prefetch(job_.cotangent + start() * size, extent_.points * size);
    } else if (const Formula<float>& formula = job_.formula; formula.code) {
      prefetch(formula.data + start() * formula.given, Index{extent_.points} * formula.given);
    } else if (job_.operation == Operation::loss_and_gradient) {
      const Index row = start() * part_.residuals, rows = extent_.points * part_.residuals;
      prefetch(part_.a + row * size, rows * size), prefetch(part_.b + row, rows);
    }
    const Index next = start() + Index{gridDim.x} * part_.each;
    const int each = extent_.count * stage(0).inputs;
    if (next + part_.each <= part_.points) prefetch(part_.streams + next * each, part_.each * each);
  }

  // Calls emit(row, c, value) for each entry of wide Wᵀ. The warps' parts meet in `scratch`.
  template <class Emit>
  FOSLS_DEVICE void contract(const Thin& layer, const Slots& wide, float* scratch,
                             Emit&& emit) const {
    const Seat mine = seat();
    const int rows = job_.arena.rows, warps = units() / 16 / job_.copies;
    float* const to = scratch + mine.unit / 16 * rows + quarter() * own_rows();
    layer.contract(wide, [&](int slot, int c, float value) {
      if (slot < own_rows()) to[c * warps * rows + slot] = value;
    });
    __syncthreads();
    share_range(used(), [&](int row) {
#pragma unroll 1
      for (int c = 0; c < layer.columns; ++c) {
        const float* parts = scratch + c * warps * rows + row;
        float total = 0;
#pragma unroll 1
        for (int w = 0; w < warps; w += 2) total += parts[w * rows] + parts[(w + 1) * rows];
        emit(row, c, total);
      }
    });
  }

  // Returns the last hidden layer's z. Layers take the two operands in turn, which spares a
  // barrier.
  FOSLS_DEVICE Slots forward() const {
    float2 offset = bias(0);
    Slots z = thin(false).expand(), h;
    int l = 0;
#pragma unroll 1
    for (;; ++l) {
      with_jets(extent_.count, z, [&](auto jets) {
        settle<kTanh>(jets, offset);
        z = jets.slots();
        h = activate(l, jets).value().slots();
      });
      if (l + 1 == last()) break;
      const Stage& next = stage(l + 1);
      Weights weights(weight(l + 1), seat(), job_.copies, next.outputs, next.inputs);
      offset = bias(l + 1);
      store_tile<kExact>(operand(l % 2), nullptr, seat(), h);
      publish();
      if (job_.backward) {
        each_vector(l, [&](float* there, int n) {
          store(there, Four{{z.at[n], z.at[n + 1], z.at[n + 2], z.at[n + 3]}});
        });
      }
      z = weights.times<kExact>(operand(l % 2));
    }
    if (job_.operation != Operation::jet_backward) {
      contract(thin(true), h, operand(l % 2),
               [&](int row, int o, float value) { write_output(row, o, value); });
      __syncthreads();
    }
    return z;
  }

  // Calls body(there, n) with the place in the stash of each four of the thread's numbers.
  template <class Body>
  FOSLS_DEVICE void each_vector(int l, Body&& body) const {
    float* const mine = stash(l) + thread() / 32 * 16 * kRows + thread() % 32 * 4;
#pragma unroll
    for (int n = 0; n < 2 * kSlots; n += 4) body(mine + 32 * n, n);
  }

  // The first warp of each copy takes eight outputs at a time.
  FOSLS_DEVICE void differentiate_last_bias() const {
    const Seat mine = seat();
    if (mine.unit >= 16) return;
    const Thin g = thin(true);
#pragma unroll 1
    for (int o = mine.g; o - mine.g < g.columns; o += 8) {
      float total = 0;
      if (o < g.columns) {
#pragma unroll 4
        for (int p = 0; p < own_points(); ++p) total += g.rows[o * g.stride + p * extent_.count];
      }
      total += exchange(total, 1);
      total += exchange(total, 2);
      if (o < g.columns && !mine.t) deposit(gradient(stage(last()).packed_at + o), total, first());
    }
  }

  FOSLS_DEVICE void differentiate_thin(bool output, const Slots& wide) const {
    const Stage& layer = stage(output ? last() : 0);
    const int width = padded(output ? layer.inputs : layer.outputs);
    thin(output).differentiate(wide, own_gradient(layer.packed_weight_at(), width), width, first());
  }

  FOSLS_DEVICE void backward(Slots z) const {
    differentiate_last_bias();
    Slots g = thin(true).expand(), h;
#pragma unroll 1
    for (int l = last() - 1;; --l) {
      if (thread() == 0 && l > 0) prefetch(stash(l - 1), part_size(units()));
      float values[2] = {};
      with_jets(extent_.count, z, [&](auto jets) {
        const auto activated = activate(l, jets);
        const auto dz = activated.back(decltype(jets)(g));
#pragma unroll
        for (auto& pair : dz.at) {
          values[0] += pair[0][0] + pair[0][2], values[1] += pair[0][1] + pair[0][3];
        }
        g = dz.slots(), h = activated.value().slots();
      });
      const Stage &layer = stage(l), &above = stage(l + 1);
      deposit_pair(own_gradient(layer.packed_at, layer.outputs), values, first());
      if (l + 1 == last()) {
        differentiate_thin(true, h);
      } else if (above.weight_at >= 0) {
        wide_gradient<kExact>(gradient(above.packed_weight_at()), first(), seat(), above, h,
                              operand(1));
      }
      if (l == 0) break;
      Weights weights(weight(l) + job_.shape.size, seat(), job_.copies, layer.inputs,
                      layer.outputs);
      __syncthreads();
      store_tile<kExact>(operand(0), operand(1), seat(), g);
      publish();
      each_vector(l - 1, [&](const float* there, int n) {
        const Four four = load(there);
#pragma unroll
        for (int i = 0; i < 4; ++i) z.at[n + i] = four[i];
      });
      g = weights.times<kExact>(operand(0));
    }
    differentiate_thin(false, g);
    __syncthreads();
    if (job_.streams_gradient) {
      contract(thin(false), g, operand(0),
               [&](int row, int d, float value) { write_seeds_gradient(row, d, value); });
    }
  }
};

template <bool kTanh, bool kExact>
__global__ void __launch_bounds__(2 * kWidest, 1) fused(const __grid_constant__ Job<float> job) {
  Tile<kTanh, kExact>::prepare(job);
  run_tiles<Tile<kTanh, kExact>>(job);
}

void (*kernel(bool only_tanh, bool exact))(Job<float>) {
  if (only_tanh) return exact ? fused<true, true> : fused<true, false>;
  return exact ? fused<false, true> : fused<false, false>;
}

}  // namespace fosls::cuda::hopper

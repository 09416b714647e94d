// The fused kernel. Each block of a persistent grid takes tiles of points through the whole
// network and back. Sizes are run-time values, so one kernel serves every network and operation.
#pragma once

#include "pointwise.cuh"

namespace fosls::cuda {

// kResident: the arena is in shared memory.
template <class T, bool kResident>
class Tile {
 public:
  FOSLS_DEVICE Tile(const Job<T>& job, const Part<T>& part, unsigned index)
      : job_(job), part_(part), index_(index) {
    const int points = part.points - start() < part.each ? int(part.points - start()) : part.each;
    extent_ = {points, part.count, padded(points * part.count), job.arena.stride,
               job.arena.thin_stride};
  }

  static FOSLS_DEVICE T* arena(const Job<T>& job) {
    return kResident ? static_cast<T*>(shared_memory())
                     : job.overflow + blockIdx.x * job.arena.size;
  }

  static FOSLS_DEVICE T* sums(const Job<T>& job) { return job.sums + blockIdx.x * job.sums_size(); }

  // Each thread's sum of squared residuals.
  static FOSLS_DEVICE T* losses(const Job<T>& job) { return arena(job) + job.arena.losses_at; }

  // Ends on a barrier.
  FOSLS_DEVICE void run() const {
    read_seeds();
    __syncthreads();
    forward();
    if (job_.operation == Operation::squares || job_.operation == Operation::jacobian) {
      measure();
      __syncthreads();
    }
    if (job_.backward) {
      read_cotangent();
      __syncthreads();
      backward();
    }
  }

 private:
  using Offset = std::conditional_t<kResident, int, Index>;

  FOSLS_DEVICE const Stage& stage(int l) const { return job_.shape.stages[l]; }
  FOSLS_DEVICE Index start() const { return Index{index_ - part_.first_tile} * part_.each; }
  FOSLS_DEVICE bool first() const { return index_ == blockIdx.x && index_ >= job_.started; }
  FOSLS_DEVICE int last() const { return job_.shape.depth - 1; }
  FOSLS_DEVICE int used() const { return extent_.points * extent_.count; }
  FOSLS_DEVICE const T* weight(int l) const { return job_.packed + stage(l).packed_weight_at(); }
  FOSLS_DEVICE T* buffer(int i) const { return arena(job_) + Offset{i} * job_.arena.buffer_size(); }
  FOSLS_DEVICE T* gradient() const { return sums(job_) + kGradientAt; }
  FOSLS_DEVICE T* seeds() const { return arena(job_) + job_.arena.seeds_at; }
  FOSLS_DEVICE T* out() const { return arena(job_) + job_.arena.out_at; }
  FOSLS_DEVICE T* coefficients() const { return arena(job_) + job_.arena.coefficients_at; }
  FOSLS_DEVICE T* residuals() const { return arena(job_) + job_.arena.residuals_at; }
  FOSLS_DEVICE View<T> wide(const T* data) const { return {data, extent_.stride, 1}; }
  FOSLS_DEVICE View<T> thin(const T* data) const { return {data, 1, extent_.thin_stride}; }

  FOSLS_DEVICE T* z(int l) const {
    return buffer(l > job_.arena.first_kept ? 1 + l - job_.arena.first_kept : 1);
  }

  // The gradient in a hidden layer's z. That in the last layer's takes the place of `out`.
  FOSLS_DEVICE T* dz(int l) const { return buffer(l % 2 ? 0 : job_.arena.buffers - 1); }

  FOSLS_DEVICE Products<T> products() const {
    return {job_.terms + part_.terms_at, coefficients(), part_.terms, part_.first};
  }

  // Calls copy(here, there) for each vector of layer l's z and its place in the stash, if any.
  template <class Copy>
  FOSLS_DEVICE void stash(int l, Copy&& copy) const {
    if (!kResident || !job_.backward || l == 0 || l >= job_.arena.first_kept) return;
    auto* here = reinterpret_cast<Vector<T>*>(z(l));
    auto* there = reinterpret_cast<Vector<T>*>(
        job_.overflow + blockIdx.x * job_.arena.stash_size() + (l - 1) * job_.arena.buffer_size());
    share_range(used() * extent_.stride / kVector<T>, [&](int i) { copy(here[i], there[i]); });
  }

  // Sets a thin array to entry(p, s, c), with zeros in the rows past the last point.
  template <class Entry>
  FOSLS_DEVICE void fill(T* array, int columns, Entry&& entry) const {
    share_pairs(extent_.rows / 32, columns, [&](int n, int c) {
      const int row = 32 * n + thread() % 32, p = row / extent_.count;
      array[c * extent_.thin_stride + row] =
          p < extent_.points ? entry(p, row - p * extent_.count, c) : T(0);
    });
  }

  FOSLS_DEVICE void read_seeds() const {
    const int inputs = stage(0).inputs, repeats = part_.repeats, terms = part_.terms;
    const Index origin = repeats == 1 ? start() : start() / repeats;
    const int offset = int(start() - origin * repeats);
    const auto source = [&](int p) { return origin + (repeats == 1 ? p : (offset + p) / repeats); };
    fill(seeds(), inputs, [&](int p, int s, int d) {
      return part_.streams[(source(p) * extent_.count + s) * inputs + d];
    });
    share_range(extent_.points * terms, [&](int i) {
      const T* given = part_.coefficients;
      coefficients()[i] = given ? given[source(i / terms) * terms + i % terms] : T(1);
    });
    // Activations skip the rows past the last point; every other array takes its zeros from these.
    auto* rest = reinterpret_cast<Vector<T>*>(buffer(0) + used() * extent_.stride);
    share_range((extent_.rows - used()) * extent_.stride / kVector<T>,
                [&](int i) { rest[i] = {}; });
  }

  FOSLS_DEVICE void forward() const {
    T* const h = buffer(0);
#pragma unroll 1
    for (int l = 0; l < last(); ++l) {
      if (l == 0) {
        expand(extent_, z(0), seeds(), weight(0), stage(0).inputs, stage(0).outputs);
      } else {
        multiply(job_.engine, extent_, z(l), h, weight(l), stage(l).outputs, stage(l).inputs);
      }
      __syncthreads();
      stash(l, [](const Vector<T>& here, Vector<T>& there) { there = here; });
      activate(extent_, products(), stage(l), job_.packed, z(l), h);
      __syncthreads();
    }
    if (job_.operation == Operation::pull) return;
    const Stage& head = stage(last());
    contract(extent_, h, weight(last()), head.outputs, head.inputs, [&](int row, int o, T value) {
      if (row % extent_.count == 0) value += job_.packed[head.packed_at + o];
      if (job_.operation == Operation::push) {
        job_.out[(start() * extent_.count + row) * head.outputs + o] = value;
      } else {
        out()[o * extent_.thin_stride + row] = value;
      }
    });
    __syncthreads();
  }

  // The coefficients a [count][outputs] of the tile's residual i.
  FOSLS_DEVICE const T* coefficients_of(int i) const {
    return part_.a + (start() * part_.residuals + i) * extent_.count * stage(last()).outputs;
  }

  // Leaves the weight of each residual in the backward sweep.
  FOSLS_DEVICE void measure() const {
    const int outputs = stage(last()).outputs;
    share_range(extent_.points * part_.residuals, [&](int i) {
      const Index at = start() * part_.residuals + i;
      const T *a = coefficients_of(i), *jet = out() + i / part_.residuals * extent_.count;
      T r = -part_.b[at];
#pragma unroll 4
      for (int n = 0, s = 0, o = 0; n < extent_.count * outputs; ++n) {
        r += a[n] * jet[o * extent_.thin_stride + s];
        if (++o == outputs) o = 0, ++s;
      }
      losses(job_)[thread()] += r * r;
      if (job_.operation == Operation::jacobian) job_.out[at] = r;
      residuals()[i] = job_.operation == Operation::jacobian ? T(1) : 2 * r;
    });
  }

  // Replaces the output jet by the gradient in it.
  FOSLS_DEVICE void read_cotangent() const {
    const int outputs = stage(last()).outputs, size = extent_.count * outputs;
    fill(out(), outputs, [&](int p, int s, int o) {
      if (job_.operation == Operation::pull) {
        return job_.cotangent[(start() + p) * size + s * outputs + o];
      }
      const T* a = coefficients_of(p * part_.residuals) + s * outputs + o;
      const T* weights = residuals() + p * part_.residuals;
      T total = 0;
#pragma unroll 2
      for (int r = 0; r < part_.residuals; ++r) total += weights[r] * a[Index{r} * size];
      return total;
    });
  }

  // The derivatives in layer l's parameters, from its input h and the gradient in its z.
  FOSLS_DEVICE void differentiate(int l) const {
    const Stage& layer = stage(l);
    const View<T> h = l == 0 ? thin(seeds()) : wide(z(l - 1));
    const View<T> g = l == last() ? thin(out()) : wide(dz(l));
    if (job_.operation == Operation::jacobian) {
      T* const matrix = job_.matrix + start() * job_.parameters;
      return jacobian_columns(extent_, matrix, job_.parameters, layer, g, h);
    }
    if (layer.bias_at >= 0) {
      bias_gradient(extent_, gradient() + layer.packed_at, first(), g, layer.outputs);
    }
    if (layer.weight_at < 0) return;
    T* const sum = gradient() + layer.packed_weight_at();
    if (l == 0) {
      thin_gradient(extent_, sum, first(), h.data, g.data, layer.inputs, layer.outputs);
    } else if (l == last()) {
      thin_gradient(extent_, sum, first(), g.data, h.data, layer.outputs, layer.inputs);
    } else {
      wide_gradient(job_.engine, extent_, sum, first(), g.data, h.data, layer.outputs,
                    layer.inputs);
    }
  }

  FOSLS_DEVICE void backward() const {
#pragma unroll 1
    for (int l = last();; --l) {
      if (l > 0) step_back(l);
      differentiate(l);
      if (l == 0) break;
      __syncthreads();
    }
    if (job_.streams_gradient) {
      const int inputs = stage(0).inputs;
      contract(extent_, dz(0), weight(0), inputs, stage(0).outputs, [&](int row, int d, T value) {
        job_.streams_gradient[(start() * extent_.count + row) * inputs + d] = value;
      });
    }
    __syncthreads();
  }

  // From the gradient in layer l's z to that in layer l - 1's, whose z becomes its h.
  FOSLS_DEVICE void step_back(int l) const {
    const Stage& layer = stage(l);
    stash(l - 1, [](Vector<T>& here, const Vector<T>& there) { start_copy(&here, &there); });
    if (l == 1 && job_.arena.first_kept > 0) {
      expand(extent_, z(0), seeds(), weight(0), stage(0).inputs, stage(0).outputs);
    }
    if (l == last()) {
      expand(extent_, dz(l - 1), out(), weight(l), layer.outputs, layer.inputs);
    } else {
      multiply(job_.engine, extent_, dz(l - 1), dz(l), weight(l) + job_.shape.size, layer.inputs,
               layer.outputs);
    }
    await_copies();
    __syncthreads();
    activate_back(extent_, products(), stage(l - 1), job_.packed, z(l - 1), dz(l - 1));
    __syncthreads();
  }

  const Job<T>& job_;
  const Part<T>& part_;
  unsigned index_;
  Extent extent_;
};

// Adds up one value of each thread in a fixed order, into `sum`.
template <class T>
FOSLS_DEVICE void add_up(T* values, T* sum, bool first) {
  if (thread() < 32) {
    for (unsigned i = thread() + 32; i < blockDim.x; i += 32) values[thread()] += values[i];
  }
  __syncthreads();
  if (thread() == 0) {
    T total = 0;
    for (int i = 0; i < 32; ++i) total += values[i];
    deposit(sum, total, first);
  }
}

// There are no more blocks than tiles, so every block sets its sums.
template <class T, bool kResident>
__global__ void __launch_bounds__(32 * most_warps<T>(kResident), 1)
    fused(const __grid_constant__ Job<T> job) {
  using Work = Tile<T, kResident>;
  Work::losses(job)[thread()] = 0;
#pragma unroll 1
  for (unsigned tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    int i = 0;
#pragma unroll
    for (int later = 1; later < kMostParts; ++later) i += tile >= job.parts[later].first_tile;
    Work(job, job.parts[i], tile).run();
  }
  if (job.operation == Operation::squares) {
    add_up(Work::losses(job), Work::sums(job), blockIdx.x >= job.started);
  }
}

}  // namespace fosls::cuda

// The two thin ends of a tile of points: the seeds that enter the network, and the residuals or
// the cotangent at its output. A tile has a row for each stream of each point.
#pragma once

#include "instruction.cuh"

namespace fosls::cuda {

// kResident: the arena is in shared memory.
template <class T, bool kResident>
class Ends {
 public:
  FOSLS_DEVICE Ends(const Job<T>& job, unsigned index)
      : job_(job), part_(job.part_of(index)), index_(index) {
    const Index left = part_.points - start();
    const int points = left < part_.each ? int(left) : part_.each;
    extent_ = {points, part_.count, padded(points * part_.count), job.arena.stride,
               job.arena.thin_stride};
  }

  static FOSLS_DEVICE T* arena(const Job<T>& job) {
    return kResident ? static_cast<T*>(shared_memory())
                     : job.overflow + blockIdx.x * job.arena.size;
  }

  static FOSLS_DEVICE T* sums(const Job<T>& job, int copy = 0) {
    return job.sums + (blockIdx.x * job.copies + copy) * job.sums_size();
  }

  // Each thread's sum of squared residuals.
  static FOSLS_DEVICE T* losses(const Job<T>& job) { return arena(job) + job.arena.losses_at; }

  // Adds those up in a fixed order, into the block's sums.
  static FOSLS_DEVICE void deposit_loss(const Job<T>& job) {
    T* const values = losses(job);
    if (thread() < 32) {
      for (unsigned i = thread() + 32; i < blockDim.x; i += 32) values[thread()] += values[i];
    }
    __syncthreads();
    share_range(job.copies, [&](int copy) {
      T total = 0;
      for (int i = copy; i < 32; i += job.copies) total += values[i];
      deposit(sums(job, copy), total, blockIdx.x >= job.started);
    });
  }

 protected:
  FOSLS_DEVICE const Stage& stage(int l) const { return job_.shape.stages[l]; }
  FOSLS_DEVICE Index start() const { return Index{index_ - part_.first_tile} * part_.each; }
  FOSLS_DEVICE bool first() const { return index_ == blockIdx.x && index_ >= job_.started; }
  FOSLS_DEVICE int last() const { return job_.shape.depth - 1; }
  FOSLS_DEVICE int used() const { return extent_.points * extent_.count; }
  FOSLS_DEVICE const T* weight(int l) const { return job_.packed + stage(l).packed_weight_at(); }
  FOSLS_DEVICE T* seeds() const { return arena(job_) + job_.arena.seeds_at; }
  FOSLS_DEVICE T* out() const { return arena(job_) + job_.arena.out_at; }

  FOSLS_DEVICE Products<T> products() const {
    return {job_.terms + part_.terms_at, coefficients(), part_.terms, part_.first};
  }

  FOSLS_DEVICE void read_seeds() const {
    const int inputs = stage(0).inputs, repeats = part_.repeats, terms = part_.terms;
    const Index origin = repeats == 1 ? start() : start() / repeats;
    const int offset = int(start() - origin * repeats);
    const auto source = [&](int p) { return origin + (repeats == 1 ? p : (offset + p) / repeats); };
    fill(seeds(), inputs, [&](int p, int s, T* to) {
      copy_row(to, part_.streams + (source(p) * extent_.count + s) * inputs, inputs);
    });
    share_range(part_.each * terms, [&](int i) {
      const T* given = i < extent_.points * terms ? part_.coefficients : nullptr;
      coefficients()[i] = given ? given[source(i / terms) * terms + i % terms] : T(1);
    });
  }

  // Takes an entry of the last layer's product, without its bias.
  FOSLS_DEVICE void write_output(int row, int o, T value) const {
    const Stage& head = stage(last());
    if (row % extent_.count == 0) value += job_.packed[head.packed_at + o];
    if (job_.operation == Operation::jet_forward) {
      job_.out[(start() * extent_.count + row) * head.outputs + o] = value;
    } else {
      out()[o * extent_.thin_stride + row] = value;
    }
  }

  FOSLS_DEVICE void write_seeds_gradient(int row, int d, T value) const {
    job_.streams_gradient[(start() * extent_.count + row) * stage(0).inputs + d] = value;
  }

  // Between the sweeps: the output jet gives way to the gradient in it. Ends on a barrier, if it
  // does anything.
  FOSLS_DEVICE void turn() const {
    if (job_.formula.code) {
      apply_formula();
      return __syncthreads();
    }
    if (job_.operation == Operation::loss_and_gradient || job_.operation == Operation::jacobian) {
      measure();
      __syncthreads();
    }
    if (job_.backward) {
      read_cotangent();
      __syncthreads();
    }
  }

  const Job<T>& job_;
  const Part<T>& part_;
  unsigned index_;
  Extent extent_;

 private:
  FOSLS_DEVICE T* coefficients() const { return arena(job_) + job_.arena.coefficients_at; }
  FOSLS_DEVICE T* residuals() const { return arena(job_) + job_.arena.residuals_at; }

  // Calls set(p, s, to) for each row of a thin array, and zeroes the rows past the last point.
  template <class Set>
  FOSLS_DEVICE void fill(T* array, int columns, Set&& set) const {
    share_range(extent_.rows, [&](int row) {
      const int p = row / extent_.count;
      if (p < extent_.points) return set(p, row - p * extent_.count, array + row);
#pragma unroll 1
      for (int c = 0; c < columns; ++c) array[c * extent_.thin_stride + row] = 0;
    });
  }

  // Up to four numbers, whose loads are then in flight together.
  static FOSLS_DEVICE Quad<T> gather(const T* from, int left) {
    return {{from[0], left > 1 ? from[1] : 0, left > 2 ? from[2] : 0, left > 3 ? from[3] : 0}};
  }

  FOSLS_DEVICE void scatter(T* to, int left, Quad<T> quad) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < left) to[i * extent_.thin_stride] = quad[i];
    }
  }

  FOSLS_DEVICE void copy_row(T* to, const T* from, int columns) const {
#pragma unroll 1
    for (int c = 0; c < columns; c += 4) {
      scatter(to + c * extent_.thin_stride, columns - c, gather(from + c, columns - c));
    }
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

  // A thread takes a point, and keeps its rows where the residuals would be.
  FOSLS_DEVICE void apply_formula() const {
    const Formula<T>& formula = job_.formula;
    const int outputs = stage(last()).outputs, stride = part_.each;
    share_range(extent_.points, [&](int p) {
      T *const rows = residuals() + p, *row = rows, *const jet = out() + p * extent_.count;
      const auto each_entry = [&](auto&& visit) {
#pragma unroll 1
        for (int n = 0, s = 0, o = 0; n < extent_.count * outputs; ++n, row += stride) {
          visit(jet[o * extent_.thin_stride + s]);
          if (++o == outputs) o = 0, ++s;
        }
      };
      each_entry([&](T entry) { *row = entry; });
#pragma unroll 4
      for (int i = 0; i < formula.given; ++i, row += stride) {
        *row = formula.data[(start() + p) * formula.given + i];
      }
      run_formula(formula.code, formula.length, rows, stride);
      each_entry([&](T& entry) { entry = *row; });
      losses(job_)[thread()] += *row;
#pragma unroll 1
      for (int i = 0; i < formula.extra; ++i) {
        formula.out[(start() + p) * formula.extra + i] = *(row += stride);
      }
    });
    fill(out(), outputs, [](int, int, T*) {});
  }

  FOSLS_DEVICE void read_cotangent() const {
    const int outputs = stage(last()).outputs, size = extent_.count * outputs;
    fill(out(), outputs, [&](int p, int s, T* to) {
      if (job_.operation == Operation::jet_backward) {
        return copy_row(to, job_.cotangent + (start() + p) * size + s * outputs, outputs);
      }
      const T* a = coefficients_of(p * part_.residuals) + s * outputs;
      const T* weights = residuals() + p * part_.residuals;
#pragma unroll 1
      for (int o = 0; o < outputs; o += 4) {
        Quad<T> total{};
#pragma unroll 1
        for (int r = 0; r < part_.residuals; ++r) {
          total += weights[r] * gather(a + Index{r} * size + o, outputs - o);
        }
        scatter(to + o * extent_.thin_stride, outputs - o, total);
      }
    });
  }
};

// The body of a fused kernel. Each block of a persistent grid takes every gridDim-th tile; there
// are no more blocks than tiles, so every block sets its sums.
template <class Tile, class T>
FOSLS_DEVICE void run_tiles(const Job<T>& job) {
  Tile::losses(job)[thread()] = 0;
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < job.tiles; index += gridDim.x) Tile(job, index).run();
  if (job.operation == Operation::loss_and_gradient) Tile::deposit_loss(job);
}

}  // namespace fosls::cuda

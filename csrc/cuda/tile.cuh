// The general fused kernel, which takes tiles of points through the whole network and back. Sizes
// are run-time values, so one kernel serves every network and operation.
#pragma once

#include "ends.cuh"

namespace fosls::cuda {

template <class T, bool kResident>
class Tile : public Ends<T, kResident> {
  using Base = Ends<T, kResident>;
  using Base::arena, Base::first, Base::last, Base::out, Base::products, Base::seeds, Base::stage;
  using Base::extent_, Base::job_, Base::start, Base::used, Base::weight;

 public:
  using Base::Base;

  // Ends on a barrier.
  FOSLS_DEVICE void run() const {
    this->read_seeds();
    // Activations skip the rows past the last point; every other array takes its zeros from these.
    auto* rest = reinterpret_cast<Vector<T>*>(buffer(0) + used() * extent_.stride);
    share_range((extent_.rows - used()) * extent_.stride / kVector<T>,
                [&](int i) { rest[i] = {}; });
    __syncthreads();
    forward();
    this->turn();
    if (job_.backward) backward();
  }

 private:
  using Offset = std::conditional_t<kResident, int, Index>;

  FOSLS_DEVICE T* buffer(int i) const { return arena(job_) + Offset{i} * job_.arena.buffer_size(); }
  FOSLS_DEVICE T* gradient() const { return Base::sums(job_) + kGradientAt; }
  FOSLS_DEVICE View<T> wide(const T* data) const { return {data, extent_.stride, 1}; }
  FOSLS_DEVICE View<T> thin(const T* data) const { return {data, 1, extent_.thin_stride}; }

  FOSLS_DEVICE T* z(int l) const {
    return buffer(l > job_.arena.first_kept ? 1 + l - job_.arena.first_kept : 1);
  }

  // The gradient in a hidden layer's z. That in the last layer's takes the place of `out`.
  FOSLS_DEVICE T* dz(int l) const { return buffer(l % 2 ? 0 : job_.arena.buffers - 1); }

  // Calls copy(here, there) for each vector of layer l's z and its place in the stash, if any.
  template <class Copy>
  FOSLS_DEVICE void stash(int l, Copy&& copy) const {
    if (!kResident || !job_.backward || l == 0 || l >= job_.arena.first_kept) return;
    auto* here = reinterpret_cast<Vector<T>*>(z(l));
    auto* there = reinterpret_cast<Vector<T>*>(
        job_.overflow + blockIdx.x * job_.arena.stash_size() + (l - 1) * job_.arena.buffer_size());
    share_range(used() * extent_.stride / kVector<T>, [&](int i) { copy(here[i], there[i]); });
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
    if (job_.operation == Operation::jet_backward) return;
    const Stage& head = stage(last());
    contract(extent_, h, weight(last()), head.outputs, head.inputs,
             [&](int row, int o, T value) { this->write_output(row, o, value); });
    __syncthreads();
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
      contract(extent_, dz(0), weight(0), stage(0).inputs, stage(0).outputs,
               [&](int row, int d, T value) { this->write_seeds_gradient(row, d, value); });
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
};

template <class T, bool kResident>
__global__ void __launch_bounds__(32 * most_warps<T>(kResident), 1)
    fused(const __grid_constant__ Job<T> job) {
  run_tiles<Tile<T, kResident>>(job);
}

}  // namespace fosls::cuda

// The streams of a single layer. With few inputs this is bound by its writes, so a thread takes
// one unit at one point, straight from torch's tensors, in one launch with no workspace.
#pragma once

#include "pointwise.cuh"

namespace fosls::cuda {

template <class T>
struct Features {
  Layer<T> layer;
  const T *streams, *coefficients;
  T* out;
  Index points;
  int count, products;
  Term terms[kMostProducts];
};

template <class T>
__global__ void features(const __grid_constant__ Features<T> job) {
  const int inputs = job.layer.inputs, units = job.layer.outputs;
  for (Index i = Index{blockIdx.x} * blockDim.x + threadIdx.x; i < job.points * units;
       i += gridDim.x * blockDim.x) {
    const Index p = i / units, m = i - p * units;
    const auto z = [&](int s) {
      const T *w = job.layer.weight + m * inputs, *x = job.streams + (p * job.count + s) * inputs;
      T total = 0;
#pragma unroll 2
      for (int d = 0; d < inputs; ++d) total += w[d] * x[d];
      return total;
    };
    const T value = z(0) + (job.layer.bias ? job.layer.bias[m] : T(0));
    Derivatives<T> d{};
    dispatch(job.layer.activation,
             [&](auto kind) { d = derivatives<decltype(kind)::value, Math<T>>(value); });
    T* const h = job.out + p * job.count * units + m;
    h[0] = d.d0;
#pragma unroll 1
    for (int s = 1; s < job.count; ++s) h[s * units] = d.d1 * z(s);
#pragma unroll 1
    for (int t = 0; t < job.products; ++t) {
      const Term term = job.terms[t];
      const T c = job.coefficients ? job.coefficients[p * job.products + t] : T(1);
      h[term.k * units] += c * d.d2 * z(term.a) * z(term.b);
    }
  }
}

}  // namespace fosls::cuda

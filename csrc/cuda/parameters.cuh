// Between torch's parameters and the packed image: `pack` runs before the fused kernel, and
// `reduce` after it. A warp takes 32 numbers of the image, which all belong to one layer.
#pragma once

#include "job.cuh"

namespace fosls::cuda {

// The parameter at a place in the image: weight (m, k), or bias m if k is -1. Padding lies beyond
// the layer's sizes.
struct Entry {
  int layer, m, k;
};

enum class Image { weights, transposed, gradient };

// The inverse of the layouts in linear.cuh and hopper/wide.cuh.
template <class T>
FOSLS_DEVICE Entry locate(const Shape& shape, int at, Image image) {
  int l = 0;
  while (l + 1 < shape.depth && at >= shape.stages[l + 1].packed_at) ++l;
  const Stage& stage = shape.stages[l];
  if (at < stage.packed_weight_at()) return {l, at - stage.packed_at, -1};
  at -= stage.packed_weight_at();
  const int outputs = padded(stage.outputs), inputs = padded(stage.inputs);
  if (l == 0) return {l, at % outputs, at / outputs};
  if (l == shape.depth - 1) return {l, at / inputs, at % inputs};
  const bool transposed = shape.hopper ? image != Image::weights : image == Image::transposed;
  const int across = (transposed ? outputs : inputs) / 32;
  int row, column;
  if (shape.hopper) {
    const int block = at / 512, j = at / 128 % 4, g = at / 16 % 8, t = at / 4 % 4;
    const int low = at % 2, high = at / 2 % 2;
    const bool sums = image == Image::gradient;
    row = block / across * 16 + 2 * g + (sums ? high : low);
    column =
        block % across * 32 + (sums ? j / 2 * 16 + 4 * t + 2 * low + j % 2 : 8 * j + 4 * high + t);
  } else {
    constexpr int n = kVector<T>;
    const int block = at / 1024, e = at / 512 % 2, i = at / 128 % 4, lane = at / n % 32;
    row = block / across * 32 + place<T>(lane / 4, i);
    column = block % across * 32 + place<T>(lane % 4 * 2 + e, at % 128 / (32 * n) * n + at % n);
  }
  return transposed ? Entry{l, column, row} : Entry{l, row, column};
}

template <class T>
struct Packing {
  T* packed;
  int size;  // of one image, or two with the transposed one
  const T *weights[kMostLayers], *biases[kMostLayers];  // a null weight is the identity
  Shape shape;
};

static_assert(sizeof(Packing<double>) <= 4096);

template <class T>
__global__ void pack(const __grid_constant__ Packing<T> job) {
  for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < job.size;
       at += gridDim.x * blockDim.x) {
    const Image image = at < job.shape.size ? Image::weights : Image::transposed;
    const auto [l, m, k] = locate<T>(job.shape, at % job.shape.size, image);
    const Stage& stage = job.shape.stages[l];
    T value = 0;
    if (m < stage.outputs && k < stage.inputs) {
      if (k >= 0) {
        value = job.weights[l] ? job.weights[l][m * stage.inputs + k] : T(m == k);
      } else if (job.biases[l]) {
        value = job.biases[l][m];
      }
    }
    job.packed[at] = value;
  }
}

template <class T>
struct Reduction {
  const T* sums;
  Index stride;
  int blocks;          // of the fused kernel; may be 0
  T *gradient, *loss;  // either may be null
  Shape shape;
};

// Adds up the blocks' sums in a fixed order: each warp its share, then the first warp theirs.
template <class T>
__global__ void __launch_bounds__(1024) reduce(const __grid_constant__ Reduction<T> job) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int at = 32 * blockIdx.x + lane;
  T* to = at == 0 ? job.loss : nullptr;
  if (at >= kGradientAt) {
    const auto [l, m, k] = locate<T>(job.shape, at - kGradientAt, Image::gradient);
    const Stage& stage = job.shape.stages[l];
    const int begin = k < 0 ? stage.bias_at : stage.weight_at;
    if (begin >= 0 && m < stage.outputs && k < stage.inputs) {
      to = job.gradient + begin + (k < 0 ? m : m * stage.inputs + k);
    }
  }
  double total = 0;
  if (to) {
#pragma unroll 8
    for (int block = warp; block < job.blocks; block += warps) {
      total += job.sums[block * job.stride + at];
    }
  }
  double* const shares = static_cast<double*>(shared_memory());
  shares[threadIdx.x] = total;
  __syncthreads();
  if (to && warp == 0) {
    for (int other = 1; other < warps; ++other) total += shares[32 * other + lane];
    *to = T(total);
  }
}

}  // namespace fosls::cuda

// What the host tells the kernels. All of it travels as launch arguments, which a CUDA graph
// records, so there is no copy to wait for; their limit of 4 KB sets the limits below.
#pragma once

#include "kernels.h"
#include "quad.cuh"

namespace fosls::cuda {

// Mirrored in fosls_fast/_kernels/cuda.py.
constexpr int kMostLayers = 100, kMostStreams = 256, kMostProducts = 256;
constexpr int kMostParts = 8;  // more batches take more launches

// A block's sums are its loss, padded, then its gradient laid out like the packed image.
constexpr int kGradientAt = 32;

// Warps of a multiprocessor. 12 leave a thread 168 registers and 8 leave 255: enough not to spill.
template <class T>
FOSLS_INLINE constexpr int most_warps(bool resident) {
  return sizeof(T) == 4 && resident ? 12 : 8;
}

// How matrices are multiplied: by FMAs, on tensor cores at full accuracy, or in plain TF32.
enum class Engine : int { fma, mma, tf32 };
enum class Operation : int { jet_forward, jet_backward, loss_and_gradient, jacobian };

struct Stage {
  int inputs, outputs;
  Activation activation;
  int packed_at;           // in the packed image: the padded bias, then the weights
  int weight_at, bias_at;  // as in `Layer`

  FOSLS_INLINE int packed_weight_at() const { return packed_at + padded(outputs); }
};

// A network of at least two layers. The first and last are thin, and those between are wide.
struct Shape {
  int depth;
  int size;     // of the packed image
  bool hopper;  // whether the wide layers are packed for the kernel in hopper/
  Stage stages[kMostLayers];
};

struct Term {
  unsigned char k, a, b;  // as in `Product`
};

// One batch. For a Jacobian each of its rows counts as a point, which needs its own backward sweep.
template <class T>
struct Part {
  const T *streams, *coefficients, *a, *b;
  Index points;
  int count, first, terms, terms_at;
  int residuals;  // of a point; or the rows of a formula
  int repeats;    // consecutive points that share their seeds
  int each;       // points of a full tile
  unsigned first_tile;
};

// A block's working memory, in numbers. A tile has a row for each stream of each point.
//
// For the general kernel it begins with `buffers` arrays [rows][stride]: the first and last carry h
// forward and gradients back, and the others hold pre-activations z. Layers after `first_kept` have
// one each. Those up to it share one: the first layer's z is computed again, and the others' wait
// in global memory.
struct Arena {
  int rows, stride, thin_stride;  // odd numbers of vectors, so that no access has a bank conflict
  int buffers, first_kept;
  Index seeds_at, out_at;  // [inputs or outputs][thin_stride]
  Index coefficients_at, residuals_at, losses_at, size;

  FOSLS_INLINE int buffer_size() const { return rows * stride; }
  FOSLS_INLINE Index stash_size() const {
    return first_kept > 1 ? Index{first_kept - 1} * buffer_size() : 0;
  }
};

template <class T>
struct Job {
  Operation operation;
  Engine engine;
  bool backward;
  Arena arena;
  const T* packed;  // the image, then one with the wide layers transposed
  int copies;       // of a narrow network that run side by side in a block
  T* sums;          // [blocks][copies][sums_size]
  T* overflow;      // for each block, its stash; or its arena, if shared memory cannot hold that

  T* out;  // the output jet, or the residuals of a Jacobian
  const T* cotangent;
  T* streams_gradient;
  T* matrix;
  Index parameters;
  Formula<T> formula;  // if it has code, in place of the one part's rows

  unsigned started;  // the blocks whose sums an earlier launch has set
  unsigned tiles;
  Part<T> parts[kMostParts];
  Term terms[kMostProducts];
  Shape shape;

  FOSLS_DEVICE const Part<T>& part_of(unsigned tile) const {
    int i = 0;
#pragma unroll
    for (int later = 1; later < kMostParts; ++later) i += tile >= parts[later].first_tile;
    return parts[i];
  }

  FOSLS_INLINE Index sums_size() const {
    if (operation == Operation::jet_forward || operation == Operation::jacobian) return 0;
    return kGradientAt + (backward ? shape.size : 0);
  }
};

static_assert(sizeof(Job<double>) <= 4096);

}  // namespace fosls::cuda

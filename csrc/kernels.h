// What a back end implements. The bindings have checked every size and index before it is called.
// Arrays of T are contiguous and on the back end's device; all else is in host memory.
#pragma once

#include <cstddef>

#include "program.h"

namespace fosls {

template <class T>
struct Layer {
  const T* weight;  // [outputs, inputs]
  const T* bias;    // [outputs], or null
  int inputs, outputs;
  Activation activation;
  Index weight_at, bias_at;  // offsets in the flat gradient or a Jacobian row; -1 if not wanted
};

template <class T>
struct Network {
  const Layer<T>* layers;
  int depth;         // at least 1
  Index parameters;  // P, the number of wanted ones
};

// Adds c σ''(z_0) z_a z_b to stream k; a and b are first-order streams, k a second-order one.
struct Product {
  int k, a, b;
};

template <class T>
struct Seeds {
  const T* streams;       // [points, count, inputs]
  const T* coefficients;  // [points, terms], or null for ones
  const Product* products;
  Index points;  // may be 0
  int count, first, terms;
};

// Rows r[n, r] = Σ a[n, r, s, o] out[n, s, o] - b[n, r].
template <class T>
struct Batch {
  Seeds<T> seeds;
  const T* a;  // [points, rows, count, outputs]
  const T* b;  // [points, rows]
  int rows;    // may be 0
};

// A loss of any form, as instructions that run at each point between the sweeps. Its rows begin
// with the output jet [count, outputs] and the point's data. Then come its results: the loss's
// gradient in the jet, the loss, and `extra` numbers more.
template <class T>
struct Formula {
  const Instruction* code;  // on the back end's device; every operand is a row
  int length, rows;
  const T* data;  // [points, given]
  T* out;         // [points, extra]
  int given, extra;
};

// What torch lends a call.
struct Context {
  // Uninitialised memory on the device, aligned to 64 bytes, that lives until the call returns.
  // Throws if there is none.
  void* (*allocate)(const Context&, std::size_t bytes);
  void* owner;  // for `allocate`

  // CPU: torch's thread count and its `torch_parallel_for`.
  int threads;
  std::int32_t (*parallel_for)(Index begin, Index end, Index grain, void (*)(Index, Index, void*),
                               void* closure);

  // CUDA: the device's index, torch's current stream on it, and whether plain TF32 is allowed.
  int device;
  void* stream;
  bool tf32;
};

// Every output is uninitialised and must be written in full, with zeros if there are no points.
// Errors are C++ exceptions.
template <class T>
struct Kernels {
  // out [points, count, outputs].
  void (*jet_forward)(const Context&, const Network<T>&, const Seeds<T>&, T* out);

  // The gradient [P] of Σ cotangent·out and, unless null, its gradient in the seeds' streams.
  void (*jet_backward)(const Context&, const Network<T>&, const Seeds<T>&, const T* cotangent,
                       T* gradient, T* streams_gradient);

  // The scalar Σ r² over `count` batches, and its gradient [P]. With P = 0 there is no backward.
  void (*loss_and_gradient)(const Context&, const Network<T>&, const Batch<T>* batches, int count,
                            T* loss, T* gradient);

  // The same for the sum of a formula over the points, with `streams_gradient` as above.
  void (*formula_and_gradient)(const Context&, const Network<T>&, const Seeds<T>&,
                               const Formula<T>&, T* loss, T* gradient, T* streams_gradient);

  // r [points, rows] and its Jacobian [points, rows, P]. With P = 0 there is no backward.
  void (*jacobian)(const Context&, const Network<T>&, const Batch<T>&, T* r, T* matrix);

  // out [columns, columns] += JᵀJ on and below the diagonal; what lies above is left undefined.
  void (*gram)(const Context&, const T* matrix, Index rows, Index columns, T* out);

  // The lower triangle of L [size, size], from that of L Lᵀ. If there is none, its last entry is
  // NaN.
  void (*cholesky)(const Context&, const T* matrix, Index size, T* out);

  // Writes only what the program stores, and adds to the sums.
  void (*run)(const Context&, const Program&, const Operands<T>&);
};

struct Backend {
  Kernels<float> float32;
  Kernels<double> float64;
};

}  // namespace fosls

// A tile's activations, forward and back. A thread takes all streams of four units at one point.
#pragma once

#include <cmath>

#include "chain.h"
#include "linear.cuh"

namespace fosls::cuda {

// CUDA's full-accuracy functions, for the formulas of activations.h.
template <class T>
struct Math {
  using Scalar = T;
  static FOSLS_INLINE T tanh(T z) { return std::tanh(z); }
  static FOSLS_INLINE T exp(T z) { return std::exp(z); }
  static FOSLS_INLINE T log1p(T z) { return std::log1p(z); }
  static FOSLS_INLINE T erfc(T z) { return std::erfc(z); }
  template <class Function>
  static FOSLS_INLINE T lanewise(T z, Function&& function) {
    return function(z);
  }
  static FOSLS_INLINE void sincos(float z, float& s, float& c) { ::sincosf(z, &s, &c); }
  static FOSLS_INLINE void sincos(double z, double& s, double& c) { ::sincos(z, &s, &c); }
};

template <class T, class Function>
FOSLS_DEVICE Derivatives<Quad<T>> elementwise(Quad<T> z, Function&& function) {
  Derivatives<Quad<T>> all;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Derivatives<T> one = function(z[i]);
    all.d0[i] = one.d0, all.d1[i] = one.d1, all.d2[i] = one.d2, all.d3[i] = one.d3;
  }
  return all;
}

template <Activation A, class T>
FOSLS_DEVICE Derivatives<Quad<T>> sigma(Quad<T> z) {
  return elementwise(z, [](T one) { return derivatives<A, Math<T>>(one); });
}

// How a tile's second-order streams arise from its streams 1 to `first`.
template <class T>
struct Products {
  const Term* terms;
  const T* coefficients;  // [points][count]
  int count, first;
};

// A point's streams, as chain.h takes them.
template <class T>
struct Looped {
  const Products<T>& products;
  int count, point;

  template <class Body>
  FOSLS_DEVICE void each_first(Body&& body) const {
#pragma unroll 1
    for (int s = 1; s <= products.first; ++s) body(s);
  }
  template <class Body>
  FOSLS_DEVICE void each_second(Body&& body) const {
#pragma unroll 1
    for (int s = products.first + 1; s < count; ++s) body(s);
  }
  template <class Body>
  FOSLS_DEVICE void each_product(Body&& body) const {
#pragma unroll 1
    for (int t = 0; t < products.count; ++t) {
      const Term term = products.terms[t];
      body(term.k, term.a, term.b, products.coefficients[point * products.count + t]);
    }
  }
};

// The streams of one quad of units at one point.
template <class T>
struct Streams {
  T* value;
  int stride;

  FOSLS_DEVICE Quad<T> operator[](int s) const { return load(value + s * stride); }
  FOSLS_DEVICE void set(int s, Quad<T> quad) const { store(value + s * stride, quad); }
  FOSLS_DEVICE void add(int s, Quad<T> quad) const { set(s, (*this)[s] + quad); }
};

// Calls body(p, σ, z, other) at each quad. The bias is added here, as only stream 0 has one.
template <class T, class Body>
FOSLS_DEVICE void share_units(const Extent& tile, const Stage& stage, const T* packed, T* zs,
                              T* others, Body&& body) {
  share_quads<T>(stage.outputs, [&](int column, int first, int step) {
    const Quad<T> bias = load(packed + stage.packed_at + column);
    dispatch(stage.activation, [&](auto kind) {
#pragma unroll 1
      for (int p = first; p < tile.points; p += step) {
        const int at = p * tile.count * tile.stride + column;
        const Streams<T> z{zs + at, tile.stride}, other{others + at, tile.stride};
        body(p, sigma<decltype(kind)::value>(z[0] + bias), z, other);
      }
    });
  });
}

template <class T>
FOSLS_DEVICE void activate(const Extent& tile, const Products<T>& products, const Stage& stage,
                           const T* packed, T* zs, T* hs) {
  share_units(tile, stage, packed, zs, hs, [&](int p, const auto& d, Streams<T> z, Streams<T> h) {
    h.set(0, d.d0);
    chain(d, Looped<T>{products, tile.count, p}, z, h);
  });
}

// In place, turns the gradient in h into that in z, and z into h for the next layer's weights.
template <class T>
FOSLS_DEVICE void activate_back(const Extent& tile, const Products<T>& products, const Stage& stage,
                                const T* packed, T* zs, T* gs) {
  share_units(tile, stage, packed, zs, gs, [&](int p, const auto& d, Streams<T> z, Streams<T> g) {
    const Looped<T> shape{products, tile.count, p};
    chain_back(d, shape, z, g, g);
    z.set(0, d.d0);
    chain(d, shape, z, z);
  });
}

}  // namespace fosls::cuda

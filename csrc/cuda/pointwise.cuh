// A tile's activations, forward and back. A thread takes all streams of four units at one point.
#pragma once

#include <cmath>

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
#pragma unroll 1
    for (int s = 1; s < tile.count; ++s) h.set(s, d.d1 * z[s]);
#pragma unroll 1
    for (int t = 0; t < products.count; ++t) {
      const Term term = products.terms[t];
      h.add(term.k, products.coefficients[p * products.count + t] * d.d2 * z[term.a] * z[term.b]);
    }
  });
}

// In place, turns the gradient in h into that in z, and z into h for the next layer's weights.
template <class T>
FOSLS_DEVICE void activate_back(const Extent& tile, const Products<T>& products, const Stage& stage,
                                const T* packed, T* zs, T* gs) {
  share_units(tile, stage, packed, zs, gs, [&](int p, const auto& d, Streams<T> z, Streams<T> g) {
    // The products read z of the first order and g of the second, so those are scaled last.
    const bool plain = products.count == 0;
    Quad<T> value = d.d1 * g[0];
    z.set(0, d.d0);
#pragma unroll 1
    for (int s = 1; s < tile.count; ++s) {
      const Quad<T> z_s = z[s], g_s = g[s];
      value += d.d2 * z_s * g_s;
      if (plain || s <= products.first) g.set(s, d.d1 * g_s);
      if (plain || s > products.first) z.set(s, d.d1 * z_s);
    }
    if (!plain) {
#pragma unroll 1
      for (int t = 0; t < products.count; ++t) {
        const Term term = products.terms[t];
        const T c = products.coefficients[p * products.count + t];
        const Quad<T> z_a = z[term.a], z_b = z[term.b], g_k = c * g[term.k];
        value += d.d3 * z_a * z_b * g_k;
        g.add(term.a, d.d2 * g_k * z_b);
        g.add(term.b, d.d2 * g_k * z_a);
        z.add(term.k, c * d.d2 * z_a * z_b);
      }
#pragma unroll 1
      for (int s = 1; s < tile.count; ++s) {
        const Streams<T> late = s <= products.first ? z : g;
        late.set(s, d.d1 * late[s]);
      }
    }
    g.set(0, value);
  });
}

}  // namespace fosls::cuda

// An activation applied to the streams of one vector of points, and its backward.
#pragma once

#include "elementary.h"
#include "matrix.h"

namespace fosls {
namespace {

// An activation is a long chain of dependent operations; several units at once keep the core busy.
constexpr int kUnits = kRegisters / 8;

// h = σ(z + bias) on U units, stream by stream; `c` holds the products' coefficients. The streams
// of z are replaced by q_s = ∂h_s/∂z_0, which is all that the backward needs of any activation.
template <Activation A, int U, class T>
FOSLS_INLINE void activate_units(Matrix<T> h, Matrix<T> z, const T* bias, const Seeds<T>& seeds,
                                 const Vector<T>* c) {
  using V = Vector<T>;
  Derivatives<V> d[U];
  FOSLS_UNROLL
  for (int i = 0; i < U; ++i) d[i] = derivatives<A, VectorMath<T>>(z[0][i] + bias[i]);
  FOSLS_UNROLL
  for (int i = 0; i < U; ++i) h[0][i] = d[i].d0, z[0][i] = d[i].d1;
  const auto chain = [&](int s) __attribute__((always_inline)) {
    FOSLS_UNROLL
    for (int i = 0; i < U; ++i) {
      const V stream = z[s][i];
      h[s][i] = d[i].d1 * stream;
      z[s][i] = d[i].d2 * stream;
    }
  };
  for (int k = seeds.first + 1; k < seeds.count; ++k) chain(k);
  for (int t = 0; t < seeds.terms; ++t) {
    const auto [k, a, b] = seeds.products[t];
    FOSLS_UNROLL
    for (int i = 0; i < U; ++i) {
      const V product = c[t] * z[a][i] * z[b][i];
      h[k][i] += d[i].d2 * product;
      z[k][i] += d[i].d3 * product;
    }
  }
  for (int s = 1; s <= seeds.first; ++s) chain(s);
}

template <Activation A, class T>
__attribute__((noinline)) void activate(Matrix<T> h, Matrix<T> z, const T* bias, int width,
                                        Seeds<T> seeds, const Vector<T>* c) {
  static constexpr T kNoBias[kUnits] = {};
  int i = 0;
  for (; i + kUnits <= width; i += kUnits) {
    activate_units<A, kUnits>(h.from(0, i), z.from(0, i), bias ? bias + i : kNoBias, seeds, c);
  }
  for (; i < width; ++i) {
    activate_units<A, 1>(h.from(0, i), z.from(0, i), bias ? bias + i : kNoBias, seeds, c);
  }
}

// dz from dh on U units: dz_0 = Σ q_s dh_s and dz_s = σ' dh_s, and a product adds
// c σ'' z_b dh_k = c q_b dh_k to dz_a, and likewise to dz_b. In place.
template <int U, class T>
FOSLS_INLINE void backward_units(Matrix<T> d, Matrix<T> q, const Seeds<T>& seeds,
                                 const Vector<T>* c) {
  using V = Vector<T>;
  V slope[U], sum[U];
  FOSLS_UNROLL
  for (int i = 0; i < U; ++i) slope[i] = q[0][i], sum[i] = slope[i] * d[0][i];
  const auto chain = [&](int s) __attribute__((always_inline)) {
    FOSLS_UNROLL
    for (int i = 0; i < U; ++i) {
      sum[i] += q[s][i] * d[s][i];
      d[s][i] *= slope[i];
    }
  };
  for (int s = 1; s <= seeds.first; ++s) chain(s);
  for (int t = 0; t < seeds.terms; ++t) {
    const int k = seeds.products[t].k, a = seeds.products[t].a, b = seeds.products[t].b;
    const auto pull = [&](int to, int other, V factor) __attribute__((always_inline)) {
      FOSLS_UNROLL
      for (int i = 0; i < U; ++i) d[to][i] += factor * d[k][i] * q[other][i];
    };
    // A second update of one place would wait for the first.
    a == b ? pull(a, a, 2 * c[t]) : (pull(a, b, c[t]), pull(b, a, c[t]));
  }
  for (int k = seeds.first + 1; k < seeds.count; ++k) chain(k);
  FOSLS_UNROLL
  for (int i = 0; i < U; ++i) d[0][i] = sum[i];
}

template <class T>
__attribute__((noinline)) void activate_backward(Matrix<T> d, Matrix<T> q, int width,
                                                 Seeds<T> seeds, const Vector<T>* c) {
  int i = 0;
  for (; i + kUnits <= width; i += kUnits) {
    backward_units<kUnits>(d.from(0, i), q.from(0, i), seeds, c);
  }
  for (; i < width; ++i) backward_units<1>(d.from(0, i), q.from(0, i), seeds, c);
}

}  // namespace
}  // namespace fosls

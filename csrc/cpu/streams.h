// An activation applied to the streams of one vector of points, and its backward.
#pragma once

#include "elementary.h"
#include "matrix.h"

namespace fosls {
namespace {

// h = σ(z + bias), stream by stream; `c` holds the products' coefficients. The streams of z are
// replaced by q_s = ∂h_s/∂z_0, which is all that the backward needs, whatever the activation.
template <Activation A, class T>
void activate(Matrix<T> h, Matrix<T> z, const T* bias, int width, const Seeds<T>& seeds,
              const Vector<T>* c) {
  using V = Vector<T>;
  const int count = seeds.count, first = seeds.first, terms = seeds.terms;
  for (int i = 0; i < width; ++i) {
    const auto d = derivatives<A, VectorMath<T>>(bias ? z[0][i] + bias[i] : z[0][i]);
    const auto chain = [&](int s) __attribute__((always_inline)) {
      const V stream = z[s][i];
      h[s][i] = d.d1 * stream;
      z[s][i] = d.d2 * stream;
    };
    h[0][i] = d.d0;
    z[0][i] = d.d1;
    for (int k = first + 1; k < count; ++k) chain(k);
    for (int t = 0; t < terms; ++t) {
      const auto [k, a, b] = seeds.products[t];
      const V product = c[t] * z[a][i] * z[b][i];
      h[k][i] += d.d2 * product;
      z[k][i] += d.d3 * product;
    }
    for (int s = 1; s <= first; ++s) chain(s);
  }
}

// dz from dh: dz_0 = Σ q_s dh_s and dz_s = σ' dh_s, and a product adds c σ'' z_b dh_k = c q_b dh_k
// to dz_a, and likewise to dz_b.
template <class T>
void activate_backward(Matrix<T> dz, Matrix<T> dh, Matrix<T> q, int width, const Seeds<T>& seeds,
                       const Vector<T>* c) {
  using V = Vector<T>;
  const int count = seeds.count;
  for (int i = 0; i < width; ++i) {
    const V slope = q[0][i];
    V sum = slope * dh[0][i];
    for (int s = 1; s < count; ++s) {
      const V stream = dh[s][i];
      sum += q[s][i] * stream;
      dz[s][i] = slope * stream;
    }
    dz[0][i] = sum;
  }
  for (int t = 0; t < seeds.terms; ++t) {
    const auto [k, a, b] = seeds.products[t];
    for (int i = 0; i < width; ++i) {
      const V pulled = c[t] * dh[k][i];
      dz[a][i] += pulled * q[b][i];
      dz[b][i] += pulled * q[a][i];
    }
  }
}

}  // namespace
}  // namespace fosls

// The chain rule through an activation and its reverse, once, for every kernel of a perceptron.
//
// A jet gives stream s as jet[s], and takes set(s, value) and add(s, value). A `Shape` calls back
// with each first-order stream, each second-order one, and each product (k, a, b, c) of `Seeds`.
// The order of the steps lets a result overwrite the jet that it comes from.
#pragma once

#include "activations.h"

namespace fosls {

// The derivatives of h = σ(z): h_s = σ' z_s, and a product adds c σ'' z_a z_b to h_k.
template <class V, class Shape, class Z, class H>
FOSLS_DEVICE void chain(const Derivatives<V>& d, const Shape& shape, const Z& z, H&& h) {
  const auto scale = [&](auto s) FOSLS_LAMBDA { h.set(s, d.d1 * z[s]); };
  shape.each_second(scale);
  shape.each_product([&](auto k, auto a, auto b, auto c)
                         FOSLS_LAMBDA { h.add(k, c * d.d2 * z[a] * z[b]); });
  shape.each_first(scale);
}

// The gradient dz in z, from the gradient g in h.
template <class V, class Shape, class Z, class G, class Dz>
FOSLS_DEVICE void chain_back(const Derivatives<V>& d, const Shape& shape, const Z& z, const G& g,
                             Dz&& dz) {
  V value = d.d1 * g[0], curved = V{};
  const auto scale = [&](auto s) FOSLS_LAMBDA {
    const V g_s = g[s];
    curved += z[s] * g_s;
    dz.set(s, d.d1 * g_s);
  };
  shape.each_first(scale);
  shape.each_product([&](auto k, auto a, auto b, auto c) FOSLS_LAMBDA {
    const V g_k = c * g[k], to_a = g_k * z[b], to_b = g_k * z[a];
    value += d.d3 * (to_a * z[a]);
    dz.add(a, d.d2 * to_a);
    dz.add(b, d.d2 * to_b);
  });
  shape.each_second(scale);
  value += d.d2 * curved;
  dz.set(0, value);
}

// The slope of tanh is a function of its value, f(h) = 1 - h². With f, f' and f'' for σ', σ'' and
// σ''', `chain_back` gives the same from h as it would from z, so z need not be kept.
template <class V>
FOSLS_INLINE Derivatives<V> tanh_in_its_value(V h) {
  return {h, 1 - h * h, -(h + h), V{} - 2};
}

}  // namespace fosls

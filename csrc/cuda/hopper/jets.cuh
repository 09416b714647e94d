// Activations in registers, forward and back. Registers need fixed indices, so this code is
// compiled for each number of streams.
#pragma once

#include "../pointwise.cuh"
#include "slots.cuh"

namespace fosls::cuda::hopper {

using Four = Quad<float>;  // two points of two units

// Slots as the S streams of pairs of points. Slots that are left over are zero.
template <int S>
struct Jets {
  static constexpr int kPairs = points_of(S) / 2;
  Four at[kPairs][S];

  FOSLS_DEVICE Jets() {}

  FOSLS_DEVICE explicit Jets(const Slots& slots) {
    each([&](int q, int s, int i, int n) { at[q][s][i] = slots.at[n]; });
  }

  FOSLS_DEVICE Slots slots() const {
    Slots slots{};
    each([&](int q, int s, int i, int n) { slots.at[n] = at[q][s][i]; });
    return slots;
  }

  // Stream s, which is known only at run time to lie from kLeast to kMost.
  template <int kLeast, int kMost>
  FOSLS_DEVICE Four pick(int q, int s) const {
    Four picked = at[q][kLeast];
#pragma unroll
    for (int other = kLeast + 1; other <= kMost; ++other) {
#pragma unroll
      for (int i = 0; i < 4; ++i) picked[i] = s == other ? at[q][other][i] : picked[i];
    }
    return picked;
  }

  template <int kLeast, int kMost>
  FOSLS_DEVICE void add(int q, int s, Four value) {
#pragma unroll
    for (int other = kLeast; other <= kMost; ++other) {
      const bool chosen = kLeast == kMost || s == other;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        at[q][other][i] = chosen ? at[q][other][i] + value[i] : at[q][other][i];
    }
  }

 private:
  template <class Body>
  static FOSLS_DEVICE void each(Body&& body) {
#pragma unroll
    for (int n = 0; n < 4 * S * kPairs; ++n) {
      const int point = n / 2 / S;
      body(point / 2, n / 2 % S, point % 2 * 2 + n % 2, n);
    }
  }
};

// Calls body(slots as Jets<streams>).
template <int S = 1, class Body>
FOSLS_DEVICE void with_jets(int streams, const Slots& slots, Body&& body) {
  if constexpr (S < kMostStreams) {
    if (streams != S) return with_jets<S + 1>(streams, slots, body);
  }
  body(Jets<S>(slots));
}

// A call, since seven activations unrolled over all slots would flood the instruction cache.
__device__ __noinline__ inline Derivatives<Four> any_sigma(Activation activation, Four z) {
  Derivatives<Four> d;
  dispatch(activation, [&](auto kind) { d = sigma<decltype(kind)::value>(z); });
  return d;
}

// Brings z to the form in which it is kept: with its bias, and under kTanh with tanh for its value.
template <bool kTanh, int S>
FOSLS_DEVICE void settle(Jets<S>& z, float2 bias) {
#pragma unroll
  for (auto& pair : z.at) {
    pair[0] += Four{{bias.x, bias.y, bias.x, bias.y}};
    if constexpr (kTanh) pair[0] = sigma<Activation::tanh>(pair[0]).d0;
  }
}

// An activation at a settled z. The products' coefficients begin at the thread's first point.
template <bool kTanh, int S>
class Activated {
  static constexpr int kPairs = Jets<S>::kPairs;

 public:
  FOSLS_DEVICE Activated(Activation activation, const Jets<S>& z, const Products<float>& products)
      : z_(z), products_(products) {
#pragma unroll
    for (int q = 0; q < kPairs; ++q) {
      if constexpr (kTanh) {
        d_[q] = elementwise(z.at[q][0],
                            [](float t) { return from_slope<Activation::tanh>(t, 1 - t * t); });
      } else {
        d_[q] = any_sigma(activation, z.at[q][0]);
      }
    }
  }

  FOSLS_DEVICE Jets<S> value() const {
    Jets<S> h;
#pragma unroll
    for (int q = 0; q < kPairs; ++q) {
      h.at[q][0] = d_[q].d0;
#pragma unroll
      for (int s = 1; s < S; ++s) h.at[q][s] = d_[q].d1 * z_.at[q][s];
    }
    if constexpr (S > 2) {
      each_product([&](int q, Term term, Four c, Four z_a, Four z_b) {
        h.template add<2, S - 1>(q, term.k, c * d_[q].d2 * z_a * z_b);
      });
    }
    return h;
  }

  // The gradient in z, given that in h.
  FOSLS_DEVICE Jets<S> back(const Jets<S>& g) const {
    Jets<S> dz;
#pragma unroll
    for (int q = 0; q < kPairs; ++q) {
      Four curved{};
#pragma unroll
      for (int s = 0; s < S; ++s) {
        dz.at[q][s] = d_[q].d1 * g.at[q][s];
        if (s) curved += z_.at[q][s] * g.at[q][s];
      }
      if (S > 1) dz.at[q][0] += d_[q].d2 * curved;
    }
    if constexpr (S > 2) {
      each_product([&](int q, Term term, Four c, Four z_a, Four z_b) {
        const Four g_k = c * g.template pick<2, S - 1>(q, term.k);
        dz.at[q][0] += d_[q].d3 * z_a * z_b * g_k;
        dz.template add<1, S - 2>(q, term.a, d_[q].d2 * g_k * z_b);
        dz.template add<1, S - 2>(q, term.b, d_[q].d2 * g_k * z_a);
      });
    }
    return dz;
  }

 private:
  template <class Body>
  FOSLS_DEVICE void each_product(Body&& body) const {
#pragma unroll 1
    for (int t = 0; t < products_.count; ++t) {
      const Term term = products_.terms[t];
#pragma unroll
      for (int q = 0; q < kPairs; ++q) {
        const float* c = products_.coefficients + 2 * q * products_.count + t;
        const float one = c[0], other = c[products_.count];
        body(q, term, Four{{one, one, other, other}}, z_.template pick<1, S - 2>(q, term.a),
             z_.template pick<1, S - 2>(q, term.b));
      }
    }
  }

  const Jets<S>& z_;
  const Products<float> products_;
  Derivatives<Four> d_[kPairs];
};

}  // namespace fosls::cuda::hopper

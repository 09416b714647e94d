// Activations in registers, forward and back. Registers need fixed indices, so this code is
// compiled for each number of streams.
#pragma once

#include "../pointwise.cuh"
#include "slots.cuh"

namespace fosls::cuda::hopper {

using Four = Quad<float>;  // two points of two units

// A `Four` for each of P pairs of points.
template <int P>
struct Fours {
  Four at[P];

  template <class Function>
  static FOSLS_DEVICE Fours of(Function&& function) {
    Fours fours;
#pragma unroll
    for (int q = 0; q < P; ++q) fours.at[q] = function(q);
    return fours;
  }
  FOSLS_DEVICE friend Fours operator*(const Fours& a, const Fours& b) {
    return of([&](int q) { return a.at[q] * b.at[q]; });
  }
  FOSLS_DEVICE void operator+=(const Fours& b) {
    *this = of([&](int q) { return at[q] + b.at[q]; });
  }
};

// A stream that is known only at run time to lie from kLeast to kMost.
template <int kLeast, int kMost>
struct Within {
  int s;
};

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

  using Stream = Fours<kPairs>;

  FOSLS_DEVICE Stream operator[](int s) const {
    return Stream::of([&](int q) { return at[q][s]; });
  }

  FOSLS_DEVICE void set(int s, const Stream& stream) {
#pragma unroll
    for (int q = 0; q < kPairs; ++q) at[q][s] = stream.at[q];
  }

  template <int kLeast, int kMost>
  FOSLS_DEVICE Stream operator[](Within<kLeast, kMost> which) const {
    return Stream::of([&](int q) {
      Four picked = at[q][kLeast];
#pragma unroll
      for (int s = kLeast + 1; s <= kMost; ++s) picked = choose(s == which.s, at[q][s], picked);
      return picked;
    });
  }

  template <int kLeast, int kMost>
  FOSLS_DEVICE void add(Within<kLeast, kMost> which, const Stream& stream) {
#pragma unroll
    for (int s = kLeast; s <= kMost; ++s) {
      const bool chosen = kLeast == kMost || s == which.s;
      set(s, Stream::of([&](int q) { return choose(chosen, at[q][s] + stream.at[q], at[q][s]); }));
    }
  }

 private:
  static FOSLS_DEVICE Four choose(bool first, Four a, Four b) {
#pragma unroll
    for (int i = 0; i < 4; ++i) b[i] = first ? a[i] : b[i];
    return b;
  }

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

// The S streams as chain.h takes them. No result overwrites its source here, so all streams may go
// before the products: with those of the first order on the way back, and otherwise the second.
// The products' coefficients begin at the thread's first point.
template <int S, bool kBack>
struct Unrolled {
  const Products<float>& products;

  template <class Body>
  FOSLS_DEVICE void each_first(Body&& body) const {
#pragma unroll
    for (int s = 1; s < (kBack ? S : 0); ++s) body(s);
  }
  template <class Body>
  FOSLS_DEVICE void each_second(Body&& body) const {
#pragma unroll
    for (int s = 1; s < (kBack ? 0 : S); ++s) body(s);
  }
  template <class Body>
  FOSLS_DEVICE void each_product([[maybe_unused]] Body&& body) const {
    if constexpr (S > 2) {
#pragma unroll 1
      for (int t = 0; t < products.count; ++t) {
        const Term term = products.terms[t];
        body(Within<2, S - 1>{term.k}, Within<1, S - 2>{term.a}, Within<1, S - 2>{term.b},
             Jets<S>::Stream::of([&](int q) {
               const float* c = products.coefficients + 2 * q * products.count + t;
               return Four{{c[0], c[0], c[products.count], c[products.count]}};
             }));
      }
    }
  }
};

// An activation at a settled z.
template <bool kTanh, int S>
class Activated {
 public:
  FOSLS_DEVICE Activated(Activation activation, const Jets<S>& z, const Products<float>& products)
      : z_(z), products_(products) {
#pragma unroll
    for (int q = 0; q < Jets<S>::kPairs; ++q) {
      Derivatives<Four> d;
      if constexpr (kTanh) {
        d = elementwise(z.at[q][0],
                        [](float t) { return from_slope<Activation::tanh>(t, 1 - t * t); });
      } else {
        d = any_sigma(activation, z.at[q][0]);
      }
      d_.d0.at[q] = d.d0, d_.d1.at[q] = d.d1, d_.d2.at[q] = d.d2, d_.d3.at[q] = d.d3;
    }
  }

  FOSLS_DEVICE Jets<S> value() const {
    Jets<S> h;
    h.set(0, d_.d0);
    chain(d_, Unrolled<S, false>{products_}, z_, h);
    return h;
  }

  // The gradient in z, given that in h.
  FOSLS_DEVICE Jets<S> back(const Jets<S>& g) const {
    Jets<S> dz;
    chain_back(d_, Unrolled<S, true>{products_}, z_, g, dz);
    return dz;
  }

 private:
  const Jets<S>& z_;
  const Products<float> products_;
  Derivatives<typename Jets<S>::Stream> d_;
};

}  // namespace fosls::cuda::hopper

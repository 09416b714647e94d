// Each activation with its first three derivatives, once, for CPU vectors and CUDA scalars alike.
#pragma once

#ifdef __CUDACC__
#define FOSLS_INLINE __host__ __device__ __forceinline__
#define FOSLS_DEVICE __device__ __forceinline__
#define FOSLS_LAMBDA
#elif defined(__SANITIZE_ADDRESS__)  // which is slow to compile where all is inlined
#define FOSLS_INLINE inline
#define FOSLS_DEVICE inline
#define FOSLS_LAMBDA
#else
#define FOSLS_INLINE inline __attribute__((always_inline))
#define FOSLS_DEVICE FOSLS_INLINE
#define FOSLS_LAMBDA __attribute__((always_inline))
#endif

namespace fosls {

// In the order of `ACTIVATIONS` in network.py; `none` follows an MLP's last layer.
enum class Activation : int { tanh, sin, sigmoid, silu, gelu, softplus, relu, none };

template <class V>
struct Derivatives {
  V d0, d1, d2, d3;
};

// All four from σ and σ', for the activations where those suffice.
template <Activation A, class V>
FOSLS_INLINE Derivatives<V> from_slope(V d0, V d1) {
  static_assert(A == Activation::tanh || A == Activation::sin);
  if constexpr (A == Activation::tanh) {
    return {d0, d1, -2 * d0 * d1, d1 * (4 - 6 * d1)};
  } else {
    return {d0, d1, -d0, -d1};
  }
}

// `Math` names its element type `Scalar`, and has static tanh(z), sincos(z, sine, cosine),
// exp(z) for z <= 0, log1p(z) for 0 <= z <= 1, and erfc(z).
template <Activation A, class Math, class V>
FOSLS_INLINE Derivatives<V> derivatives(V z) {
  using T = typename Math::Scalar;
  [[maybe_unused]] const V zero{}, one = zero + 1;
  if constexpr (A == Activation::none) {
    return {z, one, zero, zero};
  } else if constexpr (A == Activation::relu) {
    return {z <= 0 ? zero : z, z <= 0 ? zero : z > 0 ? one : z, zero, zero};
  } else if constexpr (A == Activation::tanh) {
    const V t = Math::tanh(z);
    return from_slope<A>(t, 1 - t * t);
  } else if constexpr (A == Activation::sin) {
    V sine, cosine;
    Math::sincos(z, sine, cosine);
    return from_slope<A>(sine, cosine);
  } else if constexpr (A == Activation::gelu) {
    const V square = z * z;
    const V cdf = Math::erfc(z * T(-0.70710678118654752440)) * T(0.5);
    const V pdf = Math::exp(square * T(-0.5)) * T(0.39894228040143267794);
    const V moment = z * pdf;  // stays finite where z² overflows
    return {z * cdf, cdf + moment, 2 * pdf - z * moment, z * (z * moment) - 4 * moment};
  } else {
    // The logistic function s and its derivatives, from e^-|z| so that neither tail cancels.
    const V e = Math::exp(z < 0 ? z : -z), r = 1 / (1 + e);
    const V s = z < 0 ? e * r : r, s1 = e * r * r, s2 = s1 * (1 - 2 * s), s3 = s1 * (1 - 6 * s1);
    if constexpr (A == Activation::sigmoid) {
      return {s, s1, s2, s3};
    } else if constexpr (A == Activation::silu) {
      return {z * s, s + z * s1, 2 * s1 + z * s2, 3 * s2 + z * s3};
    } else {
      const auto linear = z > 20;  // where torch's softplus returns z itself
      const V value = (z < 0 ? zero : z) + Math::log1p(e);
      return {linear ? z : value, linear ? one : s, linear ? zero : s1, linear ? zero : s2};
    }
  }
}

template <Activation A>
struct Kind {
  static constexpr Activation value = A;
};

// Calls body(Kind<activation>{}), to turn a run-time choice into a compile-time one.
template <class Body>
FOSLS_INLINE void dispatch(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::tanh:
      return body(Kind<Activation::tanh>{});
    case Activation::sin:
      return body(Kind<Activation::sin>{});
    case Activation::sigmoid:
      return body(Kind<Activation::sigmoid>{});
    case Activation::silu:
      return body(Kind<Activation::silu>{});
    case Activation::gelu:
      return body(Kind<Activation::gelu>{});
    case Activation::softplus:
      return body(Kind<Activation::softplus>{});
    case Activation::relu:
      return body(Kind<Activation::relu>{});
    case Activation::none:
      return body(Kind<Activation::none>{});
  }
}

}  // namespace fosls

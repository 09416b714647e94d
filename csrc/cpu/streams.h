// An activation applied to the streams of one vector of points, and its backward.
#pragma once

#include "chain.h"
#include "elementary.h"
#include "matrix.h"

namespace fosls {
namespace {

// How many of σ', σ'' and σ''' a layer keeps. The others follow from those and from σ.
constexpr int kept_slopes(Activation activation) {
  return activation == Activation::tanh ? 0 : activation == Activation::sin ? 1 : 3;
}

// What a layer keeps for the backward sweep. If it has no slopes, h overwrites z.
template <class T>
struct Kept {
  Matrix<T> z, h, slopes;
};

// A vector for each of U units.
template <class T, int U>
struct Units {
  static constexpr int size = U;
  Vector<T> at[U];

  template <class Function>
  static FOSLS_INLINE Units of(Function&& function) {
    Units units;
    FOSLS_UNROLL
    for (int i = 0; i < U; ++i) units.at[i] = function(i);
    return units;
  }
  FOSLS_INLINE Units operator*(const Units& b) const {
    return of([&](int i) FOSLS_LAMBDA { return at[i] * b.at[i]; });
  }
  FOSLS_INLINE friend Units operator*(Vector<T> c, const Units& b) {
    return of([&](int i) FOSLS_LAMBDA { return c * b.at[i]; });
  }
  FOSLS_INLINE void operator+=(const Units& b) {
    *this = of([&](int i) FOSLS_LAMBDA { return at[i] + b.at[i]; });
  }
};

// Calls body(Units{}, the first of them) across a width.
template <class T, int U, class Body>
FOSLS_INLINE void each_units(int width, Body&& body) {
  int i = 0;
  for (; i + U <= width; i += U) body(Units<T, U>{}, i);
  for (; U > 1 && i < width; ++i) body(Units<T, 1>{}, i);
}

// The streams of U units in memory, as chain.h takes them.
template <class T, int U>
struct Stored {
  Matrix<T> streams;

  FOSLS_INLINE Units<T, U> operator[](int s) const {
    return Units<T, U>::of([&](int i) FOSLS_LAMBDA { return streams[s][i]; });
  }
  FOSLS_INLINE void set(int s, const Units<T, U>& units) const {
    FOSLS_UNROLL
    for (int i = 0; i < U; ++i) streams[s][i] = units.at[i];
  }
  FOSLS_INLINE void add(int s, Units<T, U> units) const {
    units += (*this)[s];
    set(s, units);
  }
  FOSLS_INLINE void flush(int) const {}
};

// The same in registers, until those from some stream on are flushed.
template <class T, int U, int S>
struct Held {
  Stored<T, U> home;
  Units<T, U> at[S];

  FOSLS_INLINE Held(Matrix<T> streams) : home{streams} {
    FOSLS_UNROLL
    for (int s = 0; s < S; ++s) at[s] = home[s];
  }
  FOSLS_INLINE Units<T, U> operator[](int s) const { return at[s]; }
  FOSLS_INLINE void set(int s, const Units<T, U>& units) { at[s] = units; }
  FOSLS_INLINE void add(int s, const Units<T, U>& units) { at[s] += units; }
  FOSLS_INLINE void flush(int first) const {
    FOSLS_UNROLL
    for (int s = first; s < S; ++s) home.set(s, at[s]);
  }
};

// The streams of any seeds. Several units at once repay the loops over them.
template <class T>
struct AnyShape {
  static constexpr int kUnits = kRegisters / 8, kCount = 0;  // which is not known
  template <int U>
  using Jet = Stored<T, U>;

  const Seeds<T> seeds;
  const Vector<T>* coefficients;

  static bool fits(const Seeds<T>&) { return true; }

  template <class Body>
  FOSLS_INLINE void each_first(Body&& body) const {
    for (int s = 1; s <= seeds.first; ++s) body(s);
  }
  template <class Body>
  FOSLS_INLINE void each_second(Body&& body) const {
    for (int s = seeds.first + 1; s < seeds.count; ++s) body(s);
  }
  template <class Body>
  FOSLS_INLINE void each_product(Body&& body) const {
    for (int t = 0; t < seeds.terms; ++t) {
      const Product product = seeds.products[t];
      body(product.k, product.a, product.b, coefficients[t]);
    }
  }
};

// F first-order streams and, unless Q is 0, one more that takes the squares of the first Q of them:
// a gradient, and a Laplacian with lower terms. These fit in registers, which saves a third.
template <class T, int F, int Q>
struct FixedShape {
  static constexpr int kUnits = 1, kCount = 1 + F + (Q > 0);
  template <int U>
  using Jet = Held<T, U, kCount>;

  Vector<T> coefficients[Q + 1] = {};

  FOSLS_INLINE FixedShape(const Seeds<T>&, const Vector<T>* given) {
    FOSLS_UNROLL
    for (int t = 0; t < Q; ++t) coefficients[t] = given[t];
  }

  static bool fits(const Seeds<T>& seeds) {
    bool fits = seeds.first == F && seeds.count == kCount && seeds.terms == Q;
    for (int t = 0; fits && t < Q; ++t) {
      fits = seeds.products[t].a == t + 1 && seeds.products[t].b == t + 1;
    }
    return fits;
  }

  template <class Body>
  FOSLS_INLINE void each_first(Body&& body) const {
    FOSLS_UNROLL
    for (int s = 1; s <= F; ++s) body(s);
  }
  template <class Body>
  FOSLS_INLINE void each_second(Body&& body) const {
    if constexpr (Q > 0) body(F + 1);
  }
  template <class Body>
  FOSLS_INLINE void each_product(Body&& body) const {
    FOSLS_UNROLL
    for (int s = 1; s <= Q; ++s) body(F + 1, s, s, coefficients[s - 1]);
  }
};

// h_0 = σ(z_0 + bias), with its slopes. It is a long chain of dependent operations, so it has a
// short loop to itself, of which the core overlaps many turns.
template <Activation A, class T>
void activate_values(const Kept<T>& kept, const T* bias, int width) {
  const auto [z, h, slopes] = kept;
  _Pragma("GCC unroll 2") for (int i = 0; i < width; ++i) {
    const auto d = derivatives<A, VectorMath<T>>(z[0][i] + (bias ? bias[i] : 0));
    h[0][i] = d.d0;
    if (kept_slopes(A) > 0) slopes[0][i] = d.d1;
    if (kept_slopes(A) > 1) slopes[1][i] = d.d2, slopes[2][i] = d.d3;
  }
}

// The other streams of h or, with `kBack`, the gradient in z in place of that in h.
template <bool kBack, int kSlopes, class Shape, class T>
void activate_streams(const Kept<T>& layer, Matrix<T> gradient, int width, const Seeds<T>& seeds,
                      const Vector<T>* coefficients) {
  const Shape shape{seeds, coefficients};
  const Kept<T> kept = layer;  // a copy, which no store of a vector can change
  each_units<T, Shape::kUnits>(width, [&](auto units, int at) FOSLS_LAMBDA {
    using Jet = typename Shape::template Jet<units.size>;
    Derivatives<decltype(units)> d;
    FOSLS_UNROLL
    for (int i = 0; i < units.size; ++i) {
      const auto slope = [&](int k) FOSLS_LAMBDA { return kept.slopes[k][at + i]; };
      Derivatives<Vector<T>> one = tanh_in_its_value(kept.h[0][at + i]);
      if (kSlopes == 0 && !kBack) one = from_slope<Activation::tanh>(one.d0, one.d1);
      if (kSlopes == 1) one = from_slope<Activation::sin>(one.d0, slope(0));
      if (kSlopes == 3) one = {one.d0, slope(0), slope(1), slope(2)};
      d.d1.at[i] = one.d1, d.d2.at[i] = one.d2, d.d3.at[i] = one.d3;
    }
    const Jet z{(kSlopes ? kept.z : kept.h).from(0, at)};
    Jet result{(kBack ? gradient : kept.h).from(0, at)};
    kBack ? chain_back(d, shape, z, result, result) : chain(d, shape, z, result);
    result.flush(kBack ? 0 : 1);
  });
}

}  // namespace
}  // namespace fosls

// A hidden layer's product with its activation, forward and back, and the choice of routines.
#pragma once

#include "streams.h"

namespace fosls {
namespace {

// A product of `rows` by `depth` weights with one group's streams.
template <class T>
struct Factors {
  Matrix<T> weight, streams;
  int rows, depth;
};

// With 32 registers a block of sums holds all the streams of several units, so tanh can be applied
// before they are stored, while the next block begins. That gains a twentieth at width 40.
template <bool kBack, class Shape, class T>
struct TanhLayer {
  static constexpr int S = Shape::kCount, kRows = block_rows(S), kSizes = 3;

  // Whether even blocks of these rows all have a size that is compiled.
  static bool fits(int rows) { return rows / ceil_div(rows, kRows) > kRows - kSizes; }

  // Writes h or, with `kBack`, the gradient in z to `to`, and adds its value to any `bias_sums`.
  static void run(Matrix<T> to, const Factors<T>& factors, const T* bias, Vector<T>* bias_sums,
                  Matrix<T> h, const Seeds<T>& seeds, const Vector<T>* coefficients) {
    static constexpr std::array routines{blocks<kRows>, blocks<kRows - 1>, blocks<kRows - 2>};
    const Shape shape{seeds, coefficients};
    even_blocks<kRows>(factors.rows, [&](int row, int height, int count) {
      routines[kRows - height](to, factors, bias, bias_sums, h, shape, row, row + height * count);
    });
  }

 private:
  struct Jet {
    Vector<T> at[S];

    FOSLS_INLINE Vector<T> operator[](int s) const { return at[s]; }
    FOSLS_INLINE void set(int s, Vector<T> v) { at[s] = v; }
    FOSLS_INLINE void add(int s, Vector<T> v) { at[s] += v; }
  };

  template <int R>
  static void blocks(Matrix<T> to, const Factors<T>& factors, const T* bias, Vector<T>* bias_sums,
                     Matrix<T> h, const Shape& shape, int row, int end) {
    const auto [weight, streams, rows, depth] = factors;
    for (; row < end; row += R) {
      Vector<T> sums[S][R];
      multiply_block(sums, weight.from(0, row), streams, depth);
      FOSLS_UNROLL
      for (int i = 0; i < R * !kBack; ++i) {
        sums[0][i] = VectorMath<T>::tanh(sums[0][i] + bias[row + i]);
      }
      Vector<T>*out[S], *kept[S];
      FOSLS_UNROLL
      for (int s = 0; s < S; ++s) out[s] = opaque(to[s] + row), kept[s] = opaque(h[s] + row);
      FOSLS_UNROLL
      for (int i = 0; i < R; ++i) {
        Jet jet, own;
        FOSLS_UNROLL
        for (int s = 0; s < S; ++s) jet.at[s] = sums[s][i], own.at[s] = kBack ? kept[s][i] : jet[s];
        const Derivatives<Vector<T>> d = tanh_in_its_value(own[0]);
        kBack ? chain_back(d, shape, own, jet, jet)
              : chain(from_slope<Activation::tanh>(d.d0, d.d1), shape, own, jet);
        FOSLS_UNROLL
        for (int s = 0; s < S; ++s) out[s][i] = jet[s];
        if (kBack && bias_sums) bias_sums[row + i] += jet[0];
      }
    }
  }
};

// The routines for one layer and one kind of seeds.
template <class T>
struct Routines {
  decltype(&activate_values<Activation::tanh, T>) values = nullptr;
  decltype(&activate_streams<false, 0, AnyShape<T>, T>) forward = nullptr, backward = nullptr;
  // If not null, these take the place of the product and of those above.
  decltype(&TanhLayer<false, FixedShape<T, 2, 0>, T>::run) whole = nullptr, whole_back = nullptr;

  Routines() = default;

  // `above` is the width of the next layer.
  Routines(const Layer<T>& layer, int above, const Seeds<T>& seeds) {
    dispatch(layer.activation, [&](auto kind) {
      values = activate_values<kind.value, T>;
      first_fit<kept_slopes(kind.value), FixedShape<T, 0, 0>, FixedShape<T, 1, 0>,
                FixedShape<T, 2, 0>, FixedShape<T, 3, 0>, FixedShape<T, 1, 1>, FixedShape<T, 2, 1>,
                FixedShape<T, 2, 2>, FixedShape<T, 3, 3>>(layer.outputs, seeds);
    });
    // Larger weights need the panels of `multiply`.
    if (std::max(layer.inputs, layer.outputs) > kDepth || !layer.bias) whole = nullptr;
    if (std::max(above, layer.outputs) > kDepth) whole_back = nullptr;
  }

 private:
  template <int kSlopes, class Shape = AnyShape<T>, class... Others>
  void first_fit([[maybe_unused]] int width, const Seeds<T>& seeds) {
    if (!Shape::fits(seeds)) return first_fit<kSlopes, Others...>(width, seeds);
    forward = activate_streams<false, kSlopes, Shape, T>;
    backward = activate_streams<true, kSlopes, Shape, T>;
    if constexpr (kSlopes == 0 && kRegisters == 32 && (Shape::kCount == 3 || Shape::kCount == 4)) {
      if (!TanhLayer<false, Shape, T>::fits(width)) return;
      whole = TanhLayer<false, Shape, T>::run, whole_back = TanhLayer<true, Shape, T>::run;
    }
  }
};

}  // namespace
}  // namespace fosls

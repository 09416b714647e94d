// A warp's 32 × 32 block of a matrix product C = A Bᵀ, by each engine.
//
// Lane (g, t) = (lane / 4, lane % 4) ends with C[i][e][j]: row i of quad g, and column j of quad
// 2t + e. Each step takes 16 terms of the sum: a(step, g, t)[i][κ] must give row i of quad g at
// four of them, the same four as b(step, g, t)[j][κ] does. Which rows, columns and terms these
// are is the caller's choice, and it chooses so that all its accesses are whole vectors.
#pragma once

#include "job.cuh"

namespace fosls::cuda {

template <class T>
struct Operand {
  Quad<T> at[4];
};

template <class T>
struct Block {
  T at[4][2][4];
};

// Rows 2m and 2m + 1 of a Block, as the accumulators of four MMAs.
template <class T>
struct Half {
  T at[4][4];

  FOSLS_DEVICE void add_product(const Operand<T>& a, int m, const Operand<T>& b) {
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      const Quad<T>&upper = a.at[2 * m], &lower = a.at[2 * m + 1];
      const T left[4] = {upper[k], lower[k], upper[k + 1], lower[k + 1]};
      T right[4][2];
#pragma unroll
      for (int n = 0; n < 8; ++n) right[n / 2][n % 2] = b.at[n / 2][k + n % 2];
      mma(at, left, right);
    }
  }
};

template <class T, class Function>
FOSLS_DEVICE Operand<T> map(const Operand<T>& x, Function&& function) {
  Operand<T> y;
#pragma unroll
  for (int n = 0; n < 16; ++n) y.at[n / 4][n % 4] = function(x.at[n / 4][n % 4]);
  return y;
}

FOSLS_DEVICE float round_to_tf32(float x) {
  return __uint_as_float((__float_as_uint(x) + 0x1000u) & 0xffffe000u);
}

// The MMA truncates. This adds half a TF32 ulp on average, in one instruction that keeps a NaN.
FOSLS_DEVICE float nudge_to_tf32(float x) { return x * (1 + 0.6931f / 2048); }

// x = high + low, where TF32 holds `high` exactly and `low` to within an ulp of x. The carry can
// turn a NaN into a zero `high`, but then `low` is NaN.
struct Split {
  Operand<float> high, low;

  FOSLS_DEVICE explicit Split(const Operand<float>& x) {
    high = map(x, round_to_tf32);
    low = map(x, [](float v) { return v - round_to_tf32(v); });
  }
};

// Three TF32 products for one of float32. Tensor cores round their sums towards zero, a bias that
// would grow with every step: so a step starts from zero, small terms first, and is added outside.
FOSLS_DEVICE void add_split_product(Half<float> (&sum)[2], const Operand<float>& left,
                                    const Operand<float>& right) {
  const Split a(left), b(right);
#pragma unroll
  for (int m = 0; m < 2; ++m) {
    Half<float> step{};
    step.add_product(a.low, m, b.high);
    step.add_product(a.high, m, b.low);
    step.add_product(a.high, m, b.high);
#pragma unroll
    for (int n = 0; n < 16; ++n) sum[m].at[n / 4][n % 4] += step.at[n / 4][n % 4];
  }
}

// add(sum, a, b) takes one step.
template <class T, class A, class B, class Add>
FOSLS_DEVICE Block<T> tensor_product(int steps, A&& a, B&& b, Add&& add) {
  const int g = thread() % 32 / 4, t = thread() % 4;
  Half<T> sum[2] = {};
  Operand<T> ahead = a(0, g, t);  // weights come from L2, so they are fetched a step early
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const Operand<T> now = ahead;
    if (step + 1 < steps) ahead = a(step + 1, g, t);
    add(sum, now, b(step, g, t));
  }
  Block<T> c;
#pragma unroll
  for (int n = 0; n < 32; ++n) c.at[n / 8][n / 4 % 2][n % 4] = sum[n / 16].at[n % 4][n / 4 % 4];
  return c;
}

template <class T, class A, class B>
FOSLS_DEVICE Block<T> fma_product(int steps, A&& a, B&& b) {
  const int g = thread() % 32 / 4, t = thread() % 4;
  Block<T> c{};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
#pragma unroll(sizeof(T) == 4 ? 2 : 1)
    for (int terms = 0; terms < 4; ++terms) {
      const Operand<T> left = a(step, g, terms);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const Operand<T> right = b(step, 2 * t + e, terms);
#pragma unroll
        for (int n = 0; n < 64; ++n) {
          const int k = n / 16, i = n / 4 % 4, j = n % 4;
          c.at[i][e][j] += left.at[i][k] * right.at[j][k];
        }
      }
    }
  }
  return c;
}

// All lanes of the warp must call.
template <class T, class A, class B>
FOSLS_DEVICE Block<T> product([[maybe_unused]] Engine engine, int steps, A&& a, B&& b) {
  if constexpr (kTensorCores) {
    const auto add = [](Half<T>(&sum)[2], const Operand<T>& left, const Operand<T>& right) {
      sum[0].add_product(left, 0, right);
      sum[1].add_product(left, 1, right);
    };
    if constexpr (sizeof(T) == 8) {
      if (engine != Engine::fma) return tensor_product<T>(steps, a, b, add);
    } else if (engine == Engine::mma) {
      return tensor_product<T>(steps, a, b, [](auto&&... all) { add_split_product(all...); });
    } else if (engine == Engine::tf32) {
      return tensor_product<T>(steps, a, b, [&](auto& sum, const auto& left, const auto& right) {
        add(sum, map(left, nudge_to_tf32), map(right, nudge_to_tf32));
      });
    }
  }
  return fma_product<T>(steps, a, b);
}

}  // namespace fosls::cuda

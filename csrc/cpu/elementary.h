// Elementary functions on vectors, each within 4 ULP over the range it states. NaN propagates.
// The polynomials are Chebyshev interpolants, lowest degree first.
#pragma once

#include <cmath>
#include <limits>

#include "vector.h"

namespace fosls {
namespace {

template <class T>
struct Constants;

template <>
struct Constants<float> {
  static constexpr float smallest_exponent = -87.3f, largest_angle = 6000;
  // Split so that products with whole multiples in range are exact, with or without FMA.
  static constexpr float ln2[] = {0x1.62e4p-1f, 0x1.7f7d1cp-20f};
  static constexpr float half_pi[] = {0x1.922p+0f, -0x1.2aep-18f, -0x1.deap-31f, 0x1.184698p-44f};
  // (e^r - 1 - r) / r² for |r| <= ln(2) / 2.
  static constexpr float exp[] = {0.5f, 0.166665767f, 0.0416665542f, 0.00836323288f,
                                  0.00139262508f};
  // tanh r = (r + r³ p) / q, in r², for |r| <= ln(2) / 4.
  static constexpr float tanh_p[] = {1.f / 15}, tanh_q[] = {1, 2.f / 5};
  // (sin r - r) / r³ and (cos r - 1) / r², in r², for |r| <= π / 4.
  static constexpr float sin[] = {-0.166666645f, 0.00833272461f, -0.000195828307f};
  static constexpr float cos[] = {-0.5f, 0.0416666645f, -0.00138882793f, 2.45428711e-05f};
  // (atanh s - s) / s³, in s², for s <= 1 / 3.
  static constexpr float atanh[] = {0.333331608f, 0.200122976f, 0.139825789f, 0.140788892f};
  // (x + 3) e^(x²) erfc x, in (x - 3) / (x + 3), for 0 <= x <= 28.
  static constexpr float erfc[] = {1.07400692f,      -0.883394407f,  0.590227624f,
                                   -0.310468371f,    0.119536696f,   -0.0268188946f,
                                   -0.00125139244f,  0.00300588428f, -0.000474479599f,
                                   -0.000231441257f, 4.74170075e-05f};
};

template <>
struct Constants<double> {
  static constexpr double smallest_exponent = -708.3, largest_angle = 1e7;
  static constexpr double ln2[] = {0x1.62e42feep-1, 0x1.a39ef35793c76p-33};
  static constexpr double half_pi[] = {0x1.921fb548p+0, -0x1.de973dc8p-31, -0x1.9d9cceb8p-62,
                                       -0x1.1fc8f8cbb5bf7p-93};
  static constexpr double exp[] = {0.5,
                                   0.1666666666666667,
                                   0.04166666666666667,
                                   0.008333333333326084,
                                   0.0013888888888883711,
                                   0.0001984126987500228,
                                   2.480158732567746e-05,
                                   2.755725517000089e-06,
                                   2.755727347871858e-07,
                                   2.5105312729622103e-08,
                                   2.09147553258932e-09};
  static constexpr double tanh_p[] = {4. / 33, 1. / 495},
                          tanh_q[] = {1, 5. / 11, 2. / 99, 1. / 10395};
  static constexpr double sin[] = {-0.16666666666666666,    0.0083333333333307,
                                   -0.00019841269836385435, 2.7557315910939e-06,
                                   -2.5051092308431318e-08, 1.5915309183057952e-10};
  static constexpr double cos[] = {-0.5,
                                   0.041666666666666664,
                                   -0.0013888888888887241,
                                   2.480158729853226e-05,
                                   -2.7557317151858866e-07,
                                   2.0876121534608454e-09,
                                   -1.1380868171449771e-11};
  static constexpr double atanh[] = {0.33333333333333076, 0.20000000000092874, 0.14285714272727057,
                                     0.11111112040373837, 0.09090870416252403, 0.07693307021152004,
                                     0.06650187016337313, 0.06055084364034609, 0.0416225325593041,
                                     0.08522081781390699};
  static constexpr double erfc[] = {
      1.0740069070883398,      -0.8833944531698837,     0.5902283571041004,
      -0.3104672619005527,     0.11952776128738794,     -0.026827234624950198,
      -0.0012124166297047625,  0.003034062007973329,    -0.000548309659577885,
      -0.0002767778983471239,  0.00010756124911146757,  3.0398391001005668e-05,
      -1.7469493531903413e-05, -4.74978324582527e-06,   2.76233565354979e-06,
      9.995012088631186e-07,   -4.0247942021736004e-07, -2.3318719338409497e-07,
      4.009259410305053e-08,   4.8813017932609656e-08,  2.4829562265305744e-09,
      -6.384304468234438e-09,  -1.6131849000325598e-09};
};

template <class T>
class VectorMath {
  using V = Vector<T>;
  using B = Bits<T>;
  using C = Constants<T>;
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kSignBit = 8 * sizeof(T) - 1;
  // Adding this rounds to a whole number n, and leaves n plus the exponent's bias, which is one
  // short of a multiple of four, in the lowest bits.
  static constexpr T kRounder =
      T(3) * (1LL << (kFractionBits - 1)) + (std::numeric_limits<T>::max_exponent - 1);

  static FOSLS_INLINE B sign(V z) { return B(z) & B(-V{}); }
  static FOSLS_INLINE V flip(V z, B sign) { return V(B(z) ^ sign); }
  static FOSLS_INLINE V abs(V z) { return V(B(z) & ~B(-V{})); }
  static FOSLS_INLINE V power_of_two(V rounded) { return V(B(rounded) << kFractionBits); }

  // NaN passes, as it does through these instructions, which GCC does not find by itself.
  static FOSLS_INLINE V at_most(V z, T limit) {
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 4) return _mm512_maskz_min_ps(-1, V{} + limit, z);
    if constexpr (sizeof(T) == 8) return _mm512_maskz_min_pd(-1, V{} + limit, z);
#endif
    return z > limit ? V{} + limit : z;
  }

  // Even and odd terms apart, which halves the chain of dependent operations.
  template <int N>
  static FOSLS_INLINE V polynomial(const T (&c)[N], V x) {
    if constexpr (N == 1) return V{} + c[0];
    const V square = x * x;
    V sums[2] = {};
    FOSLS_UNROLL
    for (int i = N - 1; i >= 0; --i) {
      sums[i % 2] = i >= N - 2 ? V{} + c[i] : sums[i % 2] * square + c[i];
    }
    return sums[1] * x + sums[0];
  }

  // Such angles need many digits of π, which the C library has.
  static __attribute__((noinline, cold)) V mend_large(V z, V result, bool cosine) {
    for (int i = 0; i < kLanes<T>; ++i) {
      if (std::abs(z[i]) > C::largest_angle) result[i] = cosine ? std::cos(z[i]) : std::sin(z[i]);
    }
    return result;
  }

 public:
  using Scalar = T;

  template <class Function>
  static FOSLS_INLINE V lanewise(V z, Function&& function) {
    for (int i = 0; i < kLanes<T>; ++i) z[i] = function(z[i]);
    return z;
  }

  // For z <= 0. A result too small to be a normal number is 0.
  static FOSLS_INLINE V exp(V z) {
    const V rounded = z * T(1.44269504088896340736) + kRounder, n = rounded - kRounder;
    const V r = z - n * C::ln2[0] - n * C::ln2[1], scale = power_of_two(rounded);
    const V p = r * r * polynomial(C::exp, r) + r;
    return z < C::smallest_exponent ? V{} : scale * p + scale;
  }

  // With |z| = n ln(2) / 2 + r and a Padé approximant p / q of tanh r, e^|2z| is
  // 2^n (q + p) / (q - p). Its division merges with that of (e^|2z| - 1) / (e^|2z| + 1).
  static FOSLS_INLINE V tanh(V z) {
    const V x = at_most(abs(z), 20);
    constexpr T kHalving = kRounder - 1;  // so that `power_of_two` gives 2^(n - 1)
    const V rounded = x * T(2.88539008177792681472) + kHalving, n = rounded - kHalving;
    const V r = x - n * T(0.34657359027997265471), square = r * r;
    const V p = r * square * polynomial(C::tanh_p, square) + r;
    const V q = polynomial(C::tanh_q, square);
    const V m = power_of_two(rounded) - T(0.5), sum = p + q;
    return flip((m * sum + p) / (m * sum + q), sign(z));
  }

  static FOSLS_INLINE void sincos(V z, V& sine, V& cosine) {
    const V rounded = z * T(0.63661977236758134308) + kRounder, n = rounded - kRounder;
    V r = z;
    FOSLS_UNROLL
    for (const T part : C::half_pi) r -= n * part;
    const V square = r * r;
    const V s = r * square * polynomial(C::sin, square) + r;
    const V c = square * polynomial(C::cos, square) + 1;
    const B quadrant = B(rounded) + 1;
    const auto odd = (quadrant & 1) != 0;
    sine = flip(odd ? c : s, sign(V(quadrant << (kSignBit - 1))));
    cosine = flip(odd ? s : c, sign(V((quadrant + 1) << (kSignBit - 1))));
    if (any(abs(z) > C::largest_angle)) {
      sine = mend_large(z, sine, false);
      cosine = mend_large(z, cosine, true);
    }
  }

  // For 0 <= z <= 1.
  static FOSLS_INLINE V log1p(V z) {
    const V s = z / (2 + z), square = s * s;
    return 2 * (s * square * polynomial(C::atanh, square) + s);
  }

  // In the far tail, the rounding of z² adds z² ULP.
  static FOSLS_INLINE V erfc(V z) {
    const V x = at_most(abs(z), 28), r = 1 / (x + 3);
    const V tail = exp(-x * x) * r * polynomial(C::erfc, (x - 3) * r);
    return z < 0 ? 2 - tail : tail;
  }
};

}  // namespace
}  // namespace fosls

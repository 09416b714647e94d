// Whole boxes of uniform conductivity and the faces between them, integrated in closed form. The
// twin of this is the quadrature that any other cell or face gets.
//
// On such a face a cell's polynomial is a short Legendre series in the face's own coordinates, and
// by Parseval's identity the integral of a product is a sum over the terms of two such series.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "table.h"

namespace fosls {

constexpr int kTerms = kMostDegree + 1;
using Square = double[kTerms][kTerms];
using Pair = double __attribute__((vector_size(16)));  // a value, and a flux
using Series = Pair[kTerms][kTerms];

// The Legendre polynomials at 1.
inline const auto kEnds = [] {
  std::array<double, kTerms> ends{};
  for (int n = 0; n < kTerms; ++n) ends[n] = std::sqrt(2 * n + 1.0);
  return ends;
}();

struct BoxFaces {
  int d;
  Index count;
  const Index *degrees, *sizes, *starts;  // by cell
  const Index* powers;                    // [polynomials, 3], padded with zeros
  const Index *cells, *axes;              // [2, F], the lower first; [F]
  const double* windows;  // [2, F, d, 2]: a face's middle and half width in each cell's coordinates
  const double* areas;

  // One cell at one face. Axis 0 runs across that, and 1 and 2 along it.
  struct Side {
    const BoxFaces& faces;
    Index cell, size;
    int degree, axis[3], top[3];  // `top` is the degree, or 0 along an axis that is not there
    Pair ends[kTerms];            // of each Legendre polynomial: its part of [u], and of the flux
    bool whole[3];                // whether the face is as wide as the cell
    Square series[3];  // otherwise, polynomial n is the sum of the face's m times series[n][m]

    // `conormal` turns a slope in the cell's coordinates into its share of the flux.
    Side(const BoxFaces& of, Index face, int far, double conormal) : faces(of) {
      cell = of.cells[far * of.count + face], size = of.sizes[cell], degree = of.degrees[cell];
      for (int n = 0; n <= degree; ++n) {
        const double value = far && n % 2 == 0 ? -kEnds[n] : kEnds[n];
        ends[n] = Pair{value, value * conormal * (n * (n + 1) / 2)};
      }
      for (int k = 0; k < 3; ++k) {
        const int turned = of.axes[face] + k;
        axis[k] = k >= of.d ? k : turned - of.d * (turned >= of.d), top[k] = k < of.d ? degree : 0;
        const double* window = of.windows + ((far * of.count + face) * of.d + axis[k]) * 2;
        whole[k] = k == 0 || k >= of.d || (window[0] == 0 && window[1] == 1);
        if (!whole[k]) expand(window[0], window[1], series[k]);
      }
    }

    // By the recurrence of the polynomials, with x = middle + half·t.
    void expand(double middle, double half, Square r) const {
      for (int n = 0; n <= degree; ++n) std::fill_n(r[n], degree + 1, 0.0);
      r[0][0] = 1;
      for (int n = 1; n <= degree; ++n) {
        for (int m = 0; m <= n; ++m) {
          const double down = m ? kSteps[m][0] * r[n - 1][m - 1] : 0;
          const double up = m < n ? kSteps[m + 1][0] * r[n - 1][m + 1] : 0;
          const double before = n > 1 ? kSteps[n - 1][0] * r[n - 2][m] : 0;
          r[n][m] = (middle * r[n - 1][m] + half * (down + up) - before) * kSteps[n][1];
        }
      }
    }

    // Calls act(i, j) for each term of a series on the face.
    template <typename Act>
    FOSLS_INLINE void each(Act act) const {
      for (int i = 0; i <= top[1]; ++i) {
        for (int j = 0; j <= std::min(top[2], degree - i); ++j) act(i, j);
      }
    }

    // Adds the cell's part of a function to a series on the face.
    void add(const double* u, Series sum) const {
      Series t;
      each([&](int i, int j) { t[i][j] = Pair{}; });
      u += faces.starts[cell];
      for (const Index *e = faces.powers, *end = e + 3 * size; e < end; e += 3) {
        t[e[axis[1]]][e[axis[2]]] += ends[e[axis[0]]] * *u++;
      }
      if (!whole[1]) {
        each([&](int i, int j) {
          t[i][j] *= series[1][i][i];
          for (int n = i + 1; n <= degree - j; ++n) t[i][j] += series[1][n][i] * t[n][j];
        });
      }
      each([&](int i, int j) {
        if (whole[2]) sum[i][j] += t[i][j];
        for (int n = j; !whole[2] && n <= degree - i; ++n) sum[i][j] += series[2][n][j] * t[i][n];
      });
    }

    // The transpose: adds the integrals of the cell's functions against a series to y.
    void test(const Series against, double* y) const {
      Series s, t;
      each([&](int i, int j) {
        s[i][j] = whole[2] ? against[i][j] : Pair{};
        for (int m = 0; !whole[2] && m <= j; ++m) s[i][j] += series[2][j][m] * against[i][m];
      });
      each([&](int i, int j) {
        t[i][j] = whole[1] ? s[i][j] : Pair{};
        for (int m = 0; !whole[1] && m <= i; ++m) t[i][j] += series[1][i][m] * s[m][j];
      });
      y += faces.starts[cell];
      for (const Index *e = faces.powers, *end = e + 3 * size; e < end; e += 3) {
        const Pair product = ends[e[axis[0]]] * t[e[axis[1]]][e[axis[2]]];
        *y++ += product[0] + product[1];
      }
    }

    double term(int k, int n, int m) const { return whole[k] ? n == m : series[k][n][m]; }
  };

  // Calls act(face, near, far), for weights [3, F]: the penalty, and the conormal on each side.
  template <typename Act>
  void each(const double* weights, Act act) const {
    for (Index f = 0; f < count; ++f) {
      act(f, Side(*this, f, 0, weights[count + f]), Side(*this, f, 1, weights[2 * count + f]));
    }
  }

  // The series of the jump of u and of its mean flux. Returns the side that has all its terms.
  static const Side& trace(const Side& near, const Side& far, const double* u, Series sum) {
    const Side& richer = near.degree < far.degree ? far : near;
    richer.each([&](int i, int j) { sum[i][j] = Pair{}; });
    near.add(u, sum), far.add(u, sum);
    return richer;
  }

  // Adds the faces' part of a(u, v) to y [k, n], for functions u [k, n].
  void apply(const double* weights, const double* u, Index k, Index n, double* y) const {
    each(weights, [&](Index f, const Side& near, const Side& far) {
      for (Index c = 0; c < k; ++c) {
        Series t;
        trace(near, far, u + c * n, t).each([&](int i, int j) {
          t[i][j] = areas[f] * Pair{weights[f] * t[i][j][0] - t[i][j][1], -t[i][j][0]};
        });
        near.test(t, y + c * n), far.test(t, y + c * n);
      }
    });
  }

  // ∮ [u]² as out [k, F].
  void jumps(const double* weights, const double* u, Index k, Index n, double* out) const {
    each(weights, [&](Index f, const Side& near, const Side& far) {
      for (Index c = 0; c < k; ++c) {
        Series t;
        double sum = 0;
        trace(near, far, u + c * n, t).each([&](int i, int j) { sum += t[i][j][0] * t[i][j][0]; });
        out[c * count + f] = areas[f] * sum;
      }
    });
  }

  // Adds the same part to a matrix. `places` [3, F] are the blocks of each side, and of the pair.
  void assemble(const double* weights, const Index* places, double* matrix) const {
    each(weights, [&](Index f, const Side& near, const Side& far) {
      const bool turned = near.cell < far.cell;
      add_block(near, near, weights[f], areas[f], matrix + places[f]);
      add_block(far, far, weights[f], areas[f], matrix + places[count + f]);
      add_block(turned ? far : near, turned ? near : far, weights[f], areas[f],
                matrix + places[2 * count + f]);
    });
  }

  // Each entry is a product of one integral along each axis.
  void add_block(const Side& a, const Side& b, double penalty, double area, double* block) const {
    Square factors[3];
    for (int k = 0; k < 3; ++k) {
      for (int i = 0; i <= a.top[k]; ++i) {
        for (int j = 0; j <= b.top[k]; ++j) {
          const Pair u = a.ends[i], v = b.ends[j];
          double sum = k ? 0 : area * (penalty * u[0] * v[0] - u[0] * v[1] - u[1] * v[0]);
          for (int m = 0; k && m <= std::min(i, j); ++m) sum += a.term(k, i, m) * b.term(k, j, m);
          factors[a.axis[k]][i][j] = sum;
        }
      }
    }
    for (const Index* e = powers; e < powers + 3 * a.size; e += 3) {
      const double *x = factors[0][e[0]], *y = factors[1][e[1]], *z = factors[2][e[2]];
      for (const Index* g = powers; g < powers + 3 * b.size; g += 3) {
        *block++ += x[g[0]] * y[g[1]] * z[g[2]];
      }
    }
  }
};

// Adds Σ weights[a]·mean(∂u/∂ξ_a ∂v/∂ξ_a) to the block of a cell with n polynomials, in its own
// coordinates ξ. Only functions that differ along that one axis, by an even degree, are coupled.
inline void add_box(const Index* powers, Index n, const double* weights, int d, double* block) {
  for (const Index* e = powers; e < powers + 3 * n; e += 3) {
    for (const Index* g = powers; g < powers + 3 * n; g += 3, ++block) {
      const int unlike = (e[0] != g[0]) + (e[1] != g[1]) + (e[2] != g[2]);
      for (int a = 0; unlike < 2 && a < d; ++a) {
        if (unlike > (e[a] != g[a]) || (e[a] + g[a]) % 2) continue;
        const Index least = std::min(e[a], g[a]);
        *block += weights[a] * kEnds[e[a]] * kEnds[g[a]] * (least * (least + 1) / 2);
      }
    }
  }
}

}  // namespace fosls

// Quads: the four numbers of a row that one thread handles at once.
//
// Rows are padded to blocks of 32 numbers, which eight threads share. Each access moves 16 bytes,
// and those of the eight threads are adjacent, so a quad of doubles comes in two separate halves.
#pragma once

#include <type_traits>

#include "activations.h"
#include "ptx.cuh"

namespace fosls::cuda {

FOSLS_INLINE constexpr int padded(int n) { return (n + 31) & ~31; }

template <class T>
constexpr int kVector = 16 / sizeof(T);

template <class T>
using Vector = std::conditional_t<sizeof(T) == 4, float4, double2>;

// Where number i of quad q lies in its row.
template <class T>
FOSLS_DEVICE int place(int q, int i = 0) {
  constexpr int n = kVector<T>;
  return (q >> 3) * 32 + (q & 7) * n + i / n * 8 * n + i % n;
}

template <class T>
struct Quad {
  T at[4];

  FOSLS_DEVICE T& operator[](int i) { return at[i]; }
  FOSLS_DEVICE T operator[](int i) const { return at[i]; }
  FOSLS_DEVICE friend Quad operator+(Quad a, Quad b) {
    return {{a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]}};
  }
  FOSLS_DEVICE friend Quad operator*(Quad a, Quad b) {
    return {{a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]}};
  }
  FOSLS_DEVICE friend Quad operator*(T c, Quad a) { return Quad{{c, c, c, c}} * a; }
  FOSLS_DEVICE void operator+=(Quad b) { *this = *this + b; }
};

// kGap is the distance between the halves of a quad of doubles, in vectors.
template <int kGap = 8, class T>
FOSLS_DEVICE Quad<T> load(const T* from) {
  const Vector<T>* vectors = reinterpret_cast<const Vector<T>*>(from);
  const Vector<T> v = vectors[0];
  if constexpr (sizeof(T) == 4) {
    return {{v.x, v.y, v.z, v.w}};
  } else {
    const Vector<T> w = vectors[kGap];
    return {{v.x, v.y, w.x, w.y}};
  }
}

template <int kGap = 8, class T>
FOSLS_DEVICE void store(T* to, Quad<T> q) {
  if constexpr (sizeof(T) == 4) {
    store_vector(to, q[0], q[1], q[2], q[3]);
  } else {
    store_vector(to, q[0], q[1]);
    store_vector(to + kGap * kVector<T>, q[2], q[3]);
  }
}

// Adds to a block's own running sum in global memory, or starts it. Only one thread adds to an
// address between two barriers: the atomics spare it the wait for a load, and leave no order open.
template <class T>
FOSLS_DEVICE void deposit(T* sum, T value, bool first) {
  if (first) {
    *sum = value;
  } else {
    atomicAdd(sum, value);
  }
}

template <int kGap = 8, class T>
FOSLS_DEVICE void deposit(T* sum, Quad<T> quad, bool first) {
  if (first) return store<kGap>(sum, quad);
#if __CUDA_ARCH__ >= 900
  if constexpr (sizeof(T) == 4) {
    atomicAdd(reinterpret_cast<float4*>(sum), make_float4(quad[0], quad[1], quad[2], quad[3]));
  } else
#endif
  {
    store<kGap>(sum, load<kGap>(sum) + quad);
  }
}

// Calls body(i, j) in one warp for each pair of [0, inner) × [0, outer).
template <class Body>
FOSLS_DEVICE void share_pairs(int inner, int outer, Body&& body) {
  int i = thread() / 32, j = 0;
#pragma unroll 1
  for (;; i += blockDim.x / 32) {
#pragma unroll 1
    for (; i >= inner && j < outer; ++j) i -= inner;
    if (j >= outer) return;
    body(i, j);
  }
}

// Shares out the quads of rows that hold `width` numbers. A thread keeps to a column as long as it
// can: body(column, first, step) is to take every step-th row from `first` on.
template <class T, class Body>
FOSLS_DEVICE void share_quads(int width, Body&& body) {
  const unsigned teams = blockDim.x / 8, team = thread() / 8, blocks = padded(width) / 32;
  const unsigned across = blocks < teams ? blocks : teams;
  const unsigned first = team / across, step = teams / across;
  if (first >= step) return;
#pragma unroll 1
  for (unsigned block = team - first * across; block < blocks; block += across) {
    body(32 * block + place<T>(thread() % 8), int(first), int(step));
  }
}

template <class Body>
FOSLS_DEVICE void share_range(int count, Body&& body) {
#pragma unroll 1
  for (int i = thread(); i < count; i += blockDim.x) body(i);
}

}  // namespace fosls::cuda

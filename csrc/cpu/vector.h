// Vectors of the widest kind this translation unit is compiled for.
//
// Everything under cpu/ is in an unnamed namespace: it is compiled once for each instruction set,
// and the linker must not merge the copies.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels.h"

#define FOSLS_UNROLL _Pragma("GCC unroll 32")

namespace fosls {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};

template <class T>
using Vector = typename VectorOf<T>::type;

// A vector's lanes as bit patterns.
template <class T>
using Bits = Vector<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// How many lanes the next vector fills when `left` elements remain.
template <class T>
constexpr int filled(Index left) {
  return left < kLanes<T> ? int(left) : kLanes<T>;
}

// Reads `count` elements and nothing beyond them; the other lanes are zero.
template <class T>
FOSLS_INLINE Vector<T> load(const T* from, int count) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#else
  Vector<T> v{};
  if (count == kLanes<T>) return std::memcpy(&v, from, sizeof v), v;
  FOSLS_UNROLL
  for (int i = 0; i < kLanes<T> - 1; ++i) v[i] = i < count ? from[i] : 0;
  return v;
#endif
}

template <class T>
FOSLS_INLINE void store(T* to, Vector<T> v, int count) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, (1u << count) - 1, v);
#else
  if (count == kLanes<T>) return void(std::memcpy(to, &v, sizeof v));
  FOSLS_UNROLL
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < count) to[i] = v[i];
  }
#endif
}

template <class T>
FOSLS_INLINE void prefetch(const T* from, Index count) {
  for (Index i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i);
}

// Whether any lane of a comparison is true.
template <class Mask>
FOSLS_INLINE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi64_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#else
  const auto halves = Bits<double>(mask);
  return halves[0] | halves[1];
#endif
}

// Runs of B lanes from x and y in turn: the even runs of each, or with `Odd` the odd ones.
template <class T, int B, bool Odd, int... I>
FOSLS_INLINE Vector<T> interleave(Vector<T> x, Vector<T> y, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, (I + (I & B ? kLanes<T> - B : 0) + Odd * B)...);
#else
  return __builtin_shuffle(x, y, Bits<T>{(I + (I & B ? kLanes<T> - B : 0) + Odd * B)...});
#endif
}

// Transposes a square of vectors in registers, by swapping ever smaller off-diagonal blocks.
template <class T, int B = kLanes<T> / 2>
FOSLS_INLINE void transpose(Vector<T> (&v)[kLanes<T>]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
  FOSLS_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i & B) continue;
    const Vector<T> x = v[i], y = v[i | B];
    v[i] = interleave<T, B, false>(x, y, lanes);
    v[i | B] = interleave<T, B, true>(x, y, lanes);
  }
  if constexpr (B > 1) transpose<T, B / 2>(v);
}

// to[j][lane] = from[lane * stride + j] for j < count and lane < lanes; the other lanes are zero.
template <class T>
void gather(Vector<T>* to, const T* from, Index stride, int lanes, Index count) {
  if (stride == 1 && count == 1) return void(*to = load(from, lanes));
  for (Index j = 0; j < count; j += kLanes<T>) {
    const int n = filled<T>(count - j);
    Vector<T> v[kLanes<T>];
    FOSLS_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      v[i] = i < lanes ? load(from + i * stride + j, n) : Vector<T>{};
    }
    transpose<T>(v);
    FOSLS_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      if (i < n) to[j + i] = v[i];
    }
  }
}

// The transpose of `count` vectors, at most a square, padded with zeros.
template <class T>
FOSLS_INLINE void load_transposed(Vector<T> (&v)[kLanes<T>], const Vector<T>* from, int count) {
  FOSLS_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) v[i] = i < count ? from[i] : Vector<T>{};
  transpose<T>(v);
}

// The inverse of `gather`.
template <class T>
void scatter(T* to, const Vector<T>* from, Index stride, int lanes, Index count) {
  for (Index j = 0; j < count; j += kLanes<T>) {
    const int n = filled<T>(count - j);
    Vector<T> v[kLanes<T>];
    load_transposed<T>(v, from + j, n);
    FOSLS_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      if (i < lanes) store(to + i * stride + j, v[i], n);
    }
  }
}

// to[j] += the sum of the lanes of from[j], for j < count.
template <class T>
void add_lanes(T* to, const Vector<T>* from, Index count) {
  for (Index j = 0; j < count; j += kLanes<T>) {
    const int n = filled<T>(count - j);
    Vector<T> v[kLanes<T>], sum{};
    load_transposed<T>(v, from + j, n);
    FOSLS_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) sum += v[i];
    store(to + j, load(to + j, n) + sum, n);
  }
}

}  // namespace
}  // namespace fosls

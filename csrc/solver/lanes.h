// Eight numbers at a time, in functions that are compiled for each instruction set.
#pragma once

#include <cstring>
#include <vector>

#include "blas.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_ADDRESS__)
#define FOSLS_EACH_ISA __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define FOSLS_EACH_ISA
#endif
#define FOSLS_INLINE inline __attribute__((always_inline))

namespace fosls {

constexpr int kLanes = 8;
using Lanes = double __attribute__((vector_size(8 * kLanes), aligned(8)));

// Room for vectors, on cache lines.
class Scratch {
 public:
  explicit Scratch(size_t count = 0) : lines_(count) {}
  Lanes* get() const { return reinterpret_cast<Lanes*>(const_cast<Line*>(lines_.data())); }

 private:
  struct alignas(64) Line {
    Line() {}  // left unset
    double values[kLanes];
  };
  std::vector<Line> lines_;
};

// The first `count` numbers, and then zeros.
FOSLS_INLINE void load(Lanes& v, const double* from, Index count) {
  if (count >= kLanes) {
    std::memcpy(&v, from, sizeof v);
    return;
  }
  v = Lanes{};
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i) v[i] = i < count ? from[i] : 0;
}

FOSLS_INLINE void store(const Lanes& v, double* to, Index count) {
  if (count >= kLanes) {
    std::memcpy(to, &v, sizeof v);
    return;
  }
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = v[i];
  }
}

FOSLS_INLINE double total(const Lanes& s) {
  return ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
}

}  // namespace fosls

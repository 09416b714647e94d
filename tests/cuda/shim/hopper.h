// The part of shim.h that stands in for csrc/cuda/hopper/ptx.cuh, after the PTX ISA's sections on
// wgmma and stmatrix.
#pragma once

namespace shim {

struct Offer {
  float four[4];
  float* place;
};

// Each lane makes an offer, and gets those of the four lanes named.
SHIM_UNSEEN inline void trade(const Offer& mine, const unsigned (&lanes)[4], Offer (&theirs)[4]) {
  Warp& warp = block->warps[threadIdx.x / 32];
  const unsigned turn = self->exchanges++ % 2, lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) warp.lanes[turn][lane][i] = mine.four[i];
  warp.places[turn][lane] = mine.place;
  meet(warp);
  for (int n = 0; n < 4; ++n) {
    for (int i = 0; i < 4; ++i) theirs[n].four[i] = warp.lanes[turn][lanes[n]][i];
    theirs[n].place = warp.places[turn][lanes[n]];
  }
}

// Four terms, from the k-th on, of row n of the operand that `descriptor` describes.
inline const float* terms_of(std::uint64_t descriptor, unsigned n, unsigned k) {
  const auto field = [&](int bit) { return 16 * unsigned(descriptor >> bit & 0x3fff); };
  unsigned at = field(0) + n / 8 * field(32);
  if (descriptor >> 62) {
    at += n % 8 * 128 + 4 * k;
    at ^= (at >> 7 & 7) << 4;
  } else {
    at += k / 4 * field(16) + n % 8 * 16;
  }
  return reinterpret_cast<const float*>(block->memory.data() + at);
}

}  // namespace shim

namespace fosls::cuda::hopper {

template <bool kAdd, int kSize>
void wgmma(float (&d)[kSize], const float* a, std::uint64_t b) {
  const unsigned t = threadIdx.x % 4, first = threadIdx.x % 32 - t;
  shim::Offer row[4];
  shim::trade({{a[0], a[1], a[2], a[3]}, nullptr}, {first, first + 1, first + 2, first + 3}, row);
  for (int i = 0; i < kSize; ++i) {
    double sum = kAdd ? d[i] : 0;
    for (unsigned half = 0; half < 2; ++half) {
      const float* terms = shim::terms_of(b, i / 4 * 8 + 2 * t + i % 2, 4 * half);
      for (int k = 0; k < 4; ++k) {
        sum += double(shim::truncate(row[k].four[2 * half + i / 2 % 2])) * shim::truncate(terms[k]);
      }
    }
    shim::assign(d[i], sum);
  }
}

template <int kSize>
void pin(float (&)[kSize]) {}
inline void begin_wgmma() {}
inline void await_wgmma() {}
inline void publish() { __syncthreads(); }
inline void store_pair(float* to, float x, float y) { *reinterpret_cast<float2*>(to) = {x, y}; }

inline void store_matrices(float* row, const float* four) {
  const unsigned g = threadIdx.x % 32 / 4;
  shim::Offer rows[4];
  shim::trade({{}, row}, {g, 8 + g, 16 + g, 24 + g}, rows);
  for (int i = 0; i < 4; ++i) rows[i].place[threadIdx.x % 4] = four[i];
}

inline float exchange(float x, int mask) {
  shim::Offer others[4];
  shim::trade({{x}, nullptr}, {threadIdx.x % 32 ^ mask}, others);
  return others[0].four[0];
}

// Lets the address sanitizer check the range. The thread sanitizer must not, as nothing is read.
SHIM_UNSEEN inline void prefetch(const float* from, long count) {
  if (count)
    static_cast<const volatile float*>(from)[0],
        static_cast<const volatile float*>(from)[count - 1];
}

}  // namespace fosls::cuda::hopper

// The products of wide layers, by `wgmma`. It reads TF32 from shared memory only with the summed
// index contiguous, so a tile is stored by rows to meet weights, and by units to meet another tile.
//
// Weights are packed [16 units][32 terms][step][lane], as the four numbers of a left operand, and
// their gradient [16 inputs][32 outputs][j][lane], as four of a result. `locate` spells both out.
#pragma once

#include "../product.cuh"
#include "slots.cuh"

namespace fosls::cuda::hopper {

// Numbers as TF32 terms: `high` and `low` under kExact, and else `high` alone.
template <int kSize, bool kExact>
struct Terms {
  float high[kSize], low[kSize];

  FOSLS_DEVICE explicit Terms(const float* x) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      high[i] = kExact ? round_to_tf32(x[i]) : nudge_to_tf32(x[i]);
      low[i] = x[i] - high[i];
    }
  }
};

// Describes a right operand: `across` and `down` are the bytes from one block of 8 rows by 16 bytes
// to the next. With the 128-byte swizzle, the 16 bytes at c of row r lie at c ^ r.
FOSLS_DEVICE std::uint64_t describe(const float* data, unsigned across, unsigned down,
                                    bool swizzled) {
  const unsigned first = shared_address(data) / 16 + (across / 16 << 16);
  return std::uint64_t{down / 16 | unsigned(swizzled) << 30} << 32 | first;
}

// d = a bᵀ, where b(step, low) describes a term of b. Tensor cores round their sums towards zero,
// so the small terms come first.
template <int kSize, int kCount, bool kExact, class B>
FOSLS_DEVICE void run_wgmma(float (&d)[kSize], Terms<kCount, kExact>& a, B&& b) {
  pin(a.high);
  if (kExact) pin(a.low);
  begin_wgmma();
  wgmma<false>(d, kExact ? a.low : a.high, b(0, false));
#pragma unroll
  for (int step = 0; step < kCount / 4; ++step) {
    if (kExact && step) wgmma<true>(d, a.low + 4 * step, b(step, false));
    if (kExact) wgmma<true>(d, a.high + 4 * step, b(step, true));
  }
#pragma unroll
  for (int step = !kExact; step < kCount / 4; ++step) {
    wgmma<true>(d, a.high + 4 * step, b(step, false));
  }
  await_wgmma();
  pin(d);
}

// As [32 units][row][unit], swizzled. Slot 2j + e of lane t is row 8j + 2t + e.
FOSLS_DEVICE void store_by_rows(float* to, const Seat& seat, const float* x) {
  to += seat.warp / 2 * 32 * kRows + seat.g % 2 * 2;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const int row = 2 * seat.t + slot % 2, vector = (seat.warp % 2 * 4 + seat.g / 2) ^ row;
    store_pair(to + slot / 2 * 256 + row * 32 + vector * 4, x[2 * slot], x[2 * slot + 1]);
  }
}

// As [warp][unit of the two][slot][g][t].
FOSLS_DEVICE void store_by_units(float* to, const Seat& seat, const float* x) {
  const int lane = 4 * seat.g + seat.t;
  to += (2 * seat.warp + lane / 8 % 2) * 8 * kRows + lane / 16 * 32 + lane % 8 * 4;
#pragma unroll
  for (int j = 0; j < kSlots / 2; ++j) store_matrices(to + 64 * j, x + 4 * j);
}

// `by_units` may be null.
template <bool kExact>
FOSLS_DEVICE void store_tile(float* by_rows, float* by_units, const Seat& seat, const Slots& x) {
  const Terms<2 * kSlots, kExact> terms(x.at);
#pragma unroll
  for (int low = 0; low <= kExact; ++low) {
    const float* term = low ? terms.low : terms.high;
    store_by_rows(by_rows + low * part_size(units()), seat, term);
    if (by_units) store_by_units(by_units + low * part_size(units()), seat, term);
  }
}

// A warp's 16 rows of a packed matrix. They come from L2, so they are fetched a block early.
class Weights {
 public:
  FOSLS_DEVICE Weights(const float* packed, const Seat& seat, int copies, int rows, int terms)
      : blocks_(copies * padded(terms) / 32) {
    const int own = padded(terms) / 32;
    from_ = packed + (seat.unit / 16 * own - seat.copy) * 512 + 16 * seat.g + 4 * seat.t;
    begin_ = seat.copy, end_ = seat.unit < padded(rows) ? seat.copy + own : 0;
    fetch(0);
  }

  // W x, for x stored by rows. Each block of 32 terms starts from zero and is added outside the
  // tensor cores, which keeps the bias of their rounding within an epsilon at any width.
  template <bool kExact>
  FOSLS_DEVICE Slots times(const float* x) {
    Slots y{};
#pragma unroll 1
    for (int block = 0; block < blocks_; ++block) {
      Terms<16, kExact> a(ahead_);
      fetch(block + 1);
      float d[2 * kSlots];
      run_wgmma(d, a, [&](int step, bool low) {
        return describe(x + low * part_size(units()) + block * 32 * kRows, 16, 1024, true) +
               2 * step;
      });
      if (!owns(block)) continue;
#pragma unroll
      for (int n = 0; n < 2 * kSlots; ++n) y.at[n] += d[n / 4 * 4 + n % 2 * 2 + n / 2 % 2];
    }
    return y;
  }

 private:
  // All warps must join in every product, though it be for the other copy or for units past the
  // end.
  FOSLS_DEVICE bool owns(int block) const { return begin_ <= block && block < end_; }

  FOSLS_DEVICE void fetch(int block) {
    if (!owns(block)) return;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const Quad<float> four = load(from_ + block * 512 + step * 128);
#pragma unroll
      for (int i = 0; i < 4; ++i) ahead_[4 * step + i] = four[i];
    }
  }

  const float* from_;
  int blocks_, begin_, end_;
  float ahead_[16] = {};
};

// sum += h dzᵀ, for dz stored by units.
template <bool kExact>
FOSLS_DEVICE void wide_gradient(float* sum, bool first, const Seat& seat, const Stage& layer,
                                const Slots& h, const float* dz) {
  Terms<2 * kSlots, kExact> a(h.at);
  const int own = padded(layer.outputs) / 32;
  sum += (seat.unit / 16 * own - seat.copy) * 512 + 16 * seat.g + 4 * seat.t;
  const int end = seat.unit < padded(layer.inputs) ? seat.copy + own : 0;
#pragma unroll 1
  for (int block = 0; block < own; block += 2) {
    float d[32];
    run_wgmma(d, a, [&](int step, bool low) {
      return describe(dz + low * part_size(units()) + block * 32 * kRows, 128, 32 * kRows, false) +
             16 * step;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (block + half < seat.copy || block + half >= end) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* four = d + 16 * half + 4 * j;
        deposit(sum + (block + half) * 512 + 128 * j,
                Quad<float>{{four[0], four[1], four[2], four[3]}}, first);
      }
    }
  }
}

}  // namespace fosls::cuda::hopper

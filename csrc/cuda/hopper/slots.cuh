// A thread's share of a tile, and the thin layers, which take plain FMAs.
#pragma once

#include "layout.cuh"
#include "ptx.cuh"

namespace fosls::cuda::hopper {

// [slot][unit]. Each four are the left operand of one `wgmma` that sums over the tile's rows.
struct Slots {
  float at[2 * kSlots];
};

// A thread's place in its block.
struct Seat {
  int warp, g, t;
  int copy, unit;  // the first of its two units, in that copy of the network

  FOSLS_DEVICE explicit Seat(int copies) {
    const int index = thread();
    warp = index / 32, g = index % 32 / 4, t = index % 4;
    copy = copies == 2 ? warp / 2 : 0, unit = 16 * (warp - 2 * copy) + 2 * g;
  }
};

FOSLS_DEVICE int units() { return blockDim.x / 2; }

// Lanes that differ in the bit `mask` add up their first 2 kHalf values, and each keeps half.
template <int kHalf>
FOSLS_DEVICE void fold(float* values, int mask) {
  const bool upper = thread() & mask;
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const float kept = upper ? values[kHalf + i] : values[i];
    values[i] = kept + exchange(upper ? values[i] : values[kHalf + i], mask);
  }
}

// Adds to sum[0] and sum[1], unless it is null, over the four lanes that hold the same two units.
FOSLS_DEVICE void deposit_pair(float* sum, float (&pair)[2], bool first) {
  fold<1>(pair, 1);
  const float total = pair[0] + exchange(pair[0], 2);
  if (sum && thread() % 4 < 2) deposit(sum + thread() % 4, total, first);
}

// A thin array from the thread's first row on, with the thread's weights for its columns.
struct Thin {
  const float *rows, *weights;
  int columns, stride;

  // Calls body(slot, entry) down column c.
  template <class Body>
  FOSLS_DEVICE void read(int c, Body&& body) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; slot += 4) {
      const Quad<float> four = load(rows + c * stride + slot);
#pragma unroll
      for (int i = 0; i < 4; ++i) body(slot + i, four[i]);
    }
  }

  FOSLS_DEVICE float2 weight(int c) const {
    return *reinterpret_cast<const float2*>(weights + c * units());
  }

  // thin W.
  FOSLS_DEVICE Slots expand() const {
    Slots wide{};
#pragma unroll 1
    for (int c = 0; c < columns; ++c) {
      const float2 w = weight(c);
      read(c, [&](int slot, float x) {
        wide.at[2 * slot] += w.x * x, wide.at[2 * slot + 1] += w.y * x;
      });
    }
    return wide;
  }

  // Calls emit(slot, c, value) with this warp's part of wide Wᵀ, three slots in each lane.
  template <class Emit>
  FOSLS_DEVICE void contract(const Slots& wide, Emit&& emit) const {
#pragma unroll 1
    for (int c = 0; c < columns; ++c) {
      const float2 w = weight(c);
      float sums[kSlots];
#pragma unroll
      for (int i = 0; i < kSlots; ++i) sums[i] = w.x * wide.at[2 * i] + w.y * wide.at[2 * i + 1];
      fold<12>(sums, 16), fold<6>(sums, 8), fold<3>(sums, 4);
#pragma unroll
      for (int i = 0; i < 3; ++i) emit(thread() % 32 / 4 * 3 + i, c, sums[i]);
    }
  }

  // sum [columns][width] += thinᵀ wide, from the thread's first unit on.
  FOSLS_DEVICE void differentiate(const Slots& wide, float* sum, int width, bool first) const {
#pragma unroll 1
    for (int c = 0; c < columns; ++c) {
      float parts[2][2] = {};
      read(c, [&](int slot, float x) {
        parts[slot % 2][0] += x * wide.at[2 * slot],
            parts[slot % 2][1] += x * wide.at[2 * slot + 1];
      });
      float pair[2] = {parts[0][0] + parts[1][0], parts[0][1] + parts[1][1]};
      deposit_pair(sum ? sum + c * width : nullptr, pair, first);
    }
  }
};

}  // namespace fosls::cuda::hopper

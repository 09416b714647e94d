// The Hopper kernel keeps a tile in registers. The units of a layer are the rows of `wgmma`, 16 to
// a warp, and a tile's 96 rows of streams are its columns. So lane 4g + t holds units 2g and 2g + 1
// of its warp in 24 slots: all streams of the t-th quarter of the points.
//
// `wgmma` has 64 rows at least. A network of up to 32 units therefore runs as two copies side by
// side, each on its own points, like one of 64 units with block-diagonal weights.
#pragma once

#include "../job.cuh"

namespace fosls::cuda::hopper {

constexpr int kSlots = 24, kRows = 4 * kSlots;
constexpr int kWidest = 128, kMostStreams = 6, kMostThin = 16;

// Of a thread. They come in pairs, which with the two units make a quad.
FOSLS_INLINE constexpr int points_of(int streams) { return kSlots / streams / 2 * 2; }

// The arena begins with two operands of `wgmma`, each a high and a low part [units][kRows], and
// then has the weights of the first and last layers, [inputs + outputs][units].
FOSLS_INLINE constexpr int part_size(int units) { return units * kRows; }

// Only tanh is compiled inline, as its derivatives are cheap to have again.
void (*kernel(bool only_tanh, bool exact))(Job<float>);

}  // namespace fosls::cuda::hopper

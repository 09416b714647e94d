// On the host: the size of a tile, the layout of its memory, and the grid.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "tile.cuh"

namespace fosls::cuda {

struct Card {
  int multiprocessors;
  int block_memory, multiprocessor_memory, reserved_memory;  // shared, in bytes
};

// The blocks' sums and overflow take no more than this for each multiprocessor (or one block's
// need, if that is more). Networks of over eight million parameters thus leave some idle.
constexpr Index kWorkspaceBytes = Index{32} << 20;

template <class T>
struct Grid {
  void (*kernel)(Job<T>);
  int blocks, warps;
  Index shared_bytes;
  Index overflow;  // numbers for each block
};

inline Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

inline void require(bool condition, const char* limit) {
  if (!condition)
    throw std::invalid_argument(std::string("the CUDA kernels take at most ") + limit);
}

// A network of one layer gets the identity for a last layer.
template <class T>
Shape shape_of(const Network<T>& net) {
  const Layer<T>& end = net.layers[net.depth - 1];
  const Layer<T> identity{nullptr, nullptr, end.outputs, end.outputs, Activation::none, -1, -1};
  Shape shape{};
  shape.depth = std::max(net.depth, 2);
  require(shape.depth <= kMostLayers, "100 layers");
  for (int l = 0; l < shape.depth; ++l) {
    const Layer<T>& layer = l < net.depth ? net.layers[l] : identity;
    shape.stages[l] = {layer.inputs, layer.outputs,        layer.activation,
                       shape.size,   int(layer.weight_at), int(layer.bias_at)};
    const Index inputs = l == 0 ? layer.inputs : padded(layer.inputs);
    const Index outputs = l == shape.depth - 1 ? layer.outputs : padded(layer.outputs);
    const Index size = shape.size + padded(layer.outputs) + inputs * outputs;
    require(size <= 1 << 29, "2^29 parameters, padding included");
    shape.size = int(size);
  }
  return shape;
}

// Of the hidden layers, padded.
inline int widest(const Shape& shape) {
  int width = 32;
  for (int l = 0; l + 1 < shape.depth; ++l) width = std::max(width, shape.stages[l].outputs);
  return padded(width);
}

// Cuts the first `parts` parts into tiles of each(streams) points. The other parts begin where the
// tiles end.
template <class T, class Each>
unsigned cut_tiles(Job<T>& job, int parts, Each&& each) {
  Index tiles = 0;
  for (int i = 0; i < kMostParts; ++i) {
    Part<T>& part = job.parts[i];
    part.first_tile = unsigned(tiles);
    if (i < parts) tiles += divide_up(part.points, part.each = each(part.count));
  }
  require(tiles < Index{1} << 31, "2^31 tiles of points");
  return job.tiles = unsigned(tiles);
}

// An arena whose arrays for ends.cuh begin at `at`.
template <class T>
Arena lay_out_ends(const Job<T>& job, int parts, int rows, int warps, Index at) {
  Index coefficients = 0, residuals = 0;
  for (int i = 0; i < parts; ++i) {
    const Part<T>& part = job.parts[i];
    coefficients = std::max(coefficients, Index{rows / part.count} * part.terms);
    residuals = std::max(residuals, Index{rows / part.count} * part.residuals);
  }
  const Stage &first = job.shape.stages[0], &last = job.shape.stages[job.shape.depth - 1];
  Arena arena{};
  arena.rows = rows;
  arena.thin_stride = rows + kVector<T>;
  arena.seeds_at = at;
  arena.out_at = arena.seeds_at + Index{first.inputs} * arena.thin_stride;
  arena.coefficients_at = arena.out_at + Index{last.outputs} * arena.thin_stride;
  arena.residuals_at = arena.coefficients_at + coefficients;
  arena.losses_at = arena.residuals_at + residuals;
  arena.size = 32 * (divide_up(arena.losses_at, 32) + warps);
  return arena;
}

// Plans the general kernel: sets a job's arena and tiles, given its first `parts` parts.
template <class T>
class Planner {
 public:
  Planner(const Card& card, Job<T>& job, int parts)
      : card_(card), job_(job), parts_(parts), width_(widest(job.shape)) {
    for (int i = 0; i < parts; ++i) streams_ = std::max(streams_, job.parts[i].count);
  }

  Grid<T> plan() {
    // Square tiles give the three products of a layer equally many blocks of 32 × 32, a warp each.
    // A tile holds at least four points, or too many of its rows would be padding.
    const int fewest = padded(streams_), square = width_ > 64 ? 128 : width_;
    int wanted = std::clamp(padded(4 * streams_), square, kMostStreams);
    // With few points, smaller tiles put more multiprocessors to work.
    while (wanted > fewest && count_tiles(wanted - 32) <= card_.multiprocessors) wanted -= 32;
    int rows = wanted;
    while (rows >= fewest && !occupancy(rows, 1)) rows -= 32;

    resident_ = rows >= fewest;
    if (!resident_) rows = wanted;
    const int kept = resident_ ? count_kept(rows) : most_kept();
    job_.arena = arena(rows, kept);
    count_tiles(rows);
    Grid<T> grid{resident_ ? fused<T, true> : fused<T, false>, 0, warps(rows), 0, job_.arena.size};
    if (resident_) {
      grid.shared_bytes = job_.arena.size * sizeof(T);
      grid.overflow = job_.backward ? job_.arena.stash_size() : 0;
    }
    const Index each = resident_ ? occupancy(rows, kept) : most_warps<T>(resident_) / grid.warps;
    const Index bytes = std::max<Index>((job_.sums_size() + grid.overflow) * sizeof(T), 1);
    const Index afforded = std::max<Index>(card_.multiprocessors * kWorkspaceBytes / bytes, 1);
    grid.blocks = int(std::min({Index{job_.tiles}, card_.multiprocessors * each, afforded}));
    return grid;
  }

 private:
  int hidden() const { return job_.shape.depth - 1; }
  int most_kept() const { return job_.backward ? std::max(hidden() - 1, 1) : 1; }

  Index count_tiles(int rows) {
    return cut_tiles(job_, parts_, [&](int streams) { return rows / streams; });
  }

  // The fewest that take a product's blocks of 32 × 32 in as few rounds as the most would. Past
  // four they come in fours, one for each of a multiprocessor's schedulers.
  int warps(int rows) const {
    const int across = width_ / 32, blocks = across * (rows / 32);
    int warps = int(divide_up(blocks, divide_up(blocks, most_warps<T>(resident_))));
    warps = std::max(warps, across > 2 ? 8 : across * across);  // for the weights' gradient
    if (job_.operation == Operation::jacobian && job_.backward) warps = std::max(warps, 4);
    return warps > 4 ? (warps + 3) / 4 * 4 : warps;
  }

  // With `kept` buffers for pre-activations.
  Arena arena(int rows, int kept) const {
    const int stride = width_ + kVector<T>, buffers = kept + 1 + job_.backward;
    Arena arena = lay_out_ends(job_, parts_, rows, warps(rows), Index{buffers} * rows * stride);
    arena.stride = stride, arena.buffers = buffers, arena.first_kept = hidden() - kept;
    return arena;
  }

  // The blocks that a multiprocessor holds at once; 0 if shared memory is too small for one.
  int occupancy(int rows, int kept) const {
    const Index bytes = arena(rows, kept).size * sizeof(T);
    if (bytes > card_.block_memory) return 0;
    const int fit = card_.multiprocessor_memory / int(bytes + card_.reserved_memory);
    return std::clamp(fit, 1, most_warps<T>(resident_) / warps(rows));
  }

  // All pre-activations stay in shared memory if that costs at most a quarter of the blocks;
  // otherwise as many as cost nothing.
  int count_kept(int rows) const {
    const int most = occupancy(rows, 1);
    if (4 * occupancy(rows, most_kept()) >= 3 * most) return most_kept();
    int kept = 1;
    while (occupancy(rows, kept + 1) == most) ++kept;
    return kept;
  }

  const Card& card_;
  Job<T>& job_;
  int parts_, width_, streams_ = 1;
  bool resident_ = true;
};

}  // namespace fosls::cuda

// On the host: which calls the Hopper kernel takes, and its grid.
#pragma once

#include "../plan.cuh"
#include "layout.cuh"

namespace fosls::cuda::hopper {

inline int units_of(const Shape& shape) { return widest(shape) > 64 ? 128 : 64; }

inline Arena arena_of(const Job<float>& job, int parts) {
  const int units = units_of(job.shape);
  const int thin = job.shape.stages[0].inputs + job.shape.stages[job.shape.depth - 1].outputs;
  return lay_out_ends(job, parts, job.copies * kRows, units / 16,
                      4 * part_size(units) + thin * units);
}

// Claims the job, if it is within this kernel's limits for all its batches.
inline void adopt(const Card& card, Job<float>& job, const Batch<float>* batches, int count) {
  const Shape& shape = job.shape;
  const int thin = std::max(shape.stages[0].inputs, shape.stages[shape.depth - 1].outputs);
  if (job.operation == Operation::jacobian || widest(shape) > kWidest || thin > kMostThin) return;
  Job<float> worst = job;  // with the most of everything that a point keeps in shared memory
  Part<float>& part = worst.parts[0];
  worst.copies = widest(shape) == 32 ? 2 : 1, part.count = 1;
  for (const Batch<float>* batch = batches; batch < batches + count; ++batch) {
    const int streams = batch->seeds.count;
    if (streams > kMostStreams) return;
    part.terms = std::max<int>(part.terms, divide_up(batch->seeds.terms, streams));
    part.residuals = std::max<int>(part.residuals, divide_up(batch->rows, streams));
  }
  if (arena_of(worst, 1).size * Index{sizeof(float)} > card.block_memory) return;
  job.shape.hopper = true, job.copies = worst.copies;
}

inline Grid<float> plan(const Card& card, Job<float>& job, int parts) {
  const int units = units_of(job.shape), hidden = job.shape.depth - 1;
  cut_tiles(job, parts, [&](int streams) { return job.copies * 4 * points_of(streams); });
  job.arena = arena_of(job, parts);
  const int bytes = int(job.arena.size * sizeof(float));
  const int each = std::max(card.multiprocessor_memory / (bytes + card.reserved_memory), 1);
  const bool only_tanh = std::all_of(job.shape.stages, job.shape.stages + hidden, [](auto& stage) {
    return stage.activation == Activation::tanh;
  });
  return {kernel(only_tanh, job.engine == Engine::mma),
          std::min<int>(job.tiles, card.multiprocessors * each), units / 16, bytes,
          job.backward ? (hidden - 1) * part_size(units) : 0};
}

}  // namespace fosls::cuda::hopper

// A program takes a tile of points through any network, its residuals and their reverse sweep.
// fosls_fast/_kernels/compiler writes it, derivatives and all, so a back end differentiates
// nothing.
//
// A tile's vectors lie in an arena of rows. A row has one number for each point of the tile, and a
// vector of `width` units takes as many consecutive rows.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "activations.h"

namespace fosls {

using Index = std::int64_t;

// What a step does. The pairs (p, q) are rows; "at offset" is within a point's columns of a plane.
enum class Action : int {
  fill,        // row ← uniforms[slot] at offset, the same for all points
  mask,        // row ← 1 at the tile's points, and 0 in its padding
  load,        // row ← inputs[slot] at offset; the padding repeats the last point
  store,       // outputs[slot] at offset ← row; with `flag`, it adds
  accumulate,  // sums at offset += Σ_points row
  total,       // p ← the sum of the `depth` rows at q
  map,         // runs the instructions on each of `width` units
  multiply,  // p ← W q, for W [width, depth] in uniforms[slot] at offset; with `flag`, Wᵀ is there
  outer,     // sums at offset [width, depth] += Σ_points Σ_pairs p qᵀ
  store_outer,  // outputs[slot] at offset [width, depth] ← Σ_pairs p qᵀ; with `flag`, it adds
};

struct alignas(16) Step {
  Action action;
  int width, depth, row, slot, plane, offset;
  int first, count;  // its instructions or pairs
  int flag;
  int waits;  // whether the next step may depend on this or an earlier one
  int at;     // on a GPU: where its packed weights or partial sums lie
};

struct Pair {
  int p, q;
};

// In the order of OPERATIONS in schedule.py; see `apply`.
enum class Op : int {
  // clang-format off
  constant, scale, multiply, scale_add, multiply_add, select, less, at_most, equal, reciprocal,
  sqrt, power, exp, expm1, log, log1p, sin, cos, tanh, sigmoid, softplus, erfc, atan, floor, end
  // clang-format on
};

// An operand is 4·index + its Mode: one row for all units, a row for each, or a temporary.
enum Mode : int { kBroadcast, kArray, kTemporary };

struct alignas(16) Instruction {
  Op op;
  int to, a, b, c;
  float single;  // k again, as a GPU is slow to round it
  double k;
};

struct Extents {
  Index planes = 0, columns = 0;
};

struct Program {
  std::vector<Step> steps;
  int setup;  // the first steps, which do not depend on the points and run once
  std::vector<Instruction> instructions;
  std::vector<Pair> pairs;

  // What the steps reach.
  Index rows = 0, temporaries = 0, sums = 0;
  std::vector<Index> uniforms;
  std::vector<Extents> inputs, outputs;

  // For a GPU, whose blocks of 32 × 32 numbers are padded: the steps that have an `at`, and the
  // room that they take.
  std::vector<Step> regions;
  Index packed = 0, partial = 0;

  // A GPU reads the steps, regions, instructions and pairs from one array of bytes, its image.
  Index regions_at() const { return steps.size() * sizeof(Step); }
  Index instructions_at() const { return regions_at() + regions.size() * sizeof(Step); }
  Index pairs_at() const { return instructions_at() + instructions.size() * sizeof(Instruction); }
  Index image_size() const { return (pairs_at() + pairs.size() * sizeof(Pair) + 127) / 128 * 128; }

  std::string image() const {
    std::string bytes(image_size(), 0);
    const auto put = [&](Index at, const auto& items) {
      if (!items.empty()) std::memcpy(&bytes[at], items.data(), items.size() * sizeof items[0]);
    };
    put(0, steps), put(regions_at(), regions), put(instructions_at(), instructions),
        put(pairs_at(), pairs);
    return bytes;
  }

  void append(Step step) {
    const auto padded = [](Index n, int block) { return (n + block - 1) / block * block; };
    const bool packs = step.action == Action::multiply;
    step.at = int(packs ? packed : partial);
    if (packs) packed += padded(step.width, 32) * padded(step.depth, 16);
    if (step.action == Action::outer) partial += step.width * padded(step.depth, 32);
    if (step.action == Action::accumulate) partial += padded(step.width, 32);
    if (packs || step.action == Action::outer || step.action == Action::accumulate)
      regions.push_back(step);
    steps.push_back(step);
  }
};

// [planes, points, columns].
template <class T>
struct Array {
  T* data;
  Index columns;
};

template <class T>
struct Operands {
  std::vector<const T*> uniforms;
  std::vector<Array<const T>> inputs;
  std::vector<Array<T>> outputs;
  Index points;       // may be 0
  T* sums;            // added to
  const void* image;  // on a GPU: its copy of the program's
};

FOSLS_INLINE constexpr int arity(Op op) {
  if (op == Op::multiply_add || op == Op::select) return 3;
  return op == Op::constant ? 0 : op == Op::scale || op > Op::equal ? 1 : 2;
}

// `Math` is as for `derivatives`, with lanewise(z, f) for a function of one number.
template <Op op, class Math, class V, class T = typename Math::Scalar>
FOSLS_INLINE V apply(T k, V a, V b, V c) {
  [[maybe_unused]] const V zero{}, one = zero + 1;
  if constexpr (op == Op::constant) return zero + k;
  if constexpr (op == Op::scale) return k * a;
  if constexpr (op == Op::multiply) return k * a * b;
  if constexpr (op == Op::scale_add) return k * a + b;
  if constexpr (op == Op::multiply_add) return k * a * b + c;
  if constexpr (op == Op::select) return a != 0 ? b : c;
  if constexpr (op == Op::less) return a < b ? one : zero;
  if constexpr (op == Op::at_most) return a <= b ? one : zero;
  if constexpr (op == Op::equal) return a == b ? one : zero;
  if constexpr (op == Op::reciprocal) return 1 / a;
  if constexpr (op == Op::exp) {
    const V small = Math::exp(a > 0 ? -a : a);
    return a > 0 ? 1 / small : small;
  }
  if constexpr (op == Op::expm1) {
    const V t = Math::tanh(a / 2);
    return a < 1 ? 2 * t / (1 - t) : apply<Op::exp, Math>(k, a, b, c) - 1;
  }
  if constexpr (op == Op::sin) return derivatives<Activation::sin, Math>(a).d0;
  if constexpr (op == Op::cos) return derivatives<Activation::sin, Math>(a).d1;
  if constexpr (op == Op::tanh) return Math::tanh(a);
  if constexpr (op == Op::sigmoid) return derivatives<Activation::sigmoid, Math>(a).d0;
  if constexpr (op == Op::softplus) {
    return (a < 0 ? zero : a) + Math::log1p(Math::exp(a < 0 ? a : -a));
  }
  if constexpr (op == Op::erfc) return Math::erfc(a);
  if constexpr (op == Op::sqrt) return Math::lanewise(a, [](T z) { return std::sqrt(z); });
  if constexpr (op == Op::power) return Math::lanewise(a, [k](T z) { return std::pow(z, k); });
  if constexpr (op == Op::log) return Math::lanewise(a, [](T z) { return std::log(z); });
  if constexpr (op == Op::log1p) return Math::lanewise(a, [](T z) { return std::log1p(z); });
  if constexpr (op == Op::atan) return Math::lanewise(a, [](T z) { return std::atan(z); });
  if constexpr (op == Op::floor) return Math::lanewise(a, [](T z) { return std::floor(z); });
}

}  // namespace fosls

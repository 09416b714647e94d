// Runs a program. Each thread takes a fixed share of the points, a tile at a time, in its own
// arena.
#pragma once

#include "elementary.h"
#include "product.h"
#include "runtime.h"

namespace fosls {
namespace {

// A map runs each instruction on this many rows before the next: enough to repay its decoding, and
// few enough for the temporaries to stay in the first-level cache.
constexpr int kMapRows = 3072 / (kRowVectors * kVectorBytes);

template <class T>
struct Cursor {
  Vector<T>* at;
  Index step;
};

template <class T, int kOp, int>
struct Loop {
  static constexpr Op op = Op(kOp - 1);

  static void run(T k, Vector<T>* to, const Cursor<T> (&from)[3], int rows) {
    // The factor is mostly 1, and multiplying by it would take as long as the rest.
    if (arity(op) > 1 && op < Op::select && k == 1) return loop(1, to, from, rows);
    loop(k, to, from, rows);
  }

  static FOSLS_INLINE void loop(T k, Vector<T>* to, const Cursor<T> (&from)[3], int rows) {
    Cursor<T> a = from[0], b = from[1], c = from[2];
    do {
      Vector<T> v[kRowVectors];
      FOSLS_UNROLL
      for (int g = 0; g < kRowVectors; ++g) {
        const auto operand = [&](int i, Cursor<T> x) {
          return i < arity(op) ? x.at[g] : Vector<T>{};
        };
        v[g] = apply<op, VectorMath<T>>(k, operand(0, a), operand(1, b), operand(2, c));
      }
      FOSLS_UNROLL
      for (int g = 0; g < kRowVectors; ++g) *to++ = v[g];
      a.at += a.step, b.at += b.step, c.at += c.step;
    } while (--rows);
  }
};

// Runs each instruction on this many rows, which `cursor(operand)` finds.
template <class T, class Find>
FOSLS_INLINE void run_instructions(const Instruction* first, int count, Find&& cursor, int rows) {
  for (const Instruction* i = first; i != first + count; ++i) {
    kBlocks<Loop, T, int(Op::end), 1>[int(i->op)](T(i->k), cursor(i->to).at,
                                                  {cursor(i->a), cursor(i->b), cursor(i->c)}, rows);
  }
}

template <class T>
class alignas(64) Interpreter {
  using V = Vector<T>;
  static constexpr int L = kLanes<T>, P = kRowPoints<T>;
  // Summing in two stages keeps float32 accurate over millions of points.
  static constexpr int kTilesPerFlush = 256;

 public:
  // `weights` has the packed matrix of each step that multiplies.
  Interpreter(const Program& program, const Operands<T>& operands, const std::vector<T*>& weights)
      : program_(program), operands_(operands), weights_(weights), partial_(weights.size()) {}

  // `sums` is where this thread's go; null takes them from the arena.
  void place(Arena<T>& arena, T* sums) {
    arena_ = arena.vectors(program_.rows * kRowVectors);
    temporaries_ = arena.vectors(program_.temporaries * kMapRows * kRowVectors);
    Index scratch = 0;
    for (std::size_t i = 0; i < partial_.size(); ++i) {
      const Step& step = program_.steps[i];
      if (partial_size(step)) partial_[i] = arena.vectors(partial_size(step));
      if (step.action != Action::outer && step.action != Action::store_outer) continue;
      const Index columns = step.action == Action::outer ? kRowVectors : ceil_div(step.depth, L);
      scratch = std::max(scratch, step.count * P * columns);
    }
    scratch_ = arena.vectors(scratch);
    own_sums_ = !sums;
    sums_ = sums ? sums : reinterpret_cast<T*>(arena.vectors(ceil_div(program_.sums, L)));
  }

  void run(Range points) {
    if (own_sums_) std::fill_n(sums_, program_.sums, T(0));
    const int steps = int(program_.steps.size());
    for (int i = 0; i < program_.setup; ++i) execute(i);
    for (start_ = points.begin; start_ < points.end;) {
      for (int i = 0; i < steps; ++i)
        std::fill_n(partial_[i], partial_size(program_.steps[i]), V{});
      for (int tile = 0; tile < kTilesPerFlush && start_ < points.end; ++tile, start_ += P) {
        count_ = int(std::min<Index>(P, points.end - start_));
        for (int i = program_.setup; i < steps; ++i) execute(i);
      }
      for (int i = 0; i < steps; ++i) flush(program_.steps[i], partial_[i]);
    }
  }

  const T* sums() const { return sums_; }

 private:
  // The vectors in which a step's sum over points waits.
  static Index partial_size(const Step& step) {
    if (step.action == Action::outer) return step.width * ceil_div(step.depth, L);
    return step.action == Action::accumulate ? step.width : 0;
  }

  void flush(const Step& step, const V* partial) const {
    if (step.action == Action::accumulate) add_lanes(sums_ + step.offset, partial, step.width);
    if (step.action != Action::outer) return;
    each_panel<T>(step.depth, [&](int column, int columns) {
      for (Index i = 0; i < step.width; ++i) {
        for (int j = column * L; j < (column + columns) * L; j += L) {
          T* const to = sums_ + step.offset + i * step.depth + j;
          const int n = filled<T>(step.depth - j);
          store(to, load(to, n) + *partial++, n);
        }
      }
    });
  }

  V* row(Index i) const { return arena_ + i * kRowVectors; }
  T* numbers(Index i) const { return reinterpret_cast<T*>(row(i)); }

  // A step's place at the tile's first point.
  template <class Number>
  Number* find(Array<Number> array, const Step& step) const {
    return array.data + (step.plane * operands_.points + start_) * array.columns + step.offset;
  }

  // Copies or adds `count` numbers, which lie some steps apart.
  template <bool kAdd>
  static void copy(T* to, Index to_step, const T* from, Index from_step, int count) {
    _Pragma("GCC unroll 8") for (int p = 0; p < count; ++p, to += to_step, from += from_step) {
      *to = kAdd ? *to + *from : *from;
    }
  }

  void execute(int index) const {
    const Step& step = program_.steps[index];
    const Pair* const pairs = program_.pairs.data() + (step.action == Action::map ? 0 : step.first);
    switch (step.action) {
      case Action::fill:
        for (int i = 0; i < step.width; ++i) {
          std::fill_n(numbers(step.row + i), P, operands_.uniforms[step.slot][step.offset + i]);
        }
        return;
      case Action::mask:
        for (int p = 0; p < P; ++p) numbers(step.row)[p] = p < count_;
        return;
      case Action::load: {
        const Array<const T> input = operands_.inputs[step.slot];
        const T* const from = find(input, step);
        copy<false>(numbers(step.row), 1, from, input.columns, count_);
        std::fill(numbers(step.row) + count_, numbers(step.row) + P, numbers(step.row)[count_ - 1]);
        return;
      }
      case Action::store: {
        const Array<T> output = operands_.outputs[step.slot];
        T* const to = find(output, step);
        for (int i = 0; i < step.width; ++i) {
          (step.flag ? copy<true> : copy<false>)(to + i, output.columns, numbers(step.row + i), 1,
                                                 count_);
        }
        return;
      }
      case Action::accumulate:
        for (int i = 0; i < step.width; ++i) {
          const V* const from = row(step.row + i);
          partial_[index][i] += from[0] + from[1] + from[2];
        }
        return;
      case Action::total:
        for (int n = 0; n < step.count * kRowVectors; ++n) {
          const auto [p, q] = pairs[n / kRowVectors];
          V sum{};
          for (int i = 0; i < step.depth; ++i) sum += row(q + i)[n % kRowVectors];
          row(p)[n % kRowVectors] = sum;
        }
        return;
      case Action::map:
        return map(step);
      case Action::multiply:
        for (const Pair* pair = pairs; pair != pairs + step.count; ++pair) {
          apply_weights(row(pair->p), weights_[index], row(pair->q), step.width, step.depth);
        }
        return;
      case Action::outer:
        return add_outer<T>(partial_[index], arena_, pairs, step.count, step.width, step.depth,
                            scratch_);
      case Action::store_outer:
        return store_outer(step, pairs);
    }
  }

  void map(const Step& step) const {
    const Instruction* const first = program_.instructions.data() + step.first;
    even_blocks<kMapRows>(step.width, [&](int unit, int rows, int blocks) {
      for (; blocks--; unit += rows) {
        V* const bases[] = {arena_, row(unit), temporaries_};
        const auto cursor = [&](int operand) __attribute__((always_inline)) {
          static constexpr Index kSizes[] = {kRowVectors, kRowVectors, kMapRows * kRowVectors};
          static constexpr Index kSteps[] = {0, kRowVectors, kRowVectors};
          const int mode = operand & 3;
          return Cursor<T>{bases[mode] + (operand >> 2) * kSizes[mode], kSteps[mode]};
        };
        run_instructions<T>(first, step.count, cursor, rows);
      }
    });
  }

  void store_outer(const Step& step, const Pair* pairs) const {
    const int columns = int(ceil_div(step.depth, L));
    for (int s = 0; s < step.count; ++s) {
      transpose_units<T>(scratch_ + s * P * columns, row(pairs[s].q), step.depth, columns);
    }
    const Array<T> output = operands_.outputs[step.slot];
    for (int p = 0; p < count_; ++p) {
      T* to = find(output, step) + p * output.columns;
      const T* const end = to + Index(step.width) * step.depth;
      for (int i = 0; i < step.width; ++i, to += step.depth) {
        for (int j = 0; j < columns; ++j) {
          const int n = filled<T>(step.depth - j * L);
          V sum = step.flag ? load(to + j * L, n) : V{};
          for (int s = 0; s < step.count; ++s) {
            sum += numbers(pairs[s].p + i)[p] * scratch_[(s * P + p) * columns + j];
          }
          // A whole vector is quicker to store, and the next row overwrites what spills into it.
          store(to + j * L, sum, !step.flag && end - to >= (j + 1) * L ? L : n);
        }
      }
    }
  }

  const Program& program_;
  const Operands<T>& operands_;
  const std::vector<T*>& weights_;
  std::vector<V*> partial_;
  V *arena_ = nullptr, *temporaries_ = nullptr, *scratch_ = nullptr;
  T* sums_ = nullptr;
  bool own_sums_ = false;
  Index start_ = 0;
  int count_ = 0;  // of the tile's points
};

template <class T>
void run(const Context& context, const Program& program, const Operands<T>& operands) {
  constexpr int P = kRowPoints<T>;
  if (operands.points == 0) return;
  double work = 0, weight_count = 0;  // in vector operations on a tile
  for (const Step& step : program.steps) {
    work += double(kRowVectors) * step.width * std::max(step.depth, 2) * step.count;
    if (step.action == Action::multiply) weight_count += double(step.width) * step.depth;
  }
  const Index tiles = ceil_div(operands.points, P);
  const int workers = workers_for(context, work * tiles, tiles);
  for (std::size_t i = 0; i < operands.outputs.size(); ++i) {
    const Array<T> output = operands.outputs[i];
    prefer_huge_pages(output.data, operands.points * output.columns * sizeof(T));
  }

  std::vector<T*> weights(program.steps.size());
  std::vector<Interpreter<T>> interpreters(workers, {program, operands, weights});
  Arena<T>::lay_out(context, [&](Arena<T>& arena) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const Step& step = program.steps[i];
      if (step.action != Action::multiply) continue;
      weights[i] =
          reinterpret_cast<T*>(arena.vectors(ceil_div(Index(step.width) * step.depth, kLanes<T>)));
    }
    for (int w = 0; w < workers; ++w) interpreters[w].place(arena, w ? nullptr : operands.sums);
  });
  const int packers = workers_for(context, weight_count, workers);
  in_parallel(context, packers, [&](int packer) {
    for (std::size_t i = 0, n = 0; i < weights.size(); ++i) {
      const Step& step = program.steps[i];
      if (!weights[i] || int(n++ % packers) != packer) continue;
      pack_weights(weights[i], operands.uniforms[step.slot] + step.offset, step.width, step.depth,
                   step.flag ? 1 : step.depth, step.flag ? step.width : 1);
    }
  });
  in_parallel(context, workers,
              [&](int w) { interpreters[w].run(share(operands.points, P, w, workers)); });
  add_up(context, operands.sums, program.sums, workers,
         [&](int w) { return interpreters[w].sums(); });
}

}  // namespace
}  // namespace fosls

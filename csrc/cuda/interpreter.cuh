// Runs a program. Each block of a persistent grid takes tiles of 32 points through its steps, in an
// arena of its own in global memory, which the caches hold. A step is cut into tasks for one warp,
// and the warps deal out the tasks of a whole stage before they meet.
#pragma once

#include "instruction.cuh"

namespace fosls::cuda {

constexpr int kPoints = 32;  // of a tile, so a row is a quad for each of eight threads

// Mirrored in fosls_fast/_kernels/cuda.py.
constexpr int kMostUniforms = 384, kMostArrays = 16;

template <class T>
struct Run {
  const unsigned char* image;  // see `Program::image`
  int image_size, regions_at, instructions_at, pairs_at;
  int steps, setup, regions;
  Engine engine;
  bool image_shared, temporaries_shared;
  Index points;
  int blocks;
  T *packed, *arenas, *partials, *sums;
  Index packed_size, rows, arena_size, partial_size, sums_size;
  const T* uniforms[kMostUniforms];
  Array<const T> inputs[kMostArrays];
  Array<T> outputs[kMostArrays];

  FOSLS_DEVICE const Step& region(int i) const {
    return reinterpret_cast<const Step*>(image + regions_at)[i];
  }
};

static_assert(sizeof(Run<double>) <= 4096);

// The weights of each step that multiplies, as rows of the arena would hold their transpose:
// [block of 32 outputs][input][32], padded with zeros.
template <class T>
__global__ void pack_steps(const __grid_constant__ Run<T> job) {
  for (Index at = blockIdx.x * blockDim.x + threadIdx.x; at < job.packed_size;
       at += gridDim.x * blockDim.x) {
    int found = 0;
    for (int i = 0; i < job.regions; ++i) {
      if (job.region(i).action == Action::multiply && job.region(i).at <= at) found = i;
    }
    const Step& step = job.region(found);
    const int depth = (step.depth + 15) & ~15, row = int(at - step.at) / 32;
    const Index m = row / depth * 32 + at % 32, k = row % depth;
    const T* const weights = job.uniforms[step.slot] + step.offset;
    const bool real = m < step.width && k < step.depth;
    job.packed[at] = real ? weights[step.flag ? k * step.width + m : m * step.depth + k] : T(0);
  }
}

// Adds the blocks' partial sums to the sums, in a fixed order: each warp its share of the blocks,
// then the first warp theirs.
template <class T>
__global__ void __launch_bounds__(1024) reduce_steps(const __grid_constant__ Run<T> job) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const Index entry = Index{blockIdx.x} * 32 + lane;
  double total = 0;
  for (int i = 0; i < job.regions; ++i) {
    const Step& step = job.region(i);
    const int depth = step.action == Action::outer ? step.depth : 1;
    const Index within = entry - step.offset;
    if (step.action == Action::multiply || within < 0 || within >= Index{step.width} * depth)
      continue;
    const int stride = step.action == Action::outer ? padded(depth) : 1;
    const T* const partial =
        job.partials + step.at + int(within) / depth * stride + int(within) % depth;
#pragma unroll 8
    for (int block = warp; block < job.blocks; block += warps) {
      total += partial[block * job.partial_size];
    }
  }
  double* const shares = static_cast<double*>(shared_memory());
  shares[threadIdx.x] = total;
  __syncthreads();
  if (warp == 0 && entry < job.sums_size) {
    for (int other = 1; other < warps; ++other) total += shares[32 * other + lane];
    job.sums[entry] += T(total);
  }
}

template <Op op, class T>
FOSLS_DEVICE Quad<T> apply_each(T k, Quad<T> a, Quad<T> b = {}, Quad<T> c = {}) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = apply<op, Math<T>>(k, a[i], b[i], c[i]);
  return a;
}

template <class T>
class Interpreter {
 public:
  FOSLS_DEVICE Interpreter(const Run<T>& job, const unsigned char* image, Index tile)
      : job_(job), image_(image), start_(tile * kPoints) {}

  // Ends on a barrier.
  FOSLS_DEVICE void run(int begin, int end) const {
    const int warps = blockDim.x / 32;
    int task = thread() / 32;
#pragma unroll 1
    for (int i = begin; i < end; ++i) {
      const Step& step = reinterpret_cast<const Step*>(image_)[i];
      const int tasks = count_tasks(step);
#pragma unroll 1
      for (; task < tasks; task += warps) execute(step, task);
      task -= tasks;
      if (step.waits) {
        task = thread() / 32;
        __syncthreads();
      }
    }
  }

 private:
  static FOSLS_DEVICE int count_tasks(const Step& step) {
    const int blocks = padded(step.width) / 32, across = padded(step.depth) / 32;
    switch (step.action) {
      case Action::multiply:
        return blocks * step.count;
      case Action::outer:
        return blocks * across;
      case Action::accumulate:
        return blocks;
      case Action::total:
        return step.count;
      case Action::store:
        return step.width;
      case Action::load:
      case Action::mask:
        return 1;
      default:
        return (step.width + 3) / 4 * (step.action == Action::store_outer ? across : 1);
    }
  }

  FOSLS_DEVICE T* row(int i) const {
    return job_.arenas + blockIdx.x * job_.arena_size + i * kPoints;
  }
  FOSLS_DEVICE T* partial(const Step& step) const {
    return job_.partials + blockIdx.x * job_.partial_size + step.at;
  }
  FOSLS_DEVICE bool first() const { return start_ == Index{blockIdx.x} * kPoints; }
  FOSLS_DEVICE int points() const {
    return job_.points - start_ < kPoints ? int(job_.points - start_) : kPoints;
  }
  FOSLS_DEVICE const Pair* pairs(const Step& step) const {
    return reinterpret_cast<const Pair*>(image_ + job_.pairs_at) + step.first;
  }

  template <class Number>
  FOSLS_DEVICE Number* find(Array<Number> array, const Step& step, int point) const {
    return array.data + (step.plane * job_.points + start_ + point) * array.columns + step.offset;
  }

  FOSLS_DEVICE void execute(const Step& step, int task) const {
    const int lane = thread() % 32;
    switch (step.action) {
      case Action::fill:
        if (const int unit = 4 * task + lane / 8; unit < step.width) {
          const T value = job_.uniforms[step.slot][step.offset + unit];
          store(row(step.row + unit) + place<T>(lane % 8), Quad<T>{{value, value, value, value}});
        }
        return;
      case Action::mask:
        row(step.row)[lane] = lane < points();
        return;
      case Action::load:
        row(step.row)[lane] =
            *find(job_.inputs[step.slot], step, lane < points() ? lane : points() - 1);
        return;
      case Action::store:
        if (const int n = 32 * task + lane, unit = n % step.width; n / step.width < points()) {
          T* const to = find(job_.outputs[step.slot], step, n / step.width) + unit;
          *to = row(step.row + unit)[n / step.width] + (step.flag ? *to : T(0));
        }
        return;
      case Action::accumulate:
        if (const int unit = 32 * task + lane; unit < step.width) {
          Quad<T> sum{};
#pragma unroll
          for (int q = 0; q < 8; ++q) sum += load(row(step.row + unit) + place<T>(q));
          deposit(partial(step) + unit, (sum[0] + sum[1]) + (sum[2] + sum[3]), first());
        }
        return;
      case Action::total: {
        const Pair pair = pairs(step)[task];
        T sum = 0;
#pragma unroll 4
        for (int i = 0; i < step.depth; ++i) sum += row(pair.q + i)[lane];
        row(pair.p)[lane] = sum;
        return;
      }
      case Action::map:
        if (const int unit = 4 * task + lane / 8; unit < step.width) map(step, unit);
        return;
      case Action::multiply:
        return multiply(step, task / step.count, pairs(step)[task % step.count]);
      case Action::outer:
        return outer(step, task / (padded(step.depth) / 32), task % (padded(step.depth) / 32));
      case Action::store_outer:
        return store_outer(step, task / (padded(step.depth) / 32),
                           task % (padded(step.depth) / 32));
    }
  }

  // A thread takes four points of one unit through all the instructions. Its temporaries lie in
  // rows that belong to its team of eight.
  FOSLS_DEVICE void map(const Step& step, int unit) const {
    T* const arena = row(0) + place<T>(thread() % 8);
    T* const own = job_.temporaries_shared ? static_cast<T*>(shared_memory()) +
                                                 job_.image_shared * job_.image_size / sizeof(T)
                                           : row(int(job_.rows));
    T* const temporaries = own + thread() / 8 * kPoints + place<T>(thread() % 8);
    const auto at = [&](int operand) {
      if ((operand & 3) == kTemporary) return temporaries + (operand >> 2) * (4 * int(blockDim.x));
      return arena + ((operand >> 2) + (operand & 1) * unit) * kPoints;
    };
    const auto* next =
        reinterpret_cast<const Instruction*>(image_ + job_.instructions_at) + step.first;
#pragma unroll 1
    for (const Instruction* const end = next + step.count; next != end; ++next) {
      const Instruction i = *next;
      const T k = factor_of<T>(i);
      const int operands = arity(i.op);
      Quad<T> a{}, b{}, c{};
      if (operands > 0) a = load(at(i.a));
      if (operands > 1) b = load(at(i.b));
      if (operands > 2) c = load(at(i.c));
      if (i.op == Op::multiply_add) {
        a = apply_each<Op::multiply_add>(k, a, b, c);
      } else if (i.op == Op::multiply) {
        a = apply_each<Op::multiply>(k, a, b);
      } else if (i.op == Op::scale_add) {
        a = apply_each<Op::scale_add>(k, a, b);
      } else if (i.op == Op::scale) {
        a = apply_each<Op::scale>(k, a);
      } else if (i.op == Op::constant) {
        a = apply_each<Op::constant>(k, a);
      } else if (i.op == Op::tanh && sizeof(T) == 4) {
        a = apply_each<Op::tanh>(k, a);
      } else {
#pragma unroll
        for (int n = 0; n < 4; ++n) a[n] = apply_any(i.op, k, a[n], b[n], c[n]);
      }
      store(at(i.to), a);
    }
  }

  // `product` leaves a lane the quads 2t and 2t + 1 of a row. With the quads in this order, the
  // lanes' stores of either are adjacent.
  static FOSLS_DEVICE int adjacent(int quad) { return quad / 2 + quad % 2 * 4; }

  FOSLS_DEVICE void multiply(const Step& step, int block, Pair pair) const {
    const int steps = (step.depth + 15) / 16, depth = step.depth;
    const auto columns = [](const T* rows, int left, int s, int quad, int t) {
      Operand<T> transposed;
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int k = 16 * s + 4 * n + t;
        const Quad<T> four = k < left ? load(rows + k * kPoints + place<T>(quad)) : Quad<T>{};
#pragma unroll
        for (int i = 0; i < 4; ++i) transposed.at[i][n] = four[i];
      }
      return transposed;
    };
    const T *weights = job_.packed + step.at + Index{block} * steps * 512, *from = row(pair.q);
    const Block<T> c = product<T>(
        job_.engine, steps, [&](int s, int g, int t) { return columns(weights, 1 << 30, s, g, t); },
        [&](int s, int g, int t) { return columns(from, depth, s, adjacent(g), t); });
    const int g = thread() % 32 / 4, t = thread() % 4;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const T(&four)[4] = c.at[n / 2][n % 2];
      if (const int unit = 32 * block + place<T>(g, n / 2); unit < step.width) {
        store(row(pair.p + unit) + place<T>(t + n % 2 * 4),
              Quad<T>{{four[0], four[1], four[2], four[3]}});
      }
    }
  }

  // A block of the partial sum [width][padded depth]. A step of the product is half of a pair's
  // points.
  FOSLS_DEVICE void outer(const Step& step, int down, int across) const {
    const auto units = [&](int base, int left, int s, int quad, int t) {
      Operand<T> four;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int unit = place<T>(quad, i);
        four.at[i] = unit < left ? load(row(base + unit) + place<T>(s % 2 * 4 + t)) : Quad<T>{};
      }
      return four;
    };
    const Pair* const list = pairs(step);
    const int height = step.width - 32 * down, width = step.depth - 32 * across;
    const Block<T> c = product<T>(
        job_.engine, 2 * step.count,
        [&](int s, int g, int t) { return units(list[s / 2].p + 32 * down, height, s, g, t); },
        [&](int s, int g, int t) {
          return units(list[s / 2].q + 32 * across, width, s, adjacent(g), t);
        });
    const int g = thread() % 32 / 4, t = thread() % 4;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const T(&four)[4] = c.at[n / 2][n % 2];
      if (const int unit = place<T>(g, n / 2); unit < height) {
        T* const to = partial(step) + (32 * down + unit) * padded(step.depth) + 32 * across;
        deposit(to + place<T>(t + n % 2 * 4), Quad<T>{{four[0], four[1], four[2], four[3]}},
                first());
      }
    }
  }

  // Four rows of the product, with a column for each lane.
  FOSLS_DEVICE void store_outer(const Step& step, int down, int across) const {
    const int column = 32 * across + thread() % 32;
#pragma unroll 1
    for (int q = 0; q < 8 && column < step.depth; ++q) {
      Quad<T> sums[4] = {};
#pragma unroll 1
      for (const Pair* pair = pairs(step); pair != pairs(step) + step.count; ++pair) {
        const Quad<T> right = load(row(pair->q + column) + place<T>(q));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (4 * down + i < step.width)
            sums[i] += load(row(pair->p + 4 * down + i) + place<T>(q)) * right;
        }
      }
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const int point = place<T>(q, n / 4), unit = 4 * down + n % 4;
        if (point >= points() || unit >= step.width) continue;
        T* const to = find(job_.outputs[step.slot], step, point) + unit * step.depth + column;
        *to = sums[n % 4][n / 4] + (step.flag ? *to : T(0));
      }
    }
  }

  const Run<T>& job_;
  const unsigned char* image_;
  Index start_;
};

template <class T>
__global__ void __launch_bounds__(32 * most_warps<T>(true), 1)
    interpret(const __grid_constant__ Run<T> job) {
  const unsigned char* image = job.image;
  if (job.image_shared) {  // or each step of a block's first tile would wait for the L2 cache
    share_range(job.image_size / 16, [&](int i) {
      static_cast<float4*>(shared_memory())[i] = reinterpret_cast<const float4*>(job.image)[i];
    });
    image = static_cast<const unsigned char*>(shared_memory());
    __syncthreads();
  }
  int begin = 0;
#pragma unroll 1
  for (Index tile = blockIdx.x; tile * kPoints < job.points; tile += gridDim.x, begin = job.setup) {
    Interpreter<T>(job, image, tile).run(begin, job.steps);
  }
}

}  // namespace fosls::cuda

// Memory and threads, both borrowed from torch.
#pragma once

#include <sys/mman.h>

#include <stdexcept>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "matrix.h"

namespace fosls {
namespace {

// An allocation this large comes fresh from the system, and faulting it in by 4 KB pages would take
// longer than computing it. The advice may be declined, at no cost.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHuge = 2 << 20;
  if (bytes < 2 * kHuge) return;
  const std::uintptr_t begin = (std::uintptr_t(data) + kHuge - 1) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(begin), (std::uintptr_t(data) + bytes - begin) / kHuge * kHuge,
          MADV_HUGEPAGE);
#endif
}

// Hands out consecutive pieces of one workspace.
template <class T>
class Arena {
 public:
  // Calls place(arena) twice: to measure, and then with the memory.
  template <class Place>
  static void lay_out(const Context& context, Place&& place) {
    Arena arena;
    place(arena);
    arena.base_ = static_cast<char*>(context.allocate(context, arena.used_));
    prefer_huge_pages(arena.base_, std::exchange(arena.used_, 0));
    place(arena);
  }

  Vector<T>* vectors(Index count) {
    char* const piece = base_ ? base_ + used_ : nullptr;
    const std::size_t bytes = count * sizeof(Vector<T>);
    // The gap keeps threads off each other's cache lines, and lets the sanitizer see overruns.
    used_ += ceil_div(bytes, 64) * 64 + 64;
#ifdef __SANITIZE_ADDRESS__
    if (piece) ASAN_POISON_MEMORY_REGION(piece + bytes, 64);
#endif
    return reinterpret_cast<Vector<T>*>(piece);
  }

  // Slabs a power of two apart would compete for the same cache sets.
  Matrix<T> matrix(Index rows, Index slabs) {
    const Index stride = rows % 16 ? rows : rows + 5;
    return {vectors(stride * slabs), stride};
  }

  Matrix<T> dense_matrix(Index rows, Index slabs) { return {vectors(rows * slabs), rows}; }

 private:
  char* base_ = nullptr;
  std::size_t used_ = 0;
};

// How many threads repay their start on `work` vector operations, in at most `pieces` parts.
inline int workers_for(const Context& context, double work, Index pieces) {
  constexpr double kLeastWork = 3e4;
  return int(std::max(1.0, std::min({double(context.threads), work / kLeastWork, double(pieces)})));
}

// Calls body(worker) for each worker < workers.
template <class Body>
void in_parallel(const Context& context, int workers, Body body) {
  if (workers == 1) return body(0);
  const auto run = [](Index begin, Index end, void* closure) {
    for (Index worker = begin; worker < end; ++worker) (*static_cast<Body*>(closure))(int(worker));
  };
  if (context.parallel_for(0, workers, 1, run, &body) != 0) {
    throw std::runtime_error("torch could not run the kernel on its threads");
  }
}

struct Range {
  Index begin, end;
};

// A worker's part of `count` items, cut at multiples of `unit`. Fixed parts, added up in a fixed
// order, are what makes results repeat bit for bit.
inline Range share(Index count, int unit, int worker, int workers) {
  const Index units = ceil_div(count, unit);
  const auto edge = [&](int w) { return std::min(count, units * w / workers * unit); };
  return {edge(worker), edge(worker + 1)};
}

// Adds the sums [size] of workers 1 and up, which `part(worker)` gives, to those of worker 0.
template <class T, class Part>
void add_up(const Context& context, T* total, Index size, int workers, Part&& part) {
  constexpr int L = kLanes<T>;
  const int adders = workers_for(context, double(size) * (workers - 1) / L, size);
  in_parallel(context, adders, [&](int adder) {
    const auto [begin, end] = share(size, L, adder, adders);
    for (int w = 1; w < workers; ++w) {
      for (Index i = begin; i < end; i += L) {
        const int n = filled<T>(end - i);
        store(total + i, load(total + i, n) + load(part(w) + i, n), n);
      }
    }
  });
}

}  // namespace
}  // namespace fosls

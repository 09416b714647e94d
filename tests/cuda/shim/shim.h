// Runs CUDA source on the host, a fiber for each CUDA thread. It stands in for the CUDA runtime
// and for both files ptx.cuh; the compiler includes it ahead of the real kernels.
//
// It is stricter than a card where that finds faults: shared memory starts as NaN and has exactly
// the size asked for, asynchronous copies land as late as they may, launches are held to the card's
// limits, and nothing orders neighbouring blocks.
#pragma once
#define FOSLS_PTX_CUH
#define FOSLS_HOPPER_PTX_CUH
#define FOSLS_HOPPER

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "fibers.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

struct alignas(16) float4 {
  float x, y, z, w;
};

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) double2 {
  double x, y;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

inline unsigned __float_as_uint(float x) {
  unsigned bits;
  std::memcpy(&bits, &x, 4);
  return bits;
}

inline float __uint_as_float(unsigned bits) {
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

namespace shim {

struct Launch {
  int blocks, threads, shared_bytes;
  void* stream;
};

// The tests set and read this through ctypes: see `Card` in conftest.py.
struct Card {
  int multiprocessors = 2, block_memory = 227 * 1024;  // an H100's shared memory
  int error = 0;                                       // what launches return
  bool idle = false;                                   // launches are logged but not run
  int launches = 0;
  Launch log[3];  // the first ones
};

extern "C" {
__attribute__((visibility("default"), used)) inline Card shim_card;
}

// Operands are double-buffered, so that one meeting an exchange is enough.
struct Warp {
  double a[2][16][8], b[2][4][8][8];
  float lanes[2][32][4];
  float* places[2][32];
  unsigned arrivals = 0;
};

struct Thread {
  Fiber fiber;
  unsigned exchanges = 0, meetings = 0;
  std::vector<std::pair<void*, const void*>> copies;
};

struct Block {
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<char> memory;
  unsigned arrivals = 0, finished = 0;
  // Used in turn. With one, the thread sanitizer would take a fast thread's next arrival to come
  // before a slow thread's departure, and miss the races between them.
  long barriers[2];
};

inline Block* block;
inline Thread* self;
inline std::map<const void*, int> granted;

inline float truncate(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000u); }

inline double truncate(double x) { return x; }

// Tensor cores round float sums towards zero.
inline void assign(float& to, double sum) {
  to = float(sum);
  if (std::abs(to) > std::abs(sum)) to = std::nextafter(to, 0.0f);
}

inline void assign(double& to, double sum) { to = sum; }

SHIM_UNSEEN inline void yield_to(unsigned thread) {
  const unsigned own = blockIdx.x, before = threadIdx.x;
  threadIdx.x = thread, self += int(thread) - int(before);
  switch_to(self->fiber);
  blockIdx.x = own;
}

// On a card, the exchanges within a warp order no access to memory.
SHIM_UNSEEN inline void meet(Warp& warp) {
  warp.arrivals += 1;
  while (warp.arrivals < 32 * self->exchanges)
    yield_to((threadIdx.x & ~31) | (threadIdx.x + 1) % 32);
}

// The fragments are those of "Matrix Fragments for mma.m16n8k8" in the PTX ISA.
template <class T>
SHIM_UNSEEN void multiply(double (&sums)[4][4], const T (&a)[4], const T (&b)[4][2], Warp& warp) {
  const int group = threadIdx.x % 32 >> 2, thread = threadIdx.x % 4, turn = self->exchanges++ % 2;
  for (int i = 0; i < 4; ++i) {
    warp.a[turn][i % 2 ? group + 8 : group][i < 2 ? thread : thread + 4] = truncate(a[i]);
    warp.b[turn][i][thread][group] = truncate(b[i][0]);
    warp.b[turn][i][thread + 4][group] = truncate(b[i][1]);
  }
  meet(warp);
  for (int j = 0; j < 4; ++j) {
    for (int i = 0; i < 4; ++i) {
      const int row = i < 2 ? group : group + 8, column = thread * 2 + (i & 1);
      for (int k = 0; k < 8; ++k) sums[j][i] += warp.a[turn][row][k] * warp.b[turn][j][k][column];
    }
  }
}

}  // namespace shim

SHIM_UNSEEN inline void __syncthreads() {
  using namespace shim;
  [[maybe_unused]] long* const barrier = block->barriers + self->meetings++ % 2;
  (void)SHIM_TSAN(release(barrier));
  block->arrivals += 1;
  while (block->arrivals < blockDim.x * self->meetings) yield_to((threadIdx.x + 1) % blockDim.x);
  (void)SHIM_TSAN(acquire(barrier));
}

namespace shim {

SHIM_UNSEEN inline bool take_block(unsigned number) { return (blockIdx.x = number) < gridDim.x; }

// Lets the block's other threads end too, and then returns to the host.
SHIM_UNSEEN inline void finish(Fiber& host) {
  (void)SHIM_TSAN(release(&host));
  block->finished += 1;
  while (block->finished < blockDim.x) yield_to((threadIdx.x + 1) % blockDim.x);
  switch_to(host);
}

SHIM_UNSEEN inline void start(Block& next) {
  block = &next, self = next.threads.data(), threadIdx.x = 0, yield_to(0);
}

// One set of threads takes the even blocks, and then another the odd ones.
inline void launch(unsigned count, unsigned threads, std::size_t bytes,
                   const std::function<void()>& kernel) {
  Fiber host{{}, SHIM_TSAN(get_current_fiber()), {}, true};
  std::vector<Block> blocks(std::min(count, 2u));
  running = &host, blockDim = threads, gridDim = count;
  work = [&] {
    for (unsigned number = block - blocks.data(); take_block(number); number += 2) {
      kernel();
      if (!bytes) continue;
      __syncthreads();
      if (threadIdx.x == 0) std::memset(block->memory.data(), 0xff, bytes);
      __syncthreads();
    }
    finish(host);
  };
  std::size_t stack = 0;
  for (Block& each : blocks) {
    each.threads.resize(threads), each.warps.resize(threads / 32);
    each.memory.assign(bytes, char(0xff));
    for (Thread& thread : each.threads) prepare(thread.fiber, stack++);
  }
  for (Block& each : blocks) start(each);
  (void)SHIM_TSAN(acquire(&host));
  for (Block& each : blocks) {
    for ([[maybe_unused]] Thread& thread : each.threads)
      (void)SHIM_TSAN(destroy_fiber(thread.fiber.identity));
  }
}

}  // namespace shim

// Not atomic, so that the thread sanitizer reports any sum whose order is left open.
template <class T>
void atomicAdd(T* sum, T value) {
  *sum += value;
}

namespace fosls::cuda {

constexpr bool kTensorCores = true;

inline unsigned thread() { return threadIdx.x; }
inline void* shared_memory() { return shim::block->memory.data(); }

inline unsigned shared_address(const void* pointer) {
  return unsigned(static_cast<const char*>(pointer) - shim::block->memory.data());
}

template <class T>
void mma(T (&c)[4][4], const T (&a)[4], const T (&b)[4][2]) {
  double sums[4][4];
  for (int n = 0; n < 16; ++n) sums[n / 4][n % 4] = c[n / 4][n % 4];
  shim::multiply(sums, a, b, shim::block->warps[threadIdx.x / 32]);
  for (int n = 0; n < 16; ++n) shim::assign(c[n / 4][n % 4], sums[n / 4][n % 4]);
}

inline void store_vector(float* to, float x, float y, float z, float w) {
  *reinterpret_cast<float4*>(to) = {x, y, z, w};
}

inline void store_vector(double* to, double x, double y) {
  *reinterpret_cast<double2*>(to) = {x, y};
}

inline void start_copy(void* to, const void* from) {
  std::memset(to, 0xff, 16);
  shim::self->copies.emplace_back(to, from);
}

inline void await_copies() {
  for (const auto& [to, from] : shim::self->copies) std::memcpy(to, from, 16);
  shim::self->copies.clear();
}

}  // namespace fosls::cuda

#include "hopper.h"

using cudaError_t = int;
using cudaStream_t = void*;
enum { cudaSuccess, cudaErrorInvalidValue };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrReservedSharedMemoryPerBlock,
};

inline const char* cudaGetErrorString(cudaError_t) { return "the shim refused"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  const shim::Card& card = shim::shim_card;
  const int values[] = {card.multiprocessors, card.block_memory, card.block_memory + 1024, 1024};
  *value = values[name];
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Arguments), cudaFuncAttribute, int bytes) {
  shim::granted[reinterpret_cast<const void*>(kernel)] = bytes;
  return cudaSuccess;
}

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  const dim3 grid = config->gridDim, threads = config->blockDim;
  const std::size_t bytes = config->dynamicSmemBytes;
  shim::Card& card = shim::shim_card;
  const int allowed = std::max(48 * 1024, shim::granted[reinterpret_cast<const void*>(kernel)]);
  if (!grid.x || threads.x > 1024 || bytes > std::size_t(std::min(allowed, card.block_memory))) {
    return cudaErrorInvalidValue;
  }
  if (card.error) return card.error;
  if (card.launches < 3)
    card.log[card.launches] = {int(grid.x), int(threads.x), int(bytes), config->stream};
  card.launches += 1;
  if (card.idle) return cudaSuccess;

  shim::launch(grid.x, threads.x, bytes, [&] { kernel(arguments); });
  return cudaSuccess;
}

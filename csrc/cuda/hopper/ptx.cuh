// What the Hopper kernel asks of the hardware beyond ../ptx.cuh. The host shim of the tests
// replaces this file too.
#ifndef FOSLS_HOPPER_PTX_CUH
#define FOSLS_HOPPER_PTX_CUH

#include <cstdint>

#include "../ptx.cuh"

namespace fosls::cuda::hopper {

#define FOSLS_4(kind, at) kind(d[at]), kind(d[at + 1]), kind(d[at + 2]), kind(d[at + 3])
#define FOSLS_16(kind, at) \
  FOSLS_4(kind, at), FOSLS_4(kind, at + 4), FOSLS_4(kind, at + 8), FOSLS_4(kind, at + 12)
#define FOSLS_FIRST_32                                                          \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16," \
  "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FOSLS_WGMMA(kind)                                                                        \
  if constexpr (kSize == 32) {                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32 " FOSLS_FIRST_32           \
                 "}, {%32, %33, %34, %35}, %36, %37, 1, 1;"                                      \
                 : FOSLS_16(kind, 0), FOSLS_16(kind, 16)                                         \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b), "n"(int(kAdd)));                  \
  } else {                                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n96k8.f32.tf32.tf32 " FOSLS_FIRST_32           \
                 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
                 "%47}, {%48, %49, %50, %51}, %52, %53, 1, 1;"                                   \
                 : FOSLS_16(kind, 0), FOSLS_16(kind, 16), FOSLS_16(kind, 32)                     \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b), "n"(int(kAdd)));                  \
  }

// Starts d = a bᵀ, or d += a bᵀ, in four warps: a is 64 × 8, and b 2 kSize × 8 in shared memory, as
// its descriptor says. Each warp has 16 rows, and holds a, and each four of d, as `mma` does.
template <bool kAdd, int kSize>
__device__ __forceinline__ void wgmma(float (&d)[kSize], const float* a, std::uint64_t b) {
  static_assert(kSize == 32 || kSize == 48);
  const unsigned a0 = __float_as_uint(a[0]), a1 = __float_as_uint(a[1]);
  const unsigned a2 = __float_as_uint(a[2]), a3 = __float_as_uint(a[3]);
  if constexpr (kAdd) {
    FOSLS_WGMMA("+f")
  } else {
    FOSLS_WGMMA("=f")
  }
}

#undef FOSLS_4
#undef FOSLS_16
#undef FOSLS_FIRST_32
#undef FOSLS_WGMMA

// Keeps the compiler from moving work on these registers across the neighbouring instructions.
template <int kSize>
__device__ __forceinline__ void pin(float (&registers)[kSize]) {
#pragma unroll
  for (float& one : registers) asm volatile("" : "+f"(one)::"memory");
}

// These two enclose a run of `wgmma`, whose registers nothing else may touch in between.
__device__ __forceinline__ void begin_wgmma() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void await_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// A barrier after which `wgmma` sees what the block has stored.
__device__ __forceinline__ void publish() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

__device__ __forceinline__ void store_pair(float* to, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(shared_address(to)), "f"(x), "f"(y)
               : "memory");
}

// Stores four 8 × 4 matrices. Lane 4g + t holds entry (g, t) of each, and lane 8i + g gives the
// place of row g of matrix i.
__device__ __forceinline__ void store_matrices(float* row, const float* four) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(__float_as_uint(four[0])), "r"(__float_as_uint(four[1])), "r"(__float_as_uint(four[2])),
      "r"(__float_as_uint(four[3]))
      : "memory");
}

// The x of the lane whose index differs in the bits of `mask`.
__device__ __forceinline__ float exchange(float x, int mask) {
  return __shfl_xor_sync(~0u, x, mask);
}

// A hint to bring these numbers into L2.
__device__ __forceinline__ void prefetch(const float* from, long count) {
  const auto begin = (std::uintptr_t(from) + 15) & ~15ul,
             end = std::uintptr_t(from + count) & ~15ul;
  if (begin >= end) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin),
               "r"(unsigned(end - begin)));
}

}  // namespace fosls::cuda::hopper

#endif

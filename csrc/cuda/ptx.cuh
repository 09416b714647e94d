// All that the kernels ask of the hardware beyond plain CUDA C++. The host shim of the tests
// replaces this file, by defining its include guard, and nothing else.
#ifndef FOSLS_PTX_CUH
#define FOSLS_PTX_CUH

#include <cuda_runtime.h>

namespace fosls::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
constexpr bool kTensorCores = true;
#else
constexpr bool kTensorCores = false;
#endif

__device__ __forceinline__ void* shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return bytes;
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// threadIdx.x, read afresh. Otherwise the compiler computes every phase's addresses once, ahead of
// the loop over tiles, and spills them during the products.
__device__ __forceinline__ unsigned thread() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// c[j] += a b[j] for four m16n8k8 products. With g = lane / 4 and t = lane % 4, a lane holds
//   a: (g, t) (g + 8, t) (g, t + 4) (g + 8, t + 4)
//   b: (t, g) (t + 4, g)
//   c: (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1).
// Float operands are read as TF32: their last 13 bits are ignored.
__device__ __forceinline__ void mma(float (&c)[4][4], const float (&a)[4], const float (&b)[4][2]) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[j][0])), "r"(__float_as_uint(b[j][1])));
  }
}

__device__ __forceinline__ void mma(double (&c)[4][4], const double (&a)[4],
                                    const double (&b)[4][2]) {
#if __CUDA_ARCH__ >= 900
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+d"(c[j][0]), "+d"(c[j][1]), "+d"(c[j][2]), "+d"(c[j][3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[j][0]), "d"(b[j][1]));
  }
#else
  // Ampere has only m8n8k4, whose fragments are the quarters of those above.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+d"(c[j][i % 2 * 2]), "+d"(c[j][i % 2 * 2 + 1])
                   : "d"(a[i]), "d"(b[j][i / 2]));
    }
  }
#endif
}

// One store of 16 bytes. nvcc splits that of a float4 into four, which then conflict in the banks.
// It knows the memory space of every pointer here, so the test costs nothing.
__device__ __forceinline__ void store_vector(float* to, float x, float y, float z, float w) {
  if (!__isShared(to)) return __stwb(reinterpret_cast<float4*>(to), make_float4(x, y, z, w));
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)), "f"(x), "f"(y),
               "f"(z), "f"(w)
               : "memory");
}

__device__ __forceinline__ void store_vector(double* to, double x, double y) {
  if (!__isShared(to)) return __stwb(reinterpret_cast<double2*>(to), make_double2(x, y));
  asm volatile("st.shared.v2.f64 [%0], {%1, %2};" ::"r"(shared_address(to)), "d"(x), "d"(y)
               : "memory");
}

// Starts to copy 16 bytes from global to shared memory; `await_copies` ends this thread's copies.
__device__ __forceinline__ void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from))
               : "memory");
#else
  *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#endif
}

__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace fosls::cuda

#endif

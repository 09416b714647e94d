// The operations of a program on single numbers.
#pragma once

#include "pointwise.cuh"

namespace fosls::cuda {

// The operations from kFirst on.
template <int kFirst = int(Op::select), class T>
FOSLS_DEVICE T apply_from(Op op, T k, T a, T b, T c) {
  if constexpr (kFirst + 1 < int(Op::end)) {
    if (int(op) != kFirst) return apply_from<kFirst + 1>(op, k, a, b, c);
  }
  return apply<Op(kFirst), Math<T>>(k, a, b, c);
}

// Any but the arithmetic ones. A call, as together they would crowd the instruction cache.
template <class T>
__device__ __noinline__ T apply_any(Op op, T k, T a, T b, T c) {
  return apply_from(op, k, a, b, c);
}

template <class T>
FOSLS_DEVICE T factor_of(const Instruction& i) {
  return sizeof(T) == 4 ? T(i.single) : T(i.k);
}

// Runs a `Formula` at one point, whose rows lie `stride` apart.
template <class T>
FOSLS_DEVICE void run_formula(const Instruction* code, int length, T* rows, int stride) {
  Instruction next = *code;
#pragma unroll 1
  for (int n = 1; n <= length; ++n) {
    const Instruction i = next;
    if (n < length) next = code[n];  // early, as it may come from the L2 cache
    const auto at = [&](int operand) { return rows + (operand >> 2) * stride; };
    const T k = factor_of<T>(i), a = *at(i.a), b = *at(i.b), c = *at(i.c);
    *at(i.to) = i.op == Op::multiply_add ? apply<Op::multiply_add, Math<T>>(k, a, b, c)
                : i.op == Op::multiply   ? apply<Op::multiply, Math<T>>(k, a, b, c)
                : i.op == Op::scale_add  ? apply<Op::scale_add, Math<T>>(k, a, b, c)
                : i.op == Op::scale      ? apply<Op::scale, Math<T>>(k, a, b, c)
                : i.op == Op::constant   ? k
                                         : apply_any(i.op, k, a, b, c);
  }
}

}  // namespace fosls::cuda

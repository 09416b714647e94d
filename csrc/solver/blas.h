// Dense algebra in column order, by the BLAS and LAPACK that SciPy has loaded.
#pragma once

#include <cstdint>

namespace fosls {

using Index = std::int64_t;

struct Blas {
  void (*gemm)(const char*, const char*, const int*, const int*, const int*, const double*,
               const double*, const int*, const double*, const int*, const double*, double*,
               const int*);
  void (*gemv)(const char*, const int*, const int*, const double*, const double*, const int*,
               const double*, const int*, const double*, double*, const int*);
  void (*syrk)(const char*, const char*, const int*, const int*, const double*, const double*,
               const int*, const double*, double*, const int*);
  void (*trsm)(const char*, const char*, const char*, const char*, const int*, const int*,
               const double*, const double*, const int*, double*, const int*);
  void (*trsv)(const char*, const char*, const char*, const int*, const double*, const int*,
               double*, const int*);
  void (*potrf)(const char*, const int*, double*, const int*, int*);
};

inline Blas blas;  // filled when the module is imported

// c [m, n] = alpha op(a) op(b) + beta c, where `ops` has N or T for each of a and b.
inline void gemm(const char* ops, int m, int n, int k, double alpha, const double* a, int lda,
                 const double* b, int ldb, double beta, double* c, int ldc) {
  const int one = 1;
  if (n == 1 && ops[1] == 'N') {
    const bool plain = ops[0] == 'N';
    blas.gemv(ops, plain ? &m : &k, plain ? &k : &m, &alpha, a, &lda, b, &one, &beta, c, &one);
  } else {
    blas.gemm(ops, ops + 1, &m, &n, &k, &alpha, a, &lda, b, &ldb, &beta, c, &ldc);
  }
}

// b [m, n] = op(l)⁻¹ b, for a lower triangle l.
inline void substitute(const char* op, int m, int n, const double* l, int ldl, double* b, int ldb) {
  const int step = 1;
  const double one = 1;
  if (n == 1) {
    blas.trsv("L", op, "N", &m, l, &ldl, b, &step);
  } else {
    blas.trsm("L", "L", op, "N", &m, &n, &one, l, &ldl, b, &ldb);
  }
}

}  // namespace fosls

/* Products of float32 matrices that MLX holds. The files in this folder serve the mlx-lm runner. */
#pragma once
#include "../vector.h"

enum { ROW_MAJOR = 101, NO_TRANS = 111, TRANS = 112 }; /* CBLAS constants */

/* c (m, n) = alpha * a (m, k) * b (k, n), row-major. As in BLAS, a and b may be stored transposed. */
typedef struct {
  int trans_a, trans_b, m, n, k;
  float alpha;
  const float *a, *b;
  float *c;
  int lda, ldb, ldc;
} Product;

/* Compute a product on the calling thread, without the pool. */
void multiply(Product p);

KERNEL float sum_lanes(floats v) {
  UNROLLED for (int half = LANES / 2; half > 0; half /= 2) UNROLLED for (int i = 0; i < half; i++) v[i] += v[half + i];
  return v[0];
}

/* cblas_sgemm for MLX: OpenBLAS for large products, and a direct kernel for a few rows.
 *
 * OpenBLAS first repacks the whole weight matrix, which costs more than a decode step's arithmetic.
 */
#include "matmul.h"

#include "../pool.h"

enum { FEW_ROWS = 48, ROWS_AT_ONCE = 4, COLUMNS_AT_ONCE = 3, SERIAL_WORK = 1 << 16 };

static void (*blas_sgemm)(int, int, int, int, int, int, float, const float *, int, const float *,
                          int, float, float *, int);
static void (*blas_sgemv)(int, int, int, int, float, const float *, int, const float *, int, float,
                          float *, int);

EXPORT void use_blas(void *sgemm, void *sgemv) {
  blas_sgemm = sgemm;
  blas_sgemv = sgemv;
}

/* Compute the rows x columns tile of c at (i, j). */
KERNEL void tile(const Product *p, int i, int j, const int rows, const int columns) {
  const ptrdiff_t lda = p->lda, ldb = p->ldb;
  const float *a = p->a + i * lda, *b = p->b + j * ldb;
  floats sums[ROWS_AT_ONCE][COLUMNS_AT_ONCE] = {0};
  /* Each tile in a group of columns prefetches one column of the next group's weights.
   * With too few tiles to cover all its columns, they prefetch the last one as well. */
  const float *ahead = b + (COLUMNS_AT_ONCE + i / ROWS_AT_ONCE % COLUMNS_AT_ONCE) * ldb;
  const int few_tiles = p->m <= 2 * ROWS_AT_ONCE;
  for (int at = 0; at < p->k; at += LANES) {
    floats weights[COLUMNS_AT_ONCE];
    __builtin_prefetch(ahead + at);
    if (few_tiles) __builtin_prefetch(b + (2 * COLUMNS_AT_ONCE - 1) * ldb + at);
    UNROLLED for (int y = 0; y < columns; y++) {
      weights[y] = *(const floats *)(b + y * ldb + at);
    }
    UNROLLED for (int x = 0; x < rows; x++) {
      floats input = *(const floats *)(a + x * lda + at);
      UNROLLED for (int y = 0; y < columns; y++) sums[x][y] = multiply_add(input, weights[y], sums[x][y]);
    }
  }
  UNROLLED for (int x = 0; x < rows; x++) {
    UNROLLED for (int y = 0; y < columns; y++) {
      p->c[(ptrdiff_t)(i + x) * p->ldc + j + y] = p->alpha * sum_lanes(sums[x][y]);
    }
  }
}

KERNEL void column_group(const Product *p, int j, const int columns) {
  int i = 0;
  for (; i + ROWS_AT_ONCE <= p->m; i += ROWS_AT_ONCE) tile(p, i, j, ROWS_AT_ONCE, columns);
  if (p->m - i == 3) tile(p, i, j, 3, columns);
  if (p->m - i == 2) tile(p, i, j, 2, columns);
  if (p->m - i == 1) tile(p, i, j, 1, columns);
}

static int is_direct(const Product *p) {
  /* When k is short, summing each vector's lanes costs more than OpenBLAS's repacking does. */
  int limit = p->k >= 256 ? FEW_ROWS : ROWS_AT_ONCE;
  return p->trans_a == NO_TRANS && p->trans_b == TRANS && p->m <= limit && p->k % LANES == 0;
}

void multiply(Product p) {
  if (is_direct(&p)) {
    int j = 0;
    for (; j + COLUMNS_AT_ONCE <= p.n; j += COLUMNS_AT_ONCE) column_group(&p, j, COLUMNS_AT_ONCE);
    for (; j < p.n; j++) column_group(&p, j, 1);
  } else if (p.trans_a == NO_TRANS && p.trans_b == NO_TRANS && p.m <= ROWS_AT_ONCE && p.k > 0) {
    for (ptrdiff_t i = 0; i < p.m; i++)
      blas_sgemv(ROW_MAJOR, TRANS, p.k, p.n, p.alpha, p.b, p.ldb, p.a + i * p.lda, 1, 0,
                 p.c + i * p.ldc, 1);
  } else {
    blas_sgemm(ROW_MAJOR, p.trans_a, p.trans_b, p.m, p.n, p.k, p.alpha, p.a, p.lda, p.b, p.ldb, 0,
               p.c, p.ldc);
  }
}

typedef struct {
  Product whole;
  int width;
} Split;

static void multiply_columns(const void *job, int index, int thread) {
  const Split *split = job;
  Product p = split->whole;
  ptrdiff_t first = (ptrdiff_t)index * split->width;
  p.n = MIN(split->width, p.n - first);
  p.b += p.trans_b == TRANS ? first * p.ldb : first;
  p.c += first;
  multiply(p);
}

EXPORT void tuned_sgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha,
                        const float *a, int lda, const float *b, int ldb, float beta, float *c,
                        int ldc) {
  if (order != ROW_MAJOR || beta != 0) {
    blas_sgemm(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    return;
  }
  Product p = {trans_a, trans_b, m, n, k, alpha, a, b, c, lda, ldb, ldc};
  if ((int64_t)m * n * k < SERIAL_WORK) {
    multiply(p);
    return;
  }
  /* Many small parts keep the load even when a worker wakes late. OpenBLAS gets only one part
   * for each thread, because it repacks the matrix a for every part. */
  int parts = pool_size() * (is_direct(&p) ? 4 : 1);
  Split split = {p, CEIL_DIV(n, parts * 24) * 24};
  parallel_for(CEIL_DIV(n, split.width), multiply_columns, &split);
}

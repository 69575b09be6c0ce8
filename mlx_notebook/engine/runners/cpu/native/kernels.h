/* What the files of the tuned CPU path share. Only EXPORT names are visible to Python. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum { ROW_MAJOR = 101, NO_TRANS = 111, TRANS = 112 }; /* CBLAS constants */
enum { LANES = 8 };

/* The compiler maps these vectors to AVX2 or NEON. They need no more alignment than a float. */
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

static inline float sum_lanes(floats v) {
  return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

static inline floats choose(ints where, floats yes, floats no) {
  return (floats)((where & (ints)yes) | (~where & (ints)no));
}

/* e^x for x <= 0, as 2^n * e^r with a Taylor series for the small r. Below -80 it gives 0. */
static inline floats exp_lanes(floats x) {
  const float round_off = 12582912.0f; /* Adding 1.5 * 2^23 rounds to n, held in the low bits. */
  floats shifted = x * 1.44269504f + round_off, n = shifted - round_off;
  /* ln 2 is subtracted in two parts, so that the first product is exact. */
  floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  floats series = r * (1.f / 720) + 1.f / 120;
  series = ((((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
  floats power = (floats)(((ints)shifted << 23) + (127 << 23));
  return choose(x < -80.f, (floats){0}, series * power);
}

/* Run task(job, i) for each i below count, on the pool and the calling thread. */
void parallel_for(int count, void (*task)(const void *job, int index), const void *job);
int pool_size(void);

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

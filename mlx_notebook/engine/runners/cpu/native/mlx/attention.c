/* Scaled dot-product attention in blocks that stay in the processor's cache. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "../exponential.h"
#include "../pool.h"
#include "matmul.h"

enum { QUERY_BLOCK = 32 };

/* A (batch, head, position, feature) array. Strides count elements; features are adjacent. */
typedef struct {
  void *data;
  ptrdiff_t batch, head, position;
} View;

typedef struct {
  View queries, keys, values, mask, out; /* The mask holds bytes, and its data may be NULL. */
  /* length counts the queries' positions, and context the keys'. The queries are the last ones. */
  int batch, heads, kv_heads, length, context, key_size, value_size, causal;
  float scale;
  atomic_int out_of_memory;
} Attention;

#define AT(type, view, b, h, p) \
  ((type *)(view).data + (b) * (view).batch + (h) * (view).head + (p) * (view).position)

/* A softmax without its division, in place. The row is padded to whole vectors with -INFINITY.
 * Returns the factor that would make the row sum to 1. */
static float unscaled_softmax(float *row, int width) {
  floats *lanes = (floats *)row, highs = lanes[0], sums = {0};
  for (int i = 1; i < width / LANES; i++) highs = maximum(lanes[i], highs);
  float high = -3e38f;
  for (int i = 0; i < LANES; i++) high = highs[i] > high ? highs[i] : high;
  for (int i = 0; i < width / LANES; i++) sums += lanes[i] = exp_of_negative(lanes[i] - high);
  float sum = sum_lanes(sums);
  return sum == 0 ? 0 : 1 / sum;
}

/* Attend for one block of positions, in all the query heads that share one key head. */
static void attend_block(const void *job, int index, int thread) {
  Attention *a = (Attention *)job;
  int group = a->heads / a->kv_heads, kv_head = index % a->kv_heads;
  int b = index / a->kv_heads % a->batch, first = index / a->kv_heads / a->batch * QUERY_BLOCK;
  int count = MIN(QUERY_BLOCK, a->length - first), rows = group * count;
  int past = a->context - a->length, seen = a->causal ? past + first + count : a->context;
  int width = CEIL_DIV(seen, LANES) * LANES, dk = a->key_size, dv = a->value_size;

  /* One allocation holds scores (rows, width), queries (rows, dk), mixed values (rows, dv) and factors (rows). */
  float *scores = malloc(sizeof(float) * rows * ((size_t)width + dk + dv + 1));
  if (!scores) {
    a->out_of_memory = 1;
    return;
  }
  float *queries = scores + (size_t)rows * width, *mixed = queries + rows * dk, *factors = mixed + rows * dv;

  for (int r = 0; r < rows; r++)
    memcpy(queries + r * dk, AT(float, a->queries, b, kv_head * group + r / count, first + r % count),
           sizeof(float) * dk);
  multiply((Product){NO_TRANS, TRANS, rows, seen, dk, a->scale, queries,
                     AT(float, a->keys, b, kv_head, 0), scores, dk, a->keys.position, width});
  for (int r = 0; r < rows; r++) {
    float *row = scores + (size_t)r * width;
    int position = first + r % count;
    if (a->mask.data) {
      const char *visible = AT(char, a->mask, b, kv_head * group + r / count, position);
      for (int i = 0; i < seen; i++) row[i] = visible[i] ? row[i] : -INFINITY;
    }
    for (int i = a->causal ? past + position + 1 : seen; i < width; i++) row[i] = -INFINITY;
    factors[r] = unscaled_softmax(row, width);
  }
  multiply((Product){NO_TRANS, NO_TRANS, rows, dv, seen, 1, scores,
                     AT(float, a->values, b, kv_head, 0), mixed, width, a->values.position, dv});
  for (int r = 0; r < rows; r++) {
    float *out = AT(float, a->out, b, kv_head * group + r / count, first + r % count);
    for (int i = 0; i < dv; i++) out[i] = mixed[r * dv + i] * factors[r];
  }
  free(scores);
}

EXPORT void attend(Attention *a) {
  parallel_for(a->batch * a->kv_heads * CEIL_DIV(a->length, QUERY_BLOCK), attend_block, a);
}

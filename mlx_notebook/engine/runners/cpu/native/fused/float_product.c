/* Products with float32, float16 and bfloat16 weights, which are widened in registers. */
#include "products.h"

void lay_out_floats(const float *row, int inputs, char *laid_out, int place) {
  float *tile = (float *)laid_out + place * CHUNK;
  int first = 0;
  for (; first + CHUNK <= inputs; first += CHUNK, tile += TILE_ROWS * CHUNK)
    memcpy(tile, row + first, CHUNK * sizeof(float));
  if (first < inputs) {
    memset(tile, 0, CHUNK * sizeof(float));
    memcpy(tile, row + first, (inputs - first) * sizeof(float));
  }
}

KERNEL void multiply(const BlockProduct *product, int tile, Sums result, int rows, FloatType type) {
  enum { UNROLL = 4 };
  const int numbers_bytes = PANEL * float_bytes(type);
  const char *weights = product->panel, *end = weights + panel_bytes(product->matrix);
  Prefetch ahead = prefetch_of(product, tile);
  Sums sums;
  EACH_ROW(r, rows) EACH_VECTOR(v) sums[r][v] = splat(0);
  for (const float *chunk = (const float *)tile_of(product, tile); weights < end; chunk += TILE_ROWS * CHUNK) {
    _Pragma("GCC unroll 1") for (const float *inputs = chunk; inputs < chunk + CHUNK; inputs += UNROLL) {
      prefetch_for(UNROLL * numbers_bytes, &ahead);
      UNROLLED for (int i = 0; i < UNROLL; i++, weights += numbers_bytes)
        add_terms(sums, rows, inputs + i, weights, type);
    }
  }
  EACH_ROW(r, rows) EACH_VECTOR(v) result[r][v] = sums[r][v];
}

KERNEL void multiply_any_type(const BlockProduct *product, int tile, Sums result, int rows) {
  if (product->matrix->type == BFLOAT16) multiply(product, tile, result, rows, BFLOAT16);
  else if (product->matrix->type == FLOAT16) multiply(product, tile, result, rows, FLOAT16);
  else multiply(product, tile, result, rows, FLOAT32);
}

void float_product(const BlockProduct *product, Sums *results) {
#define MULTIPLY(rows) multiply_any_type(product, tile, results[tile], rows)
  for (int tile = 0; tile < tile_count(product); tile++)
    WITH_CONSTANT_ROWS(rows_in_tile(product, tile), TILE_ROWS, MULTIPLY)
}

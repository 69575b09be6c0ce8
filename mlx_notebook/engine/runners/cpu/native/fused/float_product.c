/* Products with float32, float16 and bfloat16 weights, which are widened in registers. */
#include "products.h"

void lay_out_floats(const float *row, int inputs, float *tile) {
  int first = 0;
  for (; first + CHUNK <= inputs; first += CHUNK, tile += TILE_ROWS * CHUNK)
    memcpy(tile, row + first, CHUNK * sizeof(float));
  if (first < inputs) {
    memset(tile, 0, CHUNK * sizeof(float));
    memcpy(tile, row + first, (inputs - first) * sizeof(float));
  }
}

KERNEL void multiply(const TileProduct *product, Sums result, int rows, FloatType type) {
  enum { UNROLL = 4 };
  const int numbers_bytes = PANEL * float_bytes(type);
  const char *weights = product->panel, *end = weights + panel_bytes(product->matrix);
  uintptr_t ahead = product->ahead;
  Sums sums;
  EACH_ROW(r, rows) EACH_VECTOR(v) sums[r][v] = splat(0);
  for (const float *chunk = product->inputs; weights < end; chunk += TILE_ROWS * CHUNK) {
    _Pragma("GCC unroll 1") for (const float *inputs = chunk; inputs < chunk + CHUNK; inputs += UNROLL) {
      ahead = prefetch_for(UNROLL * numbers_bytes, ahead, product->ahead_step);
      UNROLLED for (int i = 0; i < UNROLL; i++, weights += numbers_bytes)
        add_terms(sums, rows, inputs + i, weights, type);
    }
  }
  EACH_ROW(r, rows) EACH_VECTOR(v) result[r][v] = sums[r][v];
}

KERNEL void multiply_any_type(const TileProduct *product, Sums result, int rows) {
  if (product->matrix->type == BFLOAT16) multiply(product, result, rows, BFLOAT16);
  else if (product->matrix->type == FLOAT16) multiply(product, result, rows, FLOAT16);
  else multiply(product, result, rows, FLOAT32);
}

void float_product(const TileProduct *product, Sums result) {
#define MULTIPLY(rows) multiply_any_type(product, result, rows)
  WITH_CONSTANT_ROWS(product->rows, TILE_ROWS, MULTIPLY)
}

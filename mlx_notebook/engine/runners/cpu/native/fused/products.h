/* The products of one tile of rows with one panel, for float and for quantised weights. */
#pragma once
#include "tile.h"

/* How one row's inputs were rounded in one group. */
typedef struct {
  float step; /* what 1 stands for */
  float sum; /* of the rounded inputs, in their own units */
} Rounding;

typedef struct {
  const Matrix *matrix;
  const char *panel;
  int rows;
  /* (chunk, TILE_ROWS, CHUNK) floats, or (chunk, QUANTISED_TILE_ROWS, CHUNK) 16-bit integers */
  const void *inputs;
  const Rounding *roundings; /* (group, QUANTISED_TILE_ROWS), for quantised weights */
  /* For each cache line of weights that it reads, the product prefetches `ahead`, and moves it on by `ahead_step`. */
  uintptr_t ahead;
  size_t ahead_step;
} TileProduct;

/* Each writes the first `rows` rows of `result`. */
void float_product(const TileProduct *product, Sums result);
void quantised_product(const TileProduct *product, Sums result);

/* Lay out one row of (inputs) floats for the product. `tile` and `roundings` point at that row's first place. */
void lay_out_floats(const float *row, int inputs, float *tile);
void lay_out_rounded(const float *row, int inputs, int group_size, int16_t *tile, Rounding *roundings);

/* Do the prefetching that goes with reading `bytes` of weights, and return the new `ahead`. */
KERNEL uintptr_t prefetch_for(int bytes, uintptr_t ahead, size_t ahead_step) {
  UNROLLED for (int line = 0; line < bytes / CACHE_LINE; line++, ahead += ahead_step)
    __builtin_prefetch((const void *)ahead);
  return ahead;
}

/* The products of a block of rows with one panel, for float and for quantised weights. */
#pragma once
#include "tile.h"

/* How one row's inputs were rounded in one group. */
typedef struct {
  float step; /* what 1 stands for */
  float sum; /* of the rounded inputs, in their own units */
} Rounding;

/* A block is a few tiles of rows. A tile holds its inputs as (chunk, TILE_ROWS, CHUNK) floats. For quantised weights
 * those are 16-bit integers, and their roundings follow them as (group, TILE_ROWS). */
typedef struct {
  const Matrix *matrix;
  const char *panel;
  const char *tiles;
  int rows, tile_rows; /* in all, and in each tile but the last */
} BlockProduct;

static inline size_t tile_bytes(int inputs) { return padded(inputs) * TILE_ROWS * sizeof(float); }
static inline size_t roundings_offset(int inputs) { return padded(inputs) * TILE_ROWS * sizeof(int16_t); }

static inline int tile_count(const BlockProduct *product) { return CEIL_DIV(product->rows, product->tile_rows); }

static inline int rows_in_tile(const BlockProduct *product, int tile) {
  return MIN(product->tile_rows, product->rows - tile * product->tile_rows);
}

static inline const char *tile_of(const BlockProduct *product, int tile) {
  return product->tiles + tile * tile_bytes(product->matrix->inputs);
}

/* Each writes one Sums for each tile. */
void float_product(const BlockProduct *product, Sums *results);
void quantised_product(const BlockProduct *product, Sums *results);

/* The most rows that a tile of a quantised product should have, when there are this many in all. */
int quantised_tile_rows(int rows);

/* Lay out one row of (inputs) floats at a place in its tile. */
void lay_out_floats(const float *row, int inputs, char *tile, int place);
void lay_out_rounded(const float *row, int inputs, int group_size, char *tile, int place);

/* For each cache line of weights that it reads, a tile's product prefetches `next`, and moves that on by `step`. */
typedef struct {
  uintptr_t next;
  size_t step;
} Prefetch;

/* One tile is bound by memory, and prefetches a little ahead of what it reads. Several each prefetch a share of the
 * next panel, so that memory is read all the while that they compute. */
static inline Prefetch prefetch_of(const BlockProduct *product, int tile) {
  const size_t tiles = tile_count(product), bytes = panel_bytes(product->matrix);
  return (Prefetch){(uintptr_t)product->panel + (tiles == 1 ? 2048 : bytes + bytes * tile / tiles),
                    CEIL_DIV(CACHE_LINE, tiles)};
}

/* Do the prefetching that goes with reading `bytes` of weights. */
KERNEL void prefetch_for(int bytes, Prefetch *ahead) {
  UNROLLED for (int line = 0; line < bytes / CACHE_LINE; line++, ahead->next += ahead->step)
    __builtin_prefetch((const void *)ahead->next);
}

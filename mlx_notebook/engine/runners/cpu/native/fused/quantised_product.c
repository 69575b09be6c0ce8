/* Products with 8- and 4-bit weights.
 *
 * Each group of a row's inputs is rounded to 16-bit integers, and multiplied with the weights' levels as integers.
 * Those sums are exact, so their order does not matter. The groups are then added as floats, in order.
 */
#include "../exponential.h"
#include "products.h"

enum { LARGEST_INPUT = 32767, CHUNK_OF_TILE = QUANTISED_TILE_ROWS * CHUNK };

/* The largest magnitude among (count) floats. It compares their bits, so that a NaN wins and reaches the logits. */
static float largest_magnitude(const float *values, int count) {
  union { int32_t bits; float value; } largest = {0}, each;
  for (int i = 0; i < count; i++) {
    each.value = values[i];
    largest.bits = MAX(largest.bits, each.bits & 0x7fffffff);
  }
  return largest.value;
}

void lay_out_rounded(const float *row, int inputs, int group_size, int16_t *tile, Rounding *roundings) {
  for (const float *end = row + inputs; row < end; roundings += QUANTISED_TILE_ROWS) {
    float largest = largest_magnitude(row, group_size);
    /* Below this bound the factor would overflow, and the group adds nothing that a float sum could hold. */
    floats factor = splat(largest > 1e-30f ? LARGEST_INPUT / largest : 0);
    words sums = {0};
    for (int first = 0; first < group_size; first += CHUNK, row += CHUNK, tile += CHUNK_OF_TILE) {
      UNROLLED for (int i = 0; i < CHUNK; i += LANES) {
        words rounded = (words)multiply_add(load(row + i), factor, splat(ROUNDER)) - (words)splat(ROUNDER);
        *(halves *)(tile + i) = __builtin_convertvector(rounded, halves);
        sums += rounded;
      }
    }
    uint32_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    float step = largest / LARGEST_INPUT;
    *roundings = (Rounding){step, step * (int32_t)sum};
  }
}

typedef ints Dots[QUANTISED_TILE_ROWS][PANEL_VECTORS];

/* Add the terms of one word of levels for each output. Row r has its inputs for them at inputs[r * CHUNK]. */
KERNEL void add_word(Dots dots, int rows, const int16_t *inputs, const words *levels, int bits) {
  const uint32_t pair_mask = ((1u << bits) - 1) * 0x10001;
  const int pair_count = 16 / bits;
  UNROLLED for (int pair = 0; pair < pair_count; pair++) {
    words pairs[PANEL_VECTORS];
    EACH_VECTOR(v) pairs[v] = levels[v] >> pair * bits & pair_mask;
    EACH_ROW(r, rows) {
      int32_t input_pair;
      memcpy(&input_pair, inputs + r * CHUNK + 2 * pair, sizeof input_pair);
      EACH_VECTOR(v) dots[r][v] = add_pair_products(dots[r][v], pairs[v], input_pair);
    }
  }
}

/* Add a group's share to the result: scale * (levels . inputs) + offset * (sum of inputs). */
KERNEL void add_group(Sums result, Dots dots, int rows, const Rounding *roundings, const char *group, FloatType type) {
  EACH_VECTOR(v) {
    floats scale = widen(group, v, type), offset = widen(group + PANEL * float_bytes(type), v, type);
    EACH_ROW(r, rows) {
      floats dot = __builtin_convertvector(dots[r][v], floats) * roundings[r].step;
      result[r][v] = multiply_add(dot, scale, multiply_add(splat(roundings[r].sum), offset, result[r][v]));
    }
  }
}

KERNEL void multiply(const TileProduct *product, Sums result, int rows, int bits) {
  enum { WORD_BYTES = 4 * PANEL, INPUTS_AT_ONCE = 8 };
  const Matrix matrix = *product->matrix;
  const char *weights = product->panel, *end = weights + panel_bytes(&matrix);
  const int16_t *chunk = product->inputs;
  const size_t ahead_step = product->ahead_step;
  uintptr_t ahead = product->ahead;
  EACH_ROW(r, rows) EACH_VECTOR(v) result[r][v] = splat(0);
  for (const Rounding *roundings = product->roundings; weights < end; roundings += QUANTISED_TILE_ROWS) {
    const char *group = weights;
    weights += 2 * PANEL * float_bytes(matrix.type);
    ahead = prefetch_for(2 * PANEL * float_bytes(matrix.type), ahead, ahead_step);
    Dots dots;
    EACH_ROW(r, rows) EACH_VECTOR(v) dots[r][v] = (ints){0};
    for (int first = 0; first < matrix.group_size; first += CHUNK, chunk += CHUNK_OF_TILE) {
      _Pragma("GCC unroll 1") for (const int16_t *inputs = chunk; inputs < chunk + CHUNK; inputs += INPUTS_AT_ONCE) {
        UNROLLED for (int i = 0; i < INPUTS_AT_ONCE; i += 32 / bits, weights += WORD_BYTES) {
          ahead = prefetch_for(WORD_BYTES, ahead, ahead_step);
          add_word(dots, rows, inputs + i, (const words *)weights, bits);
        }
      }
    }
    add_group(result, dots, rows, roundings, group, matrix.type);
  }
}

void quantised_product(const TileProduct *product, Sums result) {
#define MULTIPLY(rows) \
  (product->matrix->bits == 4 ? multiply(product, result, rows, 4) : multiply(product, result, rows, 8))
  WITH_CONSTANT_ROWS(product->rows, QUANTISED_TILE_ROWS, MULTIPLY)
}

/* Products with 8- and 4-bit weights.
 *
 * Each group of a row's inputs is rounded to 16-bit integers, and multiplied with the weights' levels as integers.
 * Those sums are exact, so their order does not matter. The groups are then added as floats, in order.
 */
#include "../exponential.h"
#include "products.h"

enum { LARGEST_INPUT = 32767, CHUNK_OF_TILE = TILE_ROWS * CHUNK };

/* With at least this many rows, it pays to unpack a panel's levels once for all the tiles. */
enum { MANY_ROWS = 9 };
/* That is done in slices of this many inputs, which fill half of the first-level cache. */
enum { SLICE_INPUTS = 16384 / (PANEL * sizeof(int16_t)) };

/* The largest magnitude among (count) floats. It compares their bits, so that a NaN wins and reaches the logits. */
static float largest_magnitude(const float *values, int count) {
  union { int32_t bits; float value; } largest = {0}, each;
  for (int i = 0; i < count; i++) {
    each.value = values[i];
    largest.bits = MAX(largest.bits, each.bits & 0x7fffffff);
  }
  return largest.value;
}

void lay_out_rounded(const float *row, int inputs, int group_size, char *laid_out, int place) {
  int16_t *tile = (int16_t *)laid_out + place * CHUNK;
  Rounding *roundings = (Rounding *)(laid_out + roundings_offset(inputs)) + place;
  for (const float *end = row + inputs; row < end; roundings += TILE_ROWS) {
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

typedef ints Dots[TILE_ROWS][PANEL_VECTORS];
typedef words Pairs[PANEL_VECTORS]; /* each output's levels for two inputs */

KERNEL words pair_in(words levels, int pair, int bits) { return levels >> pair * bits & ((1u << bits) - 1) * 0x10001; }

/* Add the terms of two inputs, which row r has at inputs[r * CHUNK]. */
KERNEL void add_pairs(Dots dots, int rows, const int16_t *inputs, const words *pairs) {
  words levels[PANEL_VECTORS];
  EACH_VECTOR(v) levels[v] = pairs[v];
  EACH_ROW(r, rows) {
    int32_t input_pair;
    memcpy(&input_pair, inputs + r * CHUNK, sizeof input_pair);
    EACH_VECTOR(v) dots[r][v] = add_pair_products(dots[r][v], levels[v], input_pair);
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

static const Rounding *roundings_of(const BlockProduct *product, int tile) {
  return (const Rounding *)(tile_of(product, tile) + roundings_offset(product->matrix->inputs));
}

/* One tile's whole product, for which the levels are unpacked in registers. */
KERNEL void multiply_packed(const BlockProduct *product, int tile, Sums result, int rows, int bits) {
  enum { INPUTS_AT_ONCE = 8 };
  const Matrix matrix = *product->matrix;
  const char *weights = product->panel, *end = weights + panel_bytes(&matrix);
  const int16_t *chunk = (const int16_t *)tile_of(product, tile);
  Prefetch ahead = prefetch_of(product, tile);
  for (const Rounding *roundings = roundings_of(product, tile); weights < end; roundings += TILE_ROWS) {
    const char *group = weights;
    weights += 2 * PANEL * float_bytes(matrix.type);
    prefetch_for(2 * PANEL * float_bytes(matrix.type), &ahead);
    Dots dots;
    EACH_ROW(r, rows) EACH_VECTOR(v) dots[r][v] = (ints){0};
    for (int first = 0; first < matrix.group_size; first += CHUNK, chunk += CHUNK_OF_TILE) {
      _Pragma("GCC unroll 1") for (const int16_t *inputs = chunk; inputs < chunk + CHUNK; inputs += INPUTS_AT_ONCE) {
        UNROLLED for (int i = 0; i < INPUTS_AT_ONCE; i += 32 / bits, weights += sizeof(Pairs)) {
          prefetch_for(sizeof(Pairs), &ahead);
          UNROLLED for (int pair = 0; pair < 16 / bits; pair++) {
            Pairs pairs;
            EACH_VECTOR(v) pairs[v] = pair_in(((const words *)weights)[v], pair, bits);
            add_pairs(dots, rows, inputs + i + 2 * pair, pairs);
          }
        }
      }
    }
    add_group(result, dots, rows, roundings, group, matrix.type);
  }
}

/* Some consecutive groups of a panel, unpacked. */
typedef struct {
  _Alignas(CACHE_LINE) Pairs pairs[SLICE_INPUTS / 2];
  floats numbers[SLICE_INPUTS / CHUNK][2][PANEL_VECTORS]; /* each group's scales, and its offsets */
  int first_group, groups;
} Slice;

KERNEL void unpack(const BlockProduct *product, Slice *slice, int bits) {
  const Matrix matrix = *product->matrix;
  const size_t numbers_bytes = PANEL * float_bytes(matrix.type);
  Pairs *pairs = slice->pairs;
  for (int group = 0; group < slice->groups; group++) {
    const char *packed = product->panel + (slice->first_group + group) * group_bytes(&matrix);
    for (int side = 0; side < 2; side++, packed += numbers_bytes)
      EACH_VECTOR(v) slice->numbers[group][side][v] = widen(packed, v, matrix.type);
    for (int i = 0; i < matrix.group_size; i += 32 / bits, packed += sizeof(Pairs), pairs += 16 / bits) {
      EACH_VECTOR(v) {
        const words levels = ((const words *)packed)[v];
        UNROLLED for (int pair = 0; pair < 16 / bits; pair++) pairs[pair][v] = pair_in(levels, pair, bits);
      }
    }
  }
}

/* Add a slice's share to one tile's result. */
KERNEL void multiply_unpacked(const BlockProduct *product, int tile, const Slice *slice, Sums result, int rows) {
  const int group_size = product->matrix->group_size;
  const int16_t *chunk = (const int16_t *)tile_of(product, tile) + slice->first_group * group_size * TILE_ROWS;
  const Rounding *roundings = roundings_of(product, tile) + slice->first_group * TILE_ROWS;
  const Pairs *pairs = slice->pairs;
  for (int group = 0; group < slice->groups; group++, roundings += TILE_ROWS) {
    Dots dots;
    EACH_ROW(r, rows) EACH_VECTOR(v) dots[r][v] = (ints){0};
    for (int first = 0; first < group_size; first += CHUNK, chunk += CHUNK_OF_TILE)
      _Pragma("GCC unroll 4") for (int i = 0; i < CHUNK; i += 2) add_pairs(dots, rows, chunk + i, *pairs++);
    add_group(result, dots, rows, roundings, (const char *)slice->numbers[group], FLOAT32);
  }
}

static void multiply_in_slices(const BlockProduct *product, Sums *results) {
  const Matrix *matrix = product->matrix;
  const int groups = matrix->inputs / matrix->group_size, tiles = tile_count(product);
  const int most = even_part(groups, SLICE_INPUTS / matrix->group_size);
  Slice slice;
  for (slice.first_group = 0; slice.first_group < groups; slice.first_group += most) {
    slice.groups = MIN(most, groups - slice.first_group);
    if (matrix->bits == 4) unpack(product, &slice, 4);
    else unpack(product, &slice, 8);
    /* The next slice, which may begin the next panel, is read from memory while the tiles compute. */
    Prefetch ahead = {(uintptr_t)product->panel + (slice.first_group + slice.groups) * group_bytes(matrix), CACHE_LINE};
    const int lines = CEIL_DIV(most * group_bytes(matrix), (size_t)tiles * CACHE_LINE);
    for (int tile = 0; tile < tiles; tile++) {
      for (int line = 0; line < lines; line++) prefetch_for(CACHE_LINE, &ahead);
#define MULTIPLY_UNPACKED(rows) multiply_unpacked(product, tile, &slice, results[tile], rows)
      WITH_CONSTANT_ROWS(rows_in_tile(product, tile), TILE_ROWS, MULTIPLY_UNPACKED)
    }
  }
}

int quantised_tile_rows(int rows) { return rows >= MANY_ROWS ? TILE_ROWS : QUANTISED_TILE_ROWS; }

void quantised_product(const BlockProduct *product, Sums *results) {
  for (int tile = 0; tile < tile_count(product); tile++)
    for (int r = 0; r < rows_in_tile(product, tile); r++) EACH_VECTOR(v) results[tile][r][v] = splat(0);
  if (product->rows >= MANY_ROWS || product->tile_rows > QUANTISED_TILE_ROWS) {
    multiply_in_slices(product, results);
    return;
  }
#define MULTIPLY(rows)                                                                 \
  (product->matrix->bits == 4 ? multiply_packed(product, tile, results[tile], rows, 4) \
                              : multiply_packed(product, tile, results[tile], rows, 8))
  for (int tile = 0; tile < tile_count(product); tile++)
    WITH_CONSTANT_ROWS(rows_in_tile(product, tile), QUANTISED_TILE_ROWS, MULTIPLY)
}

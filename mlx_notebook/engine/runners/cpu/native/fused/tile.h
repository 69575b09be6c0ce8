/* The innermost step of every product: a few rows of inputs times one panel, summed in registers. */
#pragma once
#include "matrix.h"

typedef floats Sums[TILE_ROWS][PANEL_VECTORS];

#define EACH_ROW(row, rows) UNROLLED for (int row = 0; row < (rows); row++)
#define EACH_VECTOR(vector) UNROLLED for (int vector = 0; vector < PANEL_VECTORS; vector++)

/* Run CALL(n), with the constant n that equals `rows`. The cases above `most` compile to nothing. */
#define WITH_CONSTANT_ROWS(rows, most, CALL)                                                      \
  switch (rows) {                                                                                 \
    ROWS_CASE(1, most, CALL) ROWS_CASE(2, most, CALL) ROWS_CASE(3, most, CALL)                    \
    ROWS_CASE(4, most, CALL) ROWS_CASE(5, most, CALL) ROWS_CASE(6, most, CALL)                    \
    ROWS_CASE(7, most, CALL) ROWS_CASE(8, most, CALL) ROWS_CASE(9, most, CALL)                    \
    ROWS_CASE(10, most, CALL) ROWS_CASE(11, most, CALL) ROWS_CASE(12, most, CALL)                 \
  }
#define ROWS_CASE(n, most, CALL) case n: if (n <= (most)) CALL(MIN(n, most)); break;
_Static_assert(TILE_ROWS <= 12 && QUANTISED_TILE_ROWS <= TILE_ROWS, "WITH_CONSTANT_ROWS needs more cases");

/* The size of each part when `count` things are cut as evenly as may be into parts of at most `most`. */
static inline int even_part(int count, int most) { return CEIL_DIV(count, CEIL_DIV(count, most)); }

/* Add one input's terms to the sums. Row r has that input at inputs[r * CHUNK], and `numbers` has its PANEL weights.
 * Callers take the inputs in order, so each sum is one chain of fused multiply-adds, whatever else is in the tile. */
KERNEL void add_terms(Sums sums, int rows, const float *inputs, const char *numbers, FloatType type) {
  floats weights[PANEL_VECTORS];
  EACH_VECTOR(v) weights[v] = widen(numbers, v, type);
  EACH_ROW(r, rows) {
    floats input = splat(inputs[r * CHUNK]);
    EACH_VECTOR(v) sums[r][v] = multiply_add(input, weights[v], sums[r][v]);
  }
}

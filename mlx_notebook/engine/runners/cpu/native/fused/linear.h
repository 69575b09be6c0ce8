/* Linear layers, on all the pool's threads. */
#pragma once
#include "matrix.h"

typedef struct {
  const Matrix *matrix;
  float *output; /* (rows, padded(matrix->outputs)) */
  float scale; /* It multiplies the result. */
  bool adds; /* whether the result is added to `output`, as to a residual stream, and does not replace it */
} Projection;

/* Run `count` projections of one input, which is (rows, padded(inputs)). */
void project(const Projection *projections, int count, const float *input, int rows, void *scratch);

/* The scratch that a projection by this matrix needs. */
size_t projection_scratch_bytes(const Matrix *matrix, int rows);

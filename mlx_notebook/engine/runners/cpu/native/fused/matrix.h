/* A weight matrix, in the precision in which it was stored and in the order in which the kernels read it.
 *
 * Its outputs are cut into panels of PANEL. A panel holds every input's weights for those outputs, so a vector runs
 * across outputs and never along a sum. That is why the width of a vector cannot change a result.
 *
 * A float panel is (input, PANEL) numbers.
 * A quantised panel is, for each group of inputs: PANEL scales, PANEL offsets, and (word, PANEL) words of levels.
 * A weight is level * scale + offset. A word holds consecutive inputs of one output, the even ones in its low half and
 * the odd ones in its high half, so that one shift and one mask give a pair for add_pair_products.
 */
#pragma once
#include "../vector.h"

enum { PANEL = PANEL_VECTORS * LANES };

/* Inputs are read CHUNK at a time. Both sides of a matrix are padded with zeros to a multiple of it. */
enum { CHUNK = 32 };
_Static_assert(CHUNK % PANEL == 0, "a padded row must be whole panels");

/* The number of floats from one row of activations to the next. */
static inline size_t padded(int size) { return ROUND_UP((size_t)size, CHUNK); }

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } FloatType;

typedef struct Adapter Adapter;

/* It and Adapter must match fused/structs.py. */
typedef struct {
  int outputs, inputs;
  FloatType type; /* of the weights, or of the scales and offsets if it is quantised */
  int bits, group_size; /* both 0 unless it is quantised */
  char *panels;
  const float *bias; /* (padded(outputs)), or NULL */
  const Adapter *adapter; /* or NULL */
} Matrix;

/* A LoRA adapter adds scale * up(down(input)) to a matrix's result, so the matrix itself stays as it was stored. */
struct Adapter {
  Matrix down, up;
  float scale;
};

KERNEL size_t float_bytes(FloatType type) { return type == FLOAT32 ? 4 : 2; }

static inline size_t group_bytes(const Matrix *matrix) {
  return PANEL * (2 * float_bytes(matrix->type) + matrix->group_size * matrix->bits / 8);
}

static inline size_t panel_bytes(const Matrix *matrix) {
  if (matrix->bits) return matrix->inputs / matrix->group_size * group_bytes(matrix);
  return padded(matrix->inputs) * PANEL * float_bytes(matrix->type);
}

/* Where among PANEL numbers an output's is kept. A bfloat16 is the high half of a float, so two vectors of them share
 * one vector of words, from which a shift and a mask widen them. */
static inline int slot_of(int output, FloatType type) {
  if (type != BFLOAT16) return output;
  int vector = output / LANES;
  return (vector / 2 * LANES + output % LANES) * 2 + vector % 2;
}

/* One vector of the PANEL numbers at `numbers`, as floats. */
KERNEL floats widen(const char *numbers, int vector, FloatType type) {
  if (type == FLOAT32) return ((const floats *)numbers)[vector];
  if (type == FLOAT16) return widen_halves(((const halves *)numbers)[vector]);
  words both = ((const words *)numbers)[vector / 2];
  return vector % 2 ? (floats)(both & 0xffff0000u) : (floats)(both << 16);
}

/* The size of its panels, or 0 if the kernels do not have its format. */
size_t matrix_bytes(const Matrix *matrix);

/* Write one output's weights, which for a table of embeddings are a token's embedding, to (inputs) floats. */
void unpack_row(const Matrix *matrix, int output, float *row);

/* Moving weights between a checkpoint's rows and a matrix's panels. No value changes on the way. */
#include "matrix.h"

#include "../pool.h"

/* A group's integer sum must fit 31 bits: 128 inputs of 15 bits times levels of 8. */
enum { MAX_GROUP_SIZE = 128 };

EXPORT size_t matrix_bytes(const Matrix *matrix) {
  int group_size = matrix->group_size;
  if (matrix->outputs <= 0 || matrix->inputs <= 0 || matrix->type > BFLOAT16) return 0;
  if (matrix->bits || group_size) {
    if (matrix->bits != 4 && matrix->bits != 8) return 0;
    if (group_size <= 0 || group_size > MAX_GROUP_SIZE || group_size % CHUNK || matrix->inputs % group_size) return 0;
  }
  return padded(matrix->outputs) / PANEL * panel_bytes(matrix);
}

/* The bit at which a panel's word keeps its `index`th level. */
static inline int shift_of(int index, int bits) { return index / 2 * bits + index % 2 * 16; }

/* A checkpoint's word, whose levels are in order from the lowest bit, as a panel keeps it. */
KERNEL uint32_t pair_levels(uint32_t word, int bits) {
  const int count = 32 / bits;
  uint32_t paired = 0;
  UNROLLED for (int i = 0; i < count; i++) paired |= (word >> i * bits & ((1u << bits) - 1)) << shift_of(i, bits);
  return paired;
}

static inline void copy_number(char *to, size_t to_index, const char *from, size_t from_index, FloatType type) {
  if (type == FLOAT32) memcpy(to + 4 * to_index, from + 4 * from_index, 4);
  else memcpy(to + 2 * to_index, from + 2 * from_index, 2);
}

typedef struct {
  Matrix matrix;
  const char *weights; /* (outputs, inputs) numbers, or levels packed into words */
  const char *scales, *offsets; /* (outputs, inputs / group_size), if it is quantised */
} StoredMatrix;

static void pack_float_row(const StoredMatrix *from, size_t output, char *panel) {
  const Matrix matrix = from->matrix;
  int slot = slot_of(output % PANEL, matrix.type);
  for (size_t i = 0; i < (size_t)matrix.inputs; i++)
    copy_number(panel, i * PANEL + slot, from->weights, output * matrix.inputs + i, matrix.type);
}

static void pack_quantised_row(const StoredMatrix *from, size_t output, char *panel) {
  const Matrix matrix = from->matrix;
  int slot = slot_of(output % PANEL, matrix.type), word_count = matrix.group_size * matrix.bits / 32;
  size_t groups = matrix.inputs / matrix.group_size;
  for (size_t group = output * groups; group < (output + 1) * groups; group++, panel += group_bytes(&matrix)) {
    copy_number(panel, slot, from->scales, group, matrix.type);
    copy_number(panel, PANEL + slot, from->offsets, group, matrix.type);
    const uint32_t *stored = (const uint32_t *)from->weights + group * word_count;
    uint32_t *levels = (uint32_t *)(panel + 2 * PANEL * float_bytes(matrix.type)) + output % PANEL;
    for (int i = 0; i < word_count; i++)
      levels[i * PANEL] = matrix.bits == 4 ? pair_levels(stored[i], 4) : pair_levels(stored[i], 8);
  }
}

static void pack_panel(const void *job, int index, int thread) {
  const StoredMatrix *from = job;
  const Matrix *matrix = &from->matrix;
  char *panel = matrix->panels + index * panel_bytes(matrix);
  memset(panel, 0, panel_bytes(matrix));
  for (int output = index * PANEL; output < MIN((index + 1) * PANEL, matrix->outputs); output++)
    (matrix->bits ? pack_quantised_row : pack_float_row)(from, output, panel);
}

/* Fill the matrix's panels, which have room for matrix_bytes(). `scale_bytes` is the size of `scales`, and of
 * `offsets`. Returns false, having read nothing, if a size is not what the matrix's shape and format call for. */
EXPORT bool pack_matrix(const Matrix *matrix, const char *weights, size_t weight_bytes, const char *scales,
                        const char *offsets, size_t scale_bytes) {
  if (!matrix_bytes(matrix)) return false;
  size_t count = (size_t)matrix->outputs * matrix->inputs, number = float_bytes(matrix->type);
  if (weight_bytes != (matrix->bits ? count * matrix->bits / 8 : count * number)) return false;
  if (scale_bytes != (matrix->bits ? count / matrix->group_size * number : 0)) return false;
  parallel_for(padded(matrix->outputs) / PANEL, pack_panel, &(StoredMatrix){*matrix, weights, scales, offsets});
  return true;
}

static inline float number_of(const char *numbers, int output, FloatType type) {
  return widen(numbers, output / LANES, type)[output % LANES];
}

void unpack_row(const Matrix *matrix, int output, float *row) {
  const char *panel = matrix->panels + output / PANEL * panel_bytes(matrix);
  const size_t numbers_bytes = PANEL * float_bytes(matrix->type);
  output %= PANEL;
  if (!matrix->bits) {
    for (int i = 0; i < matrix->inputs; i++) row[i] = number_of(panel + i * numbers_bytes, output, matrix->type);
    return;
  }
  const int bits = matrix->bits, per_word = 32 / bits;
  for (int first = 0; first < matrix->inputs; first += matrix->group_size, panel += group_bytes(matrix)) {
    float scale = number_of(panel, output, matrix->type);
    float offset = number_of(panel + numbers_bytes, output, matrix->type);
    const uint32_t *levels = (const uint32_t *)(panel + 2 * numbers_bytes) + output;
    for (int i = 0; i < matrix->group_size; i++) {
      uint32_t level = levels[i / per_word * PANEL] >> shift_of(i % per_word, bits) & ((1u << bits) - 1);
      row[first + i] = level * scale + offset;
    }
  }
}

#include "pointwise.h"

#include <math.h>

#include "../exponential.h"

/* The sum runs in CHUNK chains whatever the width of a vector, and the chains are added in one order. */
static float sum_of_squares(const float *values, int size) {
  float chains[CHUNK] = {0};
  int first = 0;
  for (; first + CHUNK <= size; first += CHUNK) {
    UNROLLED for (int i = 0; i < CHUNK; i += LANES) {
      floats value = load(values + first + i);
      store(chains + i, multiply_add(value, value, load(chains + i)));
    }
  }
  for (int i = 0; first + i < size; i++) chains[i] += values[first + i] * values[first + i];
  for (int half = CHUNK / 2; half > 0; half /= 2)
    for (int i = 0; i < half; i++) chains[i] += chains[half + i];
  return chains[0];
}

void rms_norm(const float *input, const float *weights, int size, float epsilon, float *output) {
  float scale = 1 / sqrtf(sum_of_squares(input, size) / size + epsilon);
  for (int i = 0; i < size; i++) output[i] = input[i] * scale * weights[i];
}

void swiglu(float *gate, const float *up, int size) {
  for (int i = 0; i < size; i += LANES) store(gate + i, load(gate + i) * sigmoid_of(load(gate + i)) * load(up + i));
}

void rope_rotation(const Model *model, int position, float *rotation) {
  const int pairs = model->head_size / 2;
  for (int i = 0; i < pairs; i++) {
    /* The angle is a float, as in MLX. Its cosine is taken in double precision, so that the last bit in which maths
     * libraries differ is rounded away. */
    float angle = position * model->rope.frequencies[i];
    rotation[i] = cos(angle) * model->rope.gain;
    rotation[pairs + i] = sin(angle) * model->rope.gain;
  }
}

KERNEL void rotate(float *firsts, float *seconds, int stride, const float *rotation, int pairs) {
  for (int i = 0; i < pairs; i++) {
    float first = firsts[i * stride], second = seconds[i * stride], cosine = rotation[i], sine = rotation[pairs + i];
    /* The fusing is written out, since GCC would otherwise fuse this pattern for some instruction sets only. */
    firsts[i * stride] = fmaf(first, cosine, -(second * sine));
    seconds[i * stride] = fmaf(first, sine, second * cosine);
  }
}

void apply_rope(const Model *model, const float *rotation, float *head) {
  const int pairs = model->head_size / 2;
  if (model->rope.interleaved) rotate(head, head + 1, 2, rotation, pairs);
  else rotate(head, head + pairs, 1, rotation, pairs);
}

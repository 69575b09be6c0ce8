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

void set_length(float *values, int size, float length) {
  float scale = length / sqrtf(sum_of_squares(values, size) + 1e-6f);
  for (int i = 0; i < size; i++) values[i] *= scale;
}

void swiglu(const float *gate, const float *up, int size, float *output) {
  for (int i = 0; i < size; i += LANES) store(output + i, load(gate + i) * sigmoid_of(load(gate + i)) * load(up + i));
}

/* This is the GELU's tanh form, since (1 + tanh(u)) / 2 is sigmoid(2u). */
void geglu(const float *gate, const float *up, int size, float *output) {
  for (int i = 0; i < size; i += LANES) {
    floats x = load(gate + i), twice_u = (x + 0.044715f * x * x * x) * 1.59576912f;
    store(output + i, x * sigmoid_of(twice_u) * load(up + i));
  }
}

void sigmoid_gate(const float *gate, float *values, int size) {
  for (int i = 0; i < size; i += LANES) store(values + i, load(values + i) * sigmoid_of(load(gate + i)));
}

void rope_rotation(const Rope *rope, const Token *token, float *rotation) {
  const int pairs = rope->pairs;
  for (int i = 0; i < pairs; i++) {
    /* The angle is a float, as in MLX. Its cosine is taken in double precision, so that the last bit in which maths
     * libraries differ is rounded away. */
    const int position = token->image.rope_positions ? token->image.rope_positions[i] : token->position;
    float angle = position * rope->frequencies[i];
    rotation[i] = cos(angle) * rope->gain;
    rotation[pairs + i] = sin(angle) * rope->gain;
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

void apply_rope(const Rope *rope, const float *rotation, float *head) {
  if (rope->interleaved) rotate(head, head + 1, 2, rotation, rope->pairs);
  else rotate(head, head + rope->pairs, 1, rotation, rope->pairs);
}

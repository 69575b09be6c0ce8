/* The sigmoid, eight values at a time. MLX's own makes several library calls for each value. */
#include <string.h>

#include "kernels.h"

/* It uses e^-|x|, which cannot overflow. */
static inline floats sigmoid_lanes(floats x) {
  floats small = exp_lanes(choose(x < 0.f, x, -x));
  return choose(x < 0.f, small, (floats){0} + 1) / (small + 1);
}

EXPORT void sigmoid(const float *in, float *out, size_t count) {
  size_t i = 0;
  for (; i + LANES <= count; i += LANES)
    *(floats *)(out + i) = sigmoid_lanes(*(const floats *)(in + i));
  floats rest = {0};
  memcpy(&rest, in + i, sizeof(float) * (count - i));
  rest = sigmoid_lanes(rest);
  memcpy(out + i, &rest, sizeof(float) * (count - i));
}

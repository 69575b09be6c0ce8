/* The sigmoid, a vector at a time. MLX's own makes several library calls for each value. */
#include "../exponential.h"

EXPORT void sigmoid(const float *in, float *out, size_t count) {
  size_t i = 0;
  for (; i + LANES <= count; i += LANES) store(out + i, sigmoid_of(load(in + i)));
  floats rest = {0};
  memcpy(&rest, in + i, sizeof(float) * (count - i));
  rest = sigmoid_of(rest);
  memcpy(out + i, &rest, sizeof(float) * (count - i));
}

/* The steps of a layer that read only one token's own activations. */
#pragma once
#include "model.h"

/* output = input / its root mean square * weights. Each is (size), and `output` may be `input`. */
void rms_norm(const float *input, const float *weights, int size, float epsilon, float *output);

/* gate = silu(gate) * up. Both are (padded(size)). */
void swiglu(float *gate, const float *up, int size);

/* Write a position's rotation: (head_size / 2) cosines, and then as many sines. */
void rope_rotation(const Model *model, int position, float *rotation);

/* Turn one head's (head_size) features. */
void apply_rope(const Model *model, const float *rotation, float *head);

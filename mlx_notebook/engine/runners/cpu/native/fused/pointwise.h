/* The steps of a layer that read only one token's own activations. */
#pragma once
#include "model.h"

/* output = input / its root mean square * weights. Each is (size), and `output` may be `input`. */
void rms_norm(const float *input, const float *weights, int size, float epsilon, float *output);

/* Scale (size) values to about this Euclidean length. Values that are all zero stay so. */
void set_length(float *values, int size, float length);

/* output = silu(gate) * up, and output = gelu(gate) * up. Each is (padded(size)), and `output` may be `up`. */
void swiglu(const float *gate, const float *up, int size, float *output);
void geglu(const float *gate, const float *up, int size, float *output);

/* values *= sigmoid(gate). Both are (padded(size)). */
void sigmoid_gate(const float *gate, float *values, int size);

/* Write a position's rotation: a cosine for each pair, and then as many sines. */
void rope_rotation(const Rope *rope, const Token *token, float *rotation);

/* Turn one head's features. */
void apply_rope(const Rope *rope, const float *rotation, float *head);

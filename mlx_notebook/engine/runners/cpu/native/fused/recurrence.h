/* The sublayers that keep a state of a fixed size in place of keys and values. Each fills the pass's `mixed`. */
#pragma once
#include "pass.h"

/* LFM2's: a convolution between two gates. */
void run_short_convolution(const Pass *pass);

/* Qwen3.5's: a convolution, and then the gated delta rule of Yang et al., arXiv:2412.06464. */
void run_delta_net(const Pass *pass);

/* Its part of a row's state: the convolution's earlier inputs as (taps - 1, padded(channels)), and then a delta net's
 * memory as (value head, chunk of a value, key_size, CHUNK). */
size_t state_floats_of(const Sublayer *sublayer);

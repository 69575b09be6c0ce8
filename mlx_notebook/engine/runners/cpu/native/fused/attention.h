/* Causal attention over pages of keys and values, on all the pool's threads. */
#pragma once
#include "model.h"

typedef struct {
  const Model *model;
  int layer; /* among the attention sublayers */
  int window; /* as in AttentionSettings */
  int token_count;
  int longest; /* No token's position is as great. */
  const Token *tokens; /* Their own keys and values are already in their pages. */
  const float *queries; /* (token_count, padded(heads * head_size)) */
  float *output; /* the same shape */
  void *scratch;
} Attention;

void attend_to_pages(const Attention *attention);

size_t attention_scratch_bytes(const Model *model, int token_count, int longest);

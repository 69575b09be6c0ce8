/* A llama-shaped decoder, and where a token's keys and values are. The structs must match fused/structs.py. */
#pragma once
#include "matrix.h"

typedef struct {
  Matrix query, key, value, output, gate, up, down;
  const float *attention_norm, *mlp_norm; /* (width) */
  const float *query_norm, *key_norm; /* (head_size), or NULL */
  int has_rope;
} Layer;

/* At position p, the pair of features i turns by the angle p * frequencies[i], and is multiplied by `gain`. */
typedef struct {
  const float *frequencies; /* (head_size / 2) */
  float gain;
  int interleaved; /* whether a pair is features 2i and 2i + 1, and not i and i + head_size / 2 */
} Rope;

typedef struct {
  int layer_count, width, mlp_width, heads, kv_heads, head_size;
  float norm_epsilon, attention_scale;
  Rope rope;
  Matrix embeddings, logits; /* Both are (vocabulary, width), and they may share their panels. */
  const float *final_norm; /* (width) */
  const Layer *layers;
} Model;

/* A page holds the keys and values of this many tokens. For each layer and each KV head it has the values as
 * (PAGE_TOKENS, head_size), and then the keys as (head_size, PAGE_TOKENS). The values come first so that a vector which
 * runs past their end still reads inside the page. */
enum { PAGE_TOKENS = CHUNK };

typedef struct {
  float *const *pages; /* its row's pages, in order */
  int position;
} Token;

static inline size_t page_floats(const Model *model) {
  return (size_t)model->layer_count * model->kv_heads * 2 * PAGE_TOKENS * model->head_size;
}

static inline float *values_in(float *page, const Model *model, int layer, int kv_head) {
  return page + ((size_t)layer * model->kv_heads + kv_head) * 2 * PAGE_TOKENS * model->head_size;
}

static inline float *keys_in(float *page, const Model *model, int layer, int kv_head) {
  return values_in(page, model, layer, kv_head) + PAGE_TOKENS * model->head_size;
}

/* A decoder as data, and where a row's past is kept. The structs must match fused/structs.py. */
#pragma once
#include "matrix.h"

/* What a sublayer does between its input matrices and its output matrix. Each comment names the inputs, in order. */
typedef enum {
  ATTENTION, /* queries, keys, values, and perhaps a gate on the result */
  SHORT_CONVOLUTION, /* a gate on the values, a gate on the result, values */
  DELTA_NET, /* queries, keys and values in one; a gate on the result; each head's strength of writing; its time step */
  SILU_MLP, /* gate, up */
  GELU_MLP, /* gate, up */
} Kind;

enum { MAX_INPUTS = 4, NO_ROPE = -1 };

typedef struct {
  const float *query_norm, *key_norm; /* (head_size), or NULL */
  int rope; /* which of the model's it has, or NO_ROPE */
  int window; /* how many of the latest tokens a token sees, itself included, or 0 for all */
} AttentionSettings;

/* Each channel is a weighted sum of its own last `taps` inputs. */
typedef struct {
  int channels, taps;
  const float *weights; /* (taps, padded(channels)), with the oldest input's first */
  const float *bias; /* (padded(channels)) */
} Convolution;

typedef struct {
  int key_heads, value_heads, key_size, value_size;
  const float *log_decay_rates, *step_biases; /* (value_heads) */
  const float *norm; /* (value_size) */
} DeltaNet;

/* It adds norm_after(output(kind(inputs(norm_before(x))))) to the residual stream x. */
typedef struct {
  Kind kind;
  int input_count;
  Matrix inputs[MAX_INPUTS], output;
  const float *norm_before, *norm_after; /* (width). The second may be NULL. */
  AttentionSettings attention;
  Convolution convolution; /* of a short convolution or a delta net */
  DeltaNet delta_net;
} Sublayer;

/* At position p, the pair of features i turns by the angle p * frequencies[i], and is multiplied by `gain`. */
typedef struct {
  const float *frequencies; /* (pairs) */
  int pairs; /* A head's features after these pairs do not turn. */
  float gain;
  int interleaved; /* whether a pair is features 2i and 2i + 1, and not i and i + pairs */
} Rope;

typedef struct {
  int sublayer_count, attention_count, rope_count, width, heads, kv_heads, head_size;
  float norm_epsilon, attention_scale;
  float embedding_scale, sublayer_scale, logit_scale; /* Each multiplies the result of what it names. */
  Matrix embeddings, logits; /* Both are (vocabulary, width), and they may share their panels. */
  const float *final_norm; /* (width) */
  const Rope *ropes;
  const Sublayer *sublayers;
} Model;

/* A page holds the keys and values of this many tokens. For each attention sublayer and each KV head it has the values
 * as (PAGE_TOKENS, head_size), and then the keys as (head_size, PAGE_TOKENS). The values come first so that a vector
 * which runs past their end still reads inside the page. */
enum { PAGE_TOKENS = CHUNK };

/* What a row's images change for one of its tokens. It must match IMAGE_INPUT in fused/structs.py. */
typedef struct {
  const float *features; /* (depth, width). The first replaces the embedding, and the n-th after it follows MLP n. */
  const int *rope_positions; /* (pairs), or NULL if each pair turns by the token's own position */
  int depth; /* 0 for text */
  int later_tokens_seen; /* how many it attends to, all of them in its span */
} ImageInput;

typedef struct {
  float *const *pages; /* its row's pages, in order */
  int position;
  ImageInput image;
} Token;

static inline size_t page_floats(const Model *model) {
  return (size_t)model->attention_count * model->kv_heads * 2 * PAGE_TOKENS * model->head_size;
}

/* `layer` counts only the attention sublayers. */
static inline float *values_in(float *page, const Model *model, int layer, int kv_head) {
  return page + ((size_t)layer * model->kv_heads + kv_head) * 2 * PAGE_TOKENS * model->head_size;
}

static inline float *keys_in(float *page, const Model *model, int layer, int kv_head) {
  return values_in(page, model, layer, kv_head) + PAGE_TOKENS * model->head_size;
}

/* The forward pass of a llama-shaped decoder, over any mix of rows' tokens.
 *
 * A token's results depend only on its own row: every float sum has one order, which neither the other tokens, nor the
 * threads, nor the width of a vector can change. That needs -ffp-contract=off, or the compiler would fuse as it liked.
 */
#include "../pool.h"
#include "attention.h"
#include "linear.h"
#include "pass.h"
#include "pointwise.h"

/* A token's row of an array whose rows hold `size` numbers. */
static float *row_of(float *array, int token, int size) { return array + token * padded(size); }

typedef struct {
  const Pass *pass;
  const int *token_ids;
} Embedding;

static void embed_token(const void *job, int token, int thread) {
  const Embedding *embedding = job;
  const Pass *pass = embedding->pass;
  const Model *model = pass->model;
  float *residual = row_of(pass->residual, token, model->width);
  memset(residual, 0, padded(model->width) * sizeof(float));
  unpack_row(&model->embeddings, embedding->token_ids[token], residual);
  rope_rotation(model, pass->tokens[token].position, pass->rotations + (size_t)token * model->head_size);
}

typedef struct {
  const Pass *pass;
  const float *weights;
} Norm;

static void norm_token(const void *job, int token, int thread) {
  const Norm *norm = job;
  const Pass *pass = norm->pass;
  const int width = pass->model->width;
  rms_norm(row_of(pass->residual, token, width), norm->weights, width, pass->model->norm_epsilon,
           row_of(pass->normed, token, width));
}

/* Normalise the residual stream with these weights, and run projections of the result. */
static void norm_and_project(const Pass *pass, const float *weights, const Projection *projections, int count) {
  parallel_for(pass->token_count, norm_token, &(Norm){pass, weights});
  project(projections, count, pass->normed, pass->token_count, pass->scratch);
}

/* Give each of a token's query or key heads its norm and its rotation, where the layer has them. */
static void finish_heads(const Pass *pass, int token, float *heads, int count, const float *norm) {
  const Model *model = pass->model;
  const int size = model->head_size;
  for (float *head = heads; head < heads + count * size; head += size) {
    if (norm) rms_norm(head, norm, size, model->norm_epsilon, head);
    if (model->layers[pass->layer].has_rope) apply_rope(model, pass->rotations + (size_t)token * size, head);
  }
}

/* Finish a token's queries and keys, and write its keys and values to its page. */
static void cache_token(const void *job, int token, int thread) {
  const Pass *pass = job;
  const Model *model = pass->model;
  const Layer *layer = &model->layers[pass->layer];
  const int size = model->head_size, position = pass->tokens[token].position, place = position % PAGE_TOKENS;
  float *keys = row_of(pass->keys, token, model->kv_heads * size);
  float *values = row_of(pass->values, token, model->kv_heads * size);
  finish_heads(pass, token, row_of(pass->queries, token, model->heads * size), model->heads, layer->query_norm);
  finish_heads(pass, token, keys, model->kv_heads, layer->key_norm);
  float *page = pass->tokens[token].pages[position / PAGE_TOKENS];
  for (int head = 0; head < model->kv_heads; head++) {
    float *cached_keys = keys_in(page, model, pass->layer, head);
    for (int i = 0; i < size; i++) cached_keys[i * PAGE_TOKENS + place] = keys[head * size + i];
    memcpy(values_in(page, model, pass->layer, head) + place * size, values + head * size, size * sizeof(float));
  }
}

static void gate_token(const void *job, int token, int thread) {
  const Pass *pass = job;
  const int size = pass->model->mlp_width;
  swiglu(row_of(pass->gate, token, size), row_of(pass->up, token, size), size);
}

static void fill_cache(const Pass *pass) {
  const Layer *layer = &pass->model->layers[pass->layer];
  const Projection projections[] = {
      {&layer->query, pass->queries, false}, {&layer->key, pass->keys, false}, {&layer->value, pass->values, false}};
  norm_and_project(pass, layer->attention_norm, projections, 3);
  parallel_for(pass->token_count, cache_token, pass);
}

static void add_attention(const Pass *pass) {
  const Layer *layer = &pass->model->layers[pass->layer];
  attend_to_pages(&(Attention){pass->model, pass->layer, pass->token_count, pass->longest, pass->tokens, pass->queries,
                               pass->attended, pass->scratch});
  project(&(Projection){&layer->output, pass->residual, true}, 1, pass->attended, pass->token_count, pass->scratch);
}

static void add_mlp(const Pass *pass) {
  const Layer *layer = &pass->model->layers[pass->layer];
  const Projection projections[] = {{&layer->gate, pass->gate, false}, {&layer->up, pass->up, false}};
  norm_and_project(pass, layer->mlp_norm, projections, 2);
  parallel_for(pass->token_count, gate_token, pass);
  project(&(Projection){&layer->down, pass->residual, true}, 1, pass->gate, pass->token_count, pass->scratch);
}

/* Go on with only the tokens that need logits. */
static void keep_wanted_tokens(Pass *pass, const PassArguments *arguments) {
  const int width = pass->model->width, queries = pass->model->heads * pass->model->head_size;
  int kept = 0, end = 0;
  for (const Span *span = arguments->spans; span < arguments->spans + arguments->span_count; span++) {
    end += span->count;
    for (int token = end - span->logit_count; token < end; token++, kept++) {
      pass->tokens[kept] = pass->tokens[token];
      memmove(row_of(pass->residual, kept, width), row_of(pass->residual, token, width), width * sizeof(float));
      memmove(row_of(pass->queries, kept, queries), row_of(pass->queries, token, queries), queries * sizeof(float));
    }
  }
  pass->token_count = kept;
}

/* Add the spans' tokens to their pages, and write the logits that they ask for. The model must be consistent.
 * Returns false, having changed nothing, if an argument is not valid or the workspace is too small. */
EXPORT bool forward(const Model *model, const PassArguments *arguments) {
  Pass pass;
  if (!begin_pass(model, arguments, &pass)) return false;
  parallel_for(pass.token_count, embed_token, &(Embedding){&pass, arguments->token_ids});
  for (pass.layer = 0; pass.layer < model->layer_count; pass.layer++) {
    fill_cache(&pass);
    /* No key or value depends on the rest of the last layer. */
    if (pass.layer == model->layer_count - 1) keep_wanted_tokens(&pass, arguments);
    if (pass.token_count == 0) return true;
    add_attention(&pass);
    add_mlp(&pass);
  }
  norm_and_project(&pass, model->final_norm, &(Projection){&model->logits, arguments->logits, false}, 1);
  return true;
}

/* The boundary with Python. Every size is checked here, so the kernels need check none. */
#include "pass.h"

#include "attention.h"
#include "linear.h"

static bool has_shape(const Matrix *matrix, int outputs, int inputs) {
  return matrix->outputs == outputs && matrix->inputs == inputs && matrix->panels && matrix_bytes(matrix);
}

/* Whether the model's sizes agree with each other and with its matrices. */
EXPORT bool is_consistent(const Model *model) {
  if (model->layer_count <= 0 || model->heads <= 0 || model->kv_heads <= 0 || model->heads % model->kv_heads)
    return false;
  if (model->head_size <= 0 || model->head_size % 2) return false;
  const int width = model->width, mlp_width = model->mlp_width, vocabulary = model->embeddings.outputs;
  const int queries = model->heads * model->head_size, keys = model->kv_heads * model->head_size;
  for (const Layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
    if (!(has_shape(&layer->query, queries, width) && has_shape(&layer->key, keys, width) &&
          has_shape(&layer->value, keys, width) && has_shape(&layer->output, width, queries) &&
          has_shape(&layer->gate, mlp_width, width) && has_shape(&layer->up, mlp_width, width) &&
          has_shape(&layer->down, width, mlp_width)))
      return false;
  }
  return has_shape(&model->embeddings, vocabulary, width) && has_shape(&model->logits, vocabulary, width);
}

static bool is_valid(const Model *model, const PassArguments *arguments) {
  int64_t tokens = 0, pages = 0, logits = 0;
  for (const Span *span = arguments->spans; span < arguments->spans + arguments->span_count; span++) {
    if (span->past < 0 || span->count <= 0 || span->logit_count < 0 || span->logit_count > span->count) return false;
    if ((int64_t)span->past + span->count > MIN((int64_t)span->page_count * PAGE_TOKENS, INT32_MAX / 2)) return false;
    tokens += span->count;
    pages += span->page_count;
    logits += span->logit_count;
  }
  if (tokens == 0 || tokens != arguments->token_count || pages != arguments->page_count) return false;
  for (int i = 0; i < tokens; i++)
    if (arguments->token_ids[i] < 0 || arguments->token_ids[i] >= model->embeddings.outputs) return false;
  return logits == arguments->logit_count && arguments->page_floats == page_floats(model);
}

/* Take the next whole cache lines of a workspace. */
static void *take(uintptr_t *next, size_t bytes) {
  uintptr_t start = ROUND_UP(*next, CACHE_LINE);
  *next = start + bytes;
  return (void *)start;
}

/* Place the pass's arrays from the address `start` on, and return the address at which they end. */
static uintptr_t lay_out(const Model *model, const PassArguments *arguments, uintptr_t start, Pass *pass) {
  *pass = (Pass){.model = model, .token_count = arguments->token_count};
  for (const Span *span = arguments->spans; span < arguments->spans + arguments->span_count; span++)
    pass->longest = MAX(pass->longest, span->past + span->count);
  const size_t column_bytes = pass->token_count * sizeof(float);
  const int queries = model->heads * model->head_size, keys = model->kv_heads * model->head_size;
  uintptr_t next = start;
  pass->tokens = take(&next, pass->token_count * sizeof(Token));
  pass->rotations = take(&next, column_bytes * model->head_size);
  pass->residual = take(&next, column_bytes * padded(model->width));
  pass->normed = take(&next, column_bytes * padded(model->width));
  pass->queries = take(&next, column_bytes * padded(queries));
  pass->attended = take(&next, column_bytes * padded(queries));
  pass->keys = take(&next, column_bytes * padded(keys));
  pass->values = take(&next, column_bytes * padded(keys));
  pass->gate = take(&next, column_bytes * padded(model->mlp_width));
  pass->up = take(&next, column_bytes * padded(model->mlp_width));
  int widest = MAX(MAX(model->width, model->mlp_width), queries);
  size_t for_projections = projection_scratch_bytes(pass->token_count, widest);
  size_t for_attention = attention_scratch_bytes(model, pass->token_count, pass->longest);
  pass->scratch = take(&next, MAX(for_projections, for_attention));
  return next;
}

/* The workspace that a pass needs, wherever that starts, or 0 if an argument is not valid. */
EXPORT size_t workspace_bytes(const Model *model, const PassArguments *arguments) {
  return is_valid(model, arguments) ? lay_out(model, arguments, 0, &(Pass){0}) + CACHE_LINE : 0;
}

bool begin_pass(const Model *model, const PassArguments *arguments, Pass *pass) {
  size_t needed = workspace_bytes(model, arguments);
  if (!needed || needed > arguments->workspace_bytes) return false;
  lay_out(model, arguments, (uintptr_t)arguments->workspace, pass);
  Token *token = pass->tokens;
  float *const *pages = arguments->pages;
  for (const Span *span = arguments->spans; span < arguments->spans + arguments->span_count;
       pages += span++->page_count)
    for (int i = 0; i < span->count; i++) *token++ = (Token){pages, span->past + i};
  return true;
}

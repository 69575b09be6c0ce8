/* The boundary with Python. Every size of a pass is checked here, so the kernels need check none. */
#include "pass.h"

#include "attention.h"
#include "linear.h"
#include "recurrence.h"

/* The size of one row's recurrent state. */
EXPORT size_t state_floats(const Model *model) {
  size_t total = 0;
  for (int i = 0; i < model->sublayer_count; i++) total += state_floats_of(&model->sublayers[i]);
  return total;
}

static bool is_valid(const Model *model, const PassArguments *arguments) {
  int64_t tokens = 0, pages = 0, logits = 0;
  for (const Span *span = arguments->spans; span < arguments->spans + arguments->span_count; span++) {
    if (span->past < 0 || span->count <= 0 || span->logit_count < 0 || span->logit_count > span->count) return false;
    if ((int64_t)span->past + span->count > MIN((int64_t)span->page_count * PAGE_TOKENS, INT32_MAX / 2)) return false;
    for (int i = 0; span->image_inputs && i < span->count; i++) {
      const int later = span->image_inputs[i].later_tokens_seen;
      if (later < 0 || later >= span->count - i) return false;
    }
    tokens += span->count;
    pages += span->page_count;
    logits += span->logit_count;
  }
  if (tokens == 0 || tokens != arguments->token_count || pages != arguments->page_count) return false;
  for (int i = 0; i < tokens; i++)
    if (arguments->token_ids[i] < 0 || arguments->token_ids[i] >= model->embeddings.outputs) return false;
  return logits == arguments->logit_count && arguments->page_floats == page_floats(model) &&
         arguments->state_floats == state_floats(model);
}

/* Take the next whole cache lines of a workspace. */
static void *take(uintptr_t *next, size_t bytes) {
  uintptr_t start = ROUND_UP(*next, CACHE_LINE);
  *next = start + bytes;
  return (void *)start;
}

/* Place the pass's arrays from the address `start` on, and return the address at which they end. */
static uintptr_t lay_out(const Model *model, const PassArguments *arguments, uintptr_t start, Pass *pass) {
  *pass = (Pass){.model = model, .arguments = arguments, .token_count = arguments->token_count};
  for (const Span *span = arguments->spans; span < arguments->spans + arguments->span_count; span++)
    pass->longest = MAX(pass->longest, span->past + span->count);
  const int count = pass->token_count;
  int widest_inputs[MAX_INPUTS] = {0}, widest_mixed = 0;
  size_t scratch = MAX(attention_scratch_bytes(model, count, pass->longest),
                       projection_scratch_bytes(&model->logits, count));
  for (const Sublayer *each = model->sublayers; each < model->sublayers + model->sublayer_count; each++) {
    for (int i = 0; i < each->input_count; i++) {
      widest_inputs[i] = MAX(widest_inputs[i], each->inputs[i].outputs);
      scratch = MAX(scratch, projection_scratch_bytes(&each->inputs[i], count));
    }
    widest_mixed = MAX(widest_mixed, each->output.inputs);
    scratch = MAX(scratch, projection_scratch_bytes(&each->output, count));
  }
  const size_t column_bytes = count * sizeof(float);
  uintptr_t next = start;
  pass->tokens = take(&next, count * sizeof(Token));
  pass->first_tokens = take(&next, arguments->span_count * sizeof(int));
  pass->rotations = take(&next, column_bytes * model->rope_count * model->head_size);
  pass->residual = take(&next, column_bytes * padded(model->width));
  pass->normed = take(&next, column_bytes * padded(model->width));
  for (int i = 0; i < MAX_INPUTS; i++) pass->inputs[i] = take(&next, column_bytes * padded(widest_inputs[i]));
  pass->mixed = take(&next, column_bytes * padded(widest_mixed));
  pass->scratch = take(&next, scratch);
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
  float *const *pages = arguments->pages;
  for (int index = 0, token = 0; index < arguments->span_count; index++) {
    const Span *span = &arguments->spans[index];
    pass->first_tokens[index] = token;
    for (int i = 0; i < span->count; i++, token++) {
      pass->tokens[token] = (Token){.pages = pages, .position = span->past + i};
      if (span->image_inputs) pass->tokens[token].image = span->image_inputs[i];
    }
    pages += span->page_count;
  }
  return true;
}

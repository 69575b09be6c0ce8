/* One forward pass: what Python asks for, and the working memory in which it runs. */
#pragma once
#include "model.h"

/* Consecutive tokens of one row. It must match Span in fused/structs.py. */
typedef struct {
  int past; /* how many tokens the row's pages already hold */
  int count;
  int logit_count; /* how many of its last tokens need logits */
  int page_count;
  float *state; /* the row's recurrent state, which the pass updates: each sublayer's in turn */
  const ImageInput *image_inputs; /* (count), or NULL in a row with no image */
} Span;

/* It must match PassArguments in fused/structs.py. */
typedef struct {
  int span_count, token_count, page_count, logit_count; /* The last three are totals over the spans. */
  const Span *spans;
  const int *token_ids; /* each span's in turn */
  float *const *pages; /* each span's in turn */
  size_t page_floats, state_floats; /* in every page, and in every state */
  float *logits; /* (logit_count, padded(vocabulary)) */
  char *workspace;
  size_t workspace_bytes;
} PassArguments;

typedef struct {
  const Model *model;
  const PassArguments *arguments;
  int token_count;
  int longest; /* the most tokens that any row holds after this pass */
  Token *tokens;
  int *first_tokens; /* of each span */

  const Sublayer *sublayer; /* the one that is running */
  int attention_layer; /* how many attention sublayers came before it */
  size_t state_start; /* where its part of a state begins */

  /* Each of these has a row for each token. The comments give a row's size. */
  float *rotations; /* rope_count * head_size */
  float *residual, *normed; /* padded(width) */
  float *inputs[MAX_INPUTS]; /* padded(outputs) of that input matrix of the sublayer */
  float *mixed; /* padded(inputs) of its output matrix */
  void *scratch; /* for whichever of attention and the projections is running */
} Pass;

/* Lay a pass out in the workspace. Returns false if any size or id is wrong. */
bool begin_pass(const Model *model, const PassArguments *arguments, Pass *pass);

/* A token's row of an array whose rows hold `size` numbers. */
static inline float *row_of(float *array, int token, int size) { return array + token * padded(size); }

static inline float *input_of(const Pass *pass, int input, int token) {
  return row_of(pass->inputs[input], token, pass->sublayer->inputs[input].outputs);
}

static inline float *mixed_of(const Pass *pass, int token) {
  return row_of(pass->mixed, token, pass->sublayer->output.inputs);
}

static inline float *rotation_of(const Pass *pass, int token, int rope) {
  return pass->rotations + ((size_t)token * pass->model->rope_count + rope) * pass->model->head_size;
}

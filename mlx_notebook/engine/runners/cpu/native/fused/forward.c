/* The forward pass of a decoder, over any mix of rows' tokens.
 *
 * A token's results depend only on its own row: every float sum has one order, which neither the other tokens, nor the
 * threads, nor the width of a vector can change. That needs -ffp-contract=off, or the compiler would fuse as it liked.
 */
#include "../pool.h"
#include "attention.h"
#include "linear.h"
#include "pass.h"
#include "pointwise.h"
#include "recurrence.h"

static void embed_token(const void *job, int token, int thread) {
  const Pass *pass = job;
  const Model *model = pass->model;
  float *residual = row_of(pass->residual, token, model->width);
  memset(residual, 0, padded(model->width) * sizeof(float));
  unpack_row(&model->embeddings, pass->arguments->token_ids[token], residual);
  for (int i = 0; i < model->width; i++) residual[i] *= model->embedding_scale;
  const Token *own = &pass->tokens[token];
  if (own->image.depth) memcpy(residual, own->image.features, model->width * sizeof(float));
  for (int rope = 0; rope < model->rope_count; rope++)
    rope_rotation(&model->ropes[rope], own, rotation_of(pass, token, rope));
}

/* Add the features that some vision encoders give for the first few layers. */
static void add_image_features(const Pass *pass, int layers_done) {
  const int width = pass->model->width;
  for (int token = 0; token < pass->token_count; token++) {
    const ImageInput *image = &pass->tokens[token].image;
    float *residual = row_of(pass->residual, token, width);
    for (int i = 0; layers_done < image->depth && i < width; i++)
      residual[i] += image->features[layers_done * width + i];
  }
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

static void project_inputs(const Pass *pass) {
  const Sublayer *sublayer = pass->sublayer;
  Projection projections[MAX_INPUTS];
  for (int i = 0; i < sublayer->input_count; i++)
    projections[i] = (Projection){&sublayer->inputs[i], pass->inputs[i], 1, false};
  norm_and_project(pass, sublayer->norm_before, projections, sublayer->input_count);
}

/* Give each of a token's query or key heads its norm and its rotation, where the sublayer has them. */
static void finish_heads(const Pass *pass, int token, float *heads, int count, const float *norm) {
  const Model *model = pass->model;
  const int size = model->head_size, rope = pass->sublayer->attention.rope;
  for (float *head = heads; head < heads + count * size; head += size) {
    if (norm) rms_norm(head, norm, size, model->norm_epsilon, head);
    if (rope != NO_ROPE) apply_rope(&model->ropes[rope], rotation_of(pass, token, rope), head);
  }
}

/* Finish a token's queries and keys, and write its keys and values to its page. */
static void cache_token(const void *job, int token, int thread) {
  const Pass *pass = job;
  const Model *model = pass->model;
  const int size = model->head_size, position = pass->tokens[token].position, place = position % PAGE_TOKENS;
  float *keys = input_of(pass, 1, token), *values = input_of(pass, 2, token);
  finish_heads(pass, token, input_of(pass, 0, token), model->heads, pass->sublayer->attention.query_norm);
  finish_heads(pass, token, keys, model->kv_heads, pass->sublayer->attention.key_norm);
  float *page = pass->tokens[token].pages[position / PAGE_TOKENS];
  for (int head = 0; head < model->kv_heads; head++) {
    float *cached_keys = keys_in(page, model, pass->attention_layer, head);
    for (int i = 0; i < size; i++) cached_keys[i * PAGE_TOKENS + place] = keys[head * size + i];
    memcpy(values_in(page, model, pass->attention_layer, head) + place * size, values + head * size,
           size * sizeof(float));
  }
}

static void gate_attended_token(const void *job, int token, int thread) {
  const Pass *pass = job;
  sigmoid_gate(input_of(pass, 3, token), mixed_of(pass, token), pass->sublayer->output.inputs);
}

static void attend(const Pass *pass) {
  attend_to_pages(&(Attention){pass->model, pass->attention_layer, pass->sublayer->attention.window, pass->token_count,
                               pass->longest, pass->tokens, pass->inputs[0], pass->mixed, pass->scratch});
  if (pass->sublayer->input_count > 3) parallel_for(pass->token_count, gate_attended_token, pass);
}

static void activate_token(const void *job, int token, int thread) {
  const Pass *pass = job;
  (pass->sublayer->kind == GELU_MLP ? geglu : swiglu)(input_of(pass, 0, token), input_of(pass, 1, token),
                                                      pass->sublayer->output.inputs, mixed_of(pass, token));
}

static void add_normed_token(const void *job, int token, int thread) {
  const Pass *pass = job;
  const Model *model = pass->model;
  float *output = row_of(pass->normed, token, model->width), *residual = row_of(pass->residual, token, model->width);
  rms_norm(output, pass->sublayer->norm_after, model->width, model->norm_epsilon, output);
  for (int i = 0; i < model->width; i++) residual[i] += output[i] * model->sublayer_scale;
}

static void add_output(const Pass *pass) {
  const Matrix *matrix = &pass->sublayer->output;
  if (pass->sublayer->norm_after) {
    project(&(Projection){matrix, pass->normed, 1, false}, 1, pass->mixed, pass->token_count, pass->scratch);
    parallel_for(pass->token_count, add_normed_token, pass);
  } else {
    const Projection added = {matrix, pass->residual, pass->model->sublayer_scale, true};
    project(&added, 1, pass->mixed, pass->token_count, pass->scratch);
  }
}

static void move_row(float *array, int to, int from, int size) {
  memmove(row_of(array, to, size), row_of(array, from, size), padded(size) * sizeof(float));
}

/* Go on with only the tokens that need logits. */
static void keep_wanted_tokens(Pass *pass) {
  const Sublayer *sublayer = pass->sublayer;
  const Span *spans = pass->arguments->spans;
  int kept = 0, end = 0;
  for (const Span *span = spans; span < spans + pass->arguments->span_count; span++) {
    end += span->count;
    for (int token = end - span->logit_count; token < end; token++, kept++) {
      pass->tokens[kept] = pass->tokens[token];
      move_row(pass->residual, kept, token, pass->model->width);
      move_row(pass->mixed, kept, token, sublayer->output.inputs);
      for (int i = 0; i < sublayer->input_count; i++)
        move_row(pass->inputs[i], kept, token, sublayer->inputs[i].outputs);
    }
  }
  pass->token_count = kept;
}

static bool is_mlp(const Sublayer *sublayer) { return sublayer->kind == SILU_MLP || sublayer->kind == GELU_MLP; }

/* Add the spans' tokens to their pages and states, and write the logits that they ask for. The model must be
 * consistent. Returns false, having changed nothing, if an argument is not valid or the workspace is too small. */
EXPORT bool forward(const Model *model, const PassArguments *arguments) {
  Pass pass;
  if (!begin_pass(model, arguments, &pass)) return false;
  const Sublayer *end = model->sublayers + model->sublayer_count, *last_to_remember = end - 1;
  while (is_mlp(last_to_remember)) last_to_remember--;

  parallel_for(pass.token_count, embed_token, &pass);
  int layers_done = 0;
  for (pass.sublayer = model->sublayers; pass.sublayer < end; pass.sublayer++) {
    const Kind kind = pass.sublayer->kind;
    project_inputs(&pass);
    if (kind == ATTENTION) parallel_for(pass.token_count, cache_token, &pass);
    else if (kind == SHORT_CONVOLUTION) run_short_convolution(&pass);
    else if (kind == DELTA_NET) run_delta_net(&pass);
    else parallel_for(pass.token_count, activate_token, &pass);

    /* No later token depends on the rest of the pass. */
    if (pass.sublayer == last_to_remember) keep_wanted_tokens(&pass);
    if (pass.token_count == 0) return true;

    if (kind == ATTENTION) attend(&pass);
    add_output(&pass);
    if (is_mlp(pass.sublayer)) add_image_features(&pass, ++layers_done);
    pass.attention_layer += kind == ATTENTION;
    pass.state_start += state_floats_of(pass.sublayer);
  }
  const Projection logits = {&model->logits, arguments->logits, model->logit_scale, false};
  norm_and_project(&pass, model->final_norm, &logits, 1);
  return true;
}

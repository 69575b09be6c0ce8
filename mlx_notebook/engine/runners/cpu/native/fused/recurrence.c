/* A task takes one span's tokens in order, for some of the features. So where a pass ends changes no result. */
#include "recurrence.h"

#include <math.h>

#include "../exponential.h"
#include "../pool.h"
#include "pointwise.h"

enum { CHANNELS_IN_TASK = 8 * CHUNK, CHUNK_VECTORS = CHUNK / LANES };

#define EACH_VECTOR_OF_CHUNK(v) UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++)

static size_t history_floats(const Convolution *convolution) {
  return (convolution->taps - 1) * padded(convolution->channels);
}

size_t state_floats_of(const Sublayer *sublayer) {
  if (sublayer->kind != SHORT_CONVOLUTION && sublayer->kind != DELTA_NET) return 0;
  const DeltaNet *net = &sublayer->delta_net;
  size_t memory = sublayer->kind == DELTA_NET ? padded(net->value_size) * net->value_heads * net->key_size : 0;
  return history_floats(&sublayer->convolution) + memory;
}

/* The result for one vector of channels, whose newest input then joins the history in place of the oldest. */
KERNEL floats convolve(const Convolution *convolution, float *history, int channel, floats newest) {
  const size_t stride = padded(convolution->channels);
  const int earlier = convolution->taps - 1;
  floats sum = load(convolution->bias + channel);
  for (int tap = 0; tap < earlier; tap++) {
    float *input = history + tap * stride + channel;
    sum = multiply_add(load(convolution->weights + tap * stride + channel), load(input), sum);
    store(input, tap + 1 < earlier ? load(input + stride) : newest);
  }
  return multiply_add(load(convolution->weights + earlier * stride + channel), newest, sum);
}

static int convolution_tasks(const Pass *pass) {
  return CEIL_DIV(pass->sublayer->convolution.channels, CHANNELS_IN_TASK);
}

static void convolve_span(const void *job, int index, int thread) {
  const Pass *pass = job;
  const Convolution *convolution = &pass->sublayer->convolution;
  const int span = index / convolution_tasks(pass), start = index % convolution_tasks(pass) * CHANNELS_IN_TASK;
  const int end = MIN(start + CHANNELS_IN_TASK, convolution->channels), first = pass->first_tokens[span];
  float *history = pass->arguments->spans[span].state + pass->state_start;
  for (int token = first; token < first + pass->arguments->spans[span].count; token++) {
    float *input = input_of(pass, 0, token);
    for (int i = start; i < end; i += LANES) {
      if (pass->sublayer->kind == DELTA_NET) {
        floats result = convolve(convolution, history, i, load(input + i));
        store(input + i, result * sigmoid_of(result));
      } else {
        floats result = convolve(convolution, history, i, load(input + i) * load(input_of(pass, 2, token) + i));
        store(mixed_of(pass, token) + i, result * load(input_of(pass, 1, token) + i));
      }
    }
  }
}

void run_short_convolution(const Pass *pass) {
  parallel_for(pass->arguments->span_count * convolution_tasks(pass), convolve_span, pass);
}

/* Give a token's queries and keys their lengths. Its last two inputs become the share of each value that is written,
 * and the share of the memory that is kept. */
static void prepare_token(const void *job, int token, int thread) {
  const Pass *pass = job;
  const DeltaNet *net = &pass->sublayer->delta_net;
  float *heads = input_of(pass, 0, token), *written = input_of(pass, 2, token), *kept = input_of(pass, 3, token);
  for (int head = 0; head < 2 * net->key_heads; head++)
    set_length(heads + head * net->key_size, net->key_size, head < net->key_heads ? 1 / sqrtf(net->key_size) : 1);
  /* These are in double precision, so that the last bit in which maths libraries differ is rounded away. */
  for (int head = 0; head < net->value_heads; head++) {
    double step = kept[head] + net->step_biases[head], softplus = fmax(step, 0) + log1p(exp(-fabs(step)));
    kept[head] = exp(-exp(net->log_decay_rates[head]) * softplus);
    written[head] = 1 / (1 + exp(-written[head]));
  }
}

/* One token's step, for CHUNK of a head's values. `memory` is (key_size, CHUNK). `value` becomes the result. */
KERNEL void apply_delta_rule(float *memory, int key_size, const float *query, const float *key, float *value,
                             float written, float kept) {
  floats recalled[CHUNK_VECTORS], change[CHUNK_VECTORS], result[CHUNK_VECTORS];
  EACH_VECTOR_OF_CHUNK(v) recalled[v] = result[v] = splat(0);
  for (int i = 0; i < key_size; i++)
    EACH_VECTOR_OF_CHUNK(v)
      recalled[v] = multiply_add(splat(key[i]), load(memory + i * CHUNK + v * LANES), recalled[v]);
  EACH_VECTOR_OF_CHUNK(v) change[v] = multiply_add(recalled[v], splat(-kept), load(value + v * LANES)) * written;
  for (int i = 0; i < key_size; i++, memory += CHUNK) {
    const floats key_feature = splat(key[i]), query_feature = splat(query[i]);
    EACH_VECTOR_OF_CHUNK(v) {
      floats updated = multiply_add(key_feature, change[v], load(memory + v * LANES) * kept);
      store(memory + v * LANES, updated);
      result[v] = multiply_add(query_feature, updated, result[v]);
    }
  }
  EACH_VECTOR_OF_CHUNK(v) store(value + v * LANES, result[v]);
}

static int chunks_in_value(const DeltaNet *net) { return CEIL_DIV(net->value_size, CHUNK); }

static void remember_span(const void *job, int index, int thread) {
  const Pass *pass = job;
  const DeltaNet *net = &pass->sublayer->delta_net;
  const int parts = net->value_heads * chunks_in_value(net), span = index / parts, part = index % parts;
  const int head = part / chunks_in_value(net), feature = part % chunks_in_value(net) * CHUNK;
  const int keys = net->key_heads * net->key_size;
  const int key_start = head / (net->value_heads / net->key_heads) * net->key_size;
  const int value_start = head * net->value_size + feature, first = pass->first_tokens[span];
  const size_t bytes = MIN(CHUNK, net->value_size - feature) * sizeof(float);
  float *memory = pass->arguments->spans[span].state + pass->state_start;
  memory += history_floats(&pass->sublayer->convolution) + (size_t)part * net->key_size * CHUNK;
  for (int token = first; token < first + pass->arguments->spans[span].count; token++) {
    const float *heads = input_of(pass, 0, token);
    float value[CHUNK] = {0};
    memcpy(value, heads + 2 * keys + value_start, bytes);
    apply_delta_rule(memory, net->key_size, heads + key_start, heads + keys + key_start, value,
                     input_of(pass, 2, token)[head], input_of(pass, 3, token)[head]);
    memcpy(mixed_of(pass, token) + value_start, value, bytes);
  }
}

static void gate_token(const void *job, int token, int thread) {
  const Pass *pass = job;
  const DeltaNet *net = &pass->sublayer->delta_net;
  const int size = net->value_heads * net->value_size;
  float *mixed = mixed_of(pass, token);
  for (float *head = mixed; head < mixed + size; head += net->value_size)
    rms_norm(head, net->norm, net->value_size, pass->model->norm_epsilon, head);
  swiglu(input_of(pass, 1, token), mixed, size, mixed);
}

void run_delta_net(const Pass *pass) {
  const DeltaNet *net = &pass->sublayer->delta_net;
  const int spans = pass->arguments->span_count;
  parallel_for(spans * convolution_tasks(pass), convolve_span, pass);
  parallel_for(pass->token_count, prepare_token, pass);
  parallel_for(spans * net->value_heads * chunks_in_value(net), remember_span, pass);
  parallel_for(pass->token_count, gate_token, pass);
}

/* Checking a model once, when it is loaded, so that the kernels need check none of its sizes. */
#include "model.h"

static bool has_shape(const Matrix *matrix, int outputs, int inputs) {
  if (matrix->outputs != outputs || matrix->inputs != inputs || !matrix->panels || !matrix_bytes(matrix)) return false;
  const Adapter *adapter = matrix->adapter;
  return !adapter || (!adapter->down.adapter && has_shape(&adapter->down, adapter->down.outputs, inputs) &&
                      !adapter->up.adapter && has_shape(&adapter->up, outputs, adapter->down.outputs));
}

/* Whether the sublayer has `count` input matrices with these many outputs, and an output matrix that takes `mixed`. */
static bool has_matrices(const Model *model, const Sublayer *sublayer, int count, const int *outputs, int mixed) {
  if (sublayer->input_count != count) return false;
  for (int i = 0; i < count; i++)
    if (!has_shape(&sublayer->inputs[i], outputs[i], model->width)) return false;
  return has_shape(&sublayer->output, model->width, mixed);
}

static bool has_convolution(const Sublayer *sublayer, int channels) {
  return sublayer->convolution.channels == channels && sublayer->convolution.taps > 0;
}

static bool is_consistent_sublayer(const Model *model, const Sublayer *sublayer) {
  const int mixed = sublayer->output.inputs;
  switch (sublayer->kind) {
    case ATTENTION: {
      const AttentionSettings *attention = &sublayer->attention;
      const int queries = model->heads * model->head_size, keys = model->kv_heads * model->head_size;
      return attention->rope >= NO_ROPE && attention->rope < model->rope_count && attention->window >= 0 &&
             has_matrices(model, sublayer, sublayer->input_count == 4 ? 4 : 3, (int[]){queries, keys, keys, queries},
                          queries);
    }
    case SHORT_CONVOLUTION:
      return has_convolution(sublayer, mixed) && has_matrices(model, sublayer, 3, (int[]){mixed, mixed, mixed}, mixed);
    case DELTA_NET: {
      const DeltaNet *net = &sublayer->delta_net;
      const int heads = net->value_heads, values = heads * net->value_size;
      const int channels = 2 * net->key_heads * net->key_size + values;
      return net->key_heads > 0 && net->key_size > 0 && heads % net->key_heads == 0 &&
             has_convolution(sublayer, channels) &&
             has_matrices(model, sublayer, 4, (int[]){channels, values, heads, heads}, values);
    }
    case SILU_MLP:
    case GELU_MLP:
      return has_matrices(model, sublayer, 2, (int[]){mixed, mixed}, mixed);
  }
  return false;
}

/* Whether the model's sizes agree with each other and with its matrices. */
EXPORT bool is_consistent(const Model *model) {
  if (model->heads <= 0 || model->kv_heads <= 0 || model->heads % model->kv_heads || model->head_size <= 0)
    return false;
  for (const Rope *rope = model->ropes; rope < model->ropes + model->rope_count; rope++)
    if (rope->pairs < 0 || rope->pairs > model->head_size / 2) return false;
  int attention_count = 0;
  for (const Sublayer *each = model->sublayers; each < model->sublayers + model->sublayer_count; each++) {
    if (!is_consistent_sublayer(model, each)) return false;
    attention_count += each->kind == ATTENTION;
  }
  const int vocabulary = model->embeddings.outputs;
  return attention_count > 0 && attention_count == model->attention_count && !model->embeddings.adapter &&
         has_shape(&model->embeddings, vocabulary, model->width) && has_shape(&model->logits, vocabulary, model->width);
}

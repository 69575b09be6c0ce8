/* Runs the fused pass on random models of awkward sizes, and prints a hash of the logits of each.
 *
 * It needs no Python, so it can run under the sanitisers and under an emulator. Every buffer has exactly the size that
 * the interface states, so that the address sanitiser sees any overrun. Usage: exercise_kernels THREADS
 */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "fused/pass.h"

int start_pool(int wanted);
bool pack_matrix(const Matrix *, const char *, size_t, const char *, const char *, size_t);
bool is_consistent(const Model *);
size_t state_floats(const Model *);
size_t workspace_bytes(const Model *, const PassArguments *);
bool forward(const Model *, const PassArguments *);
float log_sum_exp(const float *values, int count);

#define CHECK(condition) do if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); exit(1); } while (0)

enum { VOCABULARY = 75, SUBLAYERS = 7, TOKENS = 110, PAGES = CEIL_DIV(TOKENS, PAGE_TOKENS) };

typedef struct {
  int width, mlp_width, heads, kv_heads, head_size;
  FloatType type;
  int bits, group_size;
} Case;

static const Case CASES[] = {
    {54, 77, 3, 1, 18, BFLOAT16, 0, 0},   {33, 1, 50, 1, 2, FLOAT16, 0, 0},    {7, 130, 2, 2, 70, FLOAT32, 0, 0},
    {64, 128, 4, 2, 16, BFLOAT16, 4, 64}, {96, 32, 4, 1, 24, FLOAT16, 8, 32}, {128, 128, 2, 2, 64, FLOAT32, 8, 128},
};

static uint32_t random_word(void) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return state >> 32;
}

/* Numbers of either sign, between 2^exponent and twice that. */
static void *random_numbers(size_t count, FloatType type, int exponent) {
  char *numbers = malloc(count * float_bytes(type));
  for (size_t i = 0; i < count; i++) {
    uint32_t word = random_word(), single = (word & 0x807fffff) | (uint32_t)(127 + exponent) << 23;
    uint16_t half = type == BFLOAT16 ? single >> 16 : (word & 0x83ff) | (15 + exponent) << 10;
    memcpy(numbers + i * float_bytes(type), type == FLOAT32 ? (void *)&single : (void *)&half, float_bytes(type));
  }
  return numbers;
}

static float *random_floats(size_t count) { return random_numbers(count, FLOAT32, -1); }

static Matrix random_matrix(const Case *sizes, int outputs, int inputs) {
  Matrix matrix = {outputs, inputs, sizes->type, sizes->bits, sizes->group_size, NULL, random_floats(padded(outputs)), NULL};
  matrix.panels = malloc(matrix_bytes(&matrix));
  size_t count = (size_t)outputs * inputs, number = float_bytes(matrix.type);
  size_t groups = matrix.bits ? count / matrix.group_size : 0, bytes = matrix.bits ? count * matrix.bits / 8 : count * number;
  uint32_t *weights = matrix.bits ? malloc(bytes) : random_numbers(count, matrix.type, -3);
  for (size_t i = 0; matrix.bits && i < bytes / 4; i++) weights[i] = random_word();
  char *scales = random_numbers(groups, matrix.type, -3 - matrix.bits), *offsets = random_numbers(groups, matrix.type, -4);
  CHECK(!pack_matrix(&matrix, (char *)weights, bytes - 1, scales, offsets, groups * number));
  CHECK(pack_matrix(&matrix, (char *)weights, bytes, scales, offsets, groups * number));
  return matrix;
}

/* Each call has a statement of its own, since C leaves the order of an initialiser's calls open. */
static void fill_sublayer(Sublayer *sublayer, const Case *sizes, Kind kind, int count, const int *outputs, int mixed) {
  sublayer->kind = kind;
  sublayer->input_count = count;
  for (int i = 0; i < count; i++) sublayer->inputs[i] = random_matrix(sizes, outputs[i], sizes->width);
  sublayer->output = random_matrix(sizes, sizes->width, mixed);
  sublayer->norm_before = random_floats(sizes->width);
  if (kind == GELU_MLP) sublayer->norm_after = random_floats(sizes->width);
  if (kind != SHORT_CONVOLUTION && kind != DELTA_NET) return;
  sublayer->convolution = (Convolution){outputs[0], 1 + sizes->kv_heads + sizes->bits / 4, NULL, NULL};
  sublayer->convolution.weights = random_floats(sublayer->convolution.taps * padded(outputs[0]));
  sublayer->convolution.bias = random_floats(padded(outputs[0]));
}

static void add_adapter(Matrix *matrix, int rank) {
  Adapter *adapter = malloc(sizeof(Adapter));
  adapter->down = random_matrix(&(Case){.type = FLOAT32}, rank, matrix->inputs);
  adapter->up = random_matrix(&(Case){.type = FLOAT16}, matrix->outputs, rank);
  adapter->scale = 0.5f;
  matrix->adapter = adapter;
}

/* It has each kind of sublayer. */
static Model random_model(const Case *sizes) {
  const int width = sizes->width, size = sizes->head_size, queries = sizes->heads * size, keys = sizes->kv_heads * size;
  const int mlp = sizes->mlp_width, heads = sizes->heads, channels = 2 * sizes->kv_heads * 5 + queries;
  Sublayer *all = calloc(SUBLAYERS, sizeof(Sublayer));
  fill_sublayer(&all[0], sizes, ATTENTION, 4, (int[]){queries, keys, keys, queries}, queries);
  fill_sublayer(&all[1], sizes, SILU_MLP, 2, (int[]){mlp, mlp}, mlp);
  fill_sublayer(&all[2], sizes, SHORT_CONVOLUTION, 3, (int[]){width, width, width}, width);
  fill_sublayer(&all[3], sizes, GELU_MLP, 2, (int[]){mlp, mlp}, mlp);
  /* Either of these two can be the last that later tokens depend on. */
  Sublayer *windowed = &all[sizes->bits ? 4 : 5], *delta = &all[sizes->bits ? 5 : 4];
  fill_sublayer(windowed, sizes, ATTENTION, 3, (int[]){queries, keys, keys}, queries);
  fill_sublayer(delta, sizes, DELTA_NET, 4, (int[]){channels, queries, heads, heads}, queries);
  fill_sublayer(&all[6], sizes, SILU_MLP, 2, (int[]){mlp, mlp}, mlp);
  all[0].attention.query_norm = all[0].attention.key_norm = random_floats(size);
  windowed->attention = (AttentionSettings){NULL, NULL, 1, 37};
  delta->delta_net = (DeltaNet){sizes->kv_heads, heads, 5, size, NULL, NULL, NULL};
  delta->delta_net.log_decay_rates = delta->delta_net.step_biases = random_floats(heads);
  delta->delta_net.norm = random_floats(size);
  add_adapter(&all[0].inputs[1], 3);
  add_adapter(&all[1].output, 200);

  Rope *ropes = malloc(2 * sizeof(Rope));
  ropes[0] = (Rope){random_floats(size / 2), size / 2, 1.1f, sizes->type == FLOAT16};
  ropes[1] = (Rope){random_floats(size / 4), size / 4, 1, false};
  Model model = {SUBLAYERS, 2, 2, width, heads, sizes->kv_heads, size, 1e-5f, 0.3f, 2, 0.7f, 0.5f,
                 .ropes = ropes, .sublayers = all};
  model.embeddings = model.logits = random_matrix(sizes, VOCABULARY, width);
  model.final_norm = random_floats(width);
  return model;
}

/* Feed the tokens to `rows` rows at once, `chunk` at a time, and return the last row's (TOKENS, padded) logits. */
static float *run(const Model *model, const int *tokens, int rows, int chunk) {
  const size_t row_bytes = padded(VOCABULARY) * sizeof(float);
  float *all = malloc(TOKENS * row_bytes), **pages = malloc(rows * PAGES * sizeof(float *));
  for (int i = 0; i < rows * PAGES; i++) pages[i] = calloc(page_floats(model), sizeof(float));
  float **states = malloc(rows * sizeof(float *));
  for (int row = 0; row < rows; row++) states[row] = calloc(state_floats(model), sizeof(float));
  float *features = malloc(2 * model->width * sizeof(float));
  for (int i = 0; i < 2 * model->width; i++) features[i] = model->final_norm[i / 2];
  int *rope_positions = malloc(model->head_size / 2 * sizeof(int));
  for (int i = 0; i < model->head_size / 2; i++) rope_positions[i] = i % 3;
  for (int past = 0, count; past < TOKENS; past += count) {
    count = MIN(chunk, TOKENS - past);
    Span *spans = malloc(rows * sizeof(Span));
    int *ids = malloc(rows * count * sizeof(int));
    /* Every fifth token is an image's. */
    ImageInput *images = calloc(count, sizeof(ImageInput));
    for (int i = 0; i < count; i++)
      if ((past + i) % 5 == 0) images[i] = (ImageInput){features, rope_positions, 2, 0};
    for (int row = 0; row < rows; row++) {
      spans[row] = (Span){past, count, row == rows - 1 ? count : 0, PAGES, states[row], images};
      memcpy(ids + row * count, tokens + past, count * sizeof(int));
      /* Once their first page is full, the rows share it. */
      if (past >= PAGE_TOKENS) pages[row * PAGES] = pages[0];
    }
    PassArguments request = {rows, rows * count, rows * PAGES, count, spans, ids, pages, page_floats(model),
                             state_floats(model), malloc(count * row_bytes), NULL, 0};
    CHECK(!forward(model, &request));
    request.workspace = malloc(request.workspace_bytes = workspace_bytes(model, &request));
    CHECK(forward(model, &request));
    memcpy((char *)all + past * row_bytes, request.logits, count * row_bytes);
    if (past + count == TOKENS) {
      for (int i = 0; i < count; i++) images[i].later_tokens_seen = count - 1 - i;
      CHECK(forward(model, &request));
      images[0].later_tokens_seen++;
      CHECK(!forward(model, &request));
      images[0].later_tokens_seen--;
    }
    spans[0].past = PAGES * PAGE_TOKENS - count + 1;
    CHECK(!forward(model, &request));
    free(request.workspace);
  }
  return all;
}

static uint64_t hash_logits(const float *logits) {
  uint64_t hash = 0;
  for (const float *row = logits; row < logits + TOKENS * padded(VOCABULARY); row += padded(VOCABULARY)) {
    for (int i = 0; i <= VOCABULARY; i++) {
      union { float value; uint32_t bits; } each = {i < VOCABULARY ? row[i] : log_sum_exp(row, VOCABULARY)};
      CHECK(isfinite(each.value));
      hash = (hash ^ each.bits) * 1099511628211u;
    }
  }
  return hash;
}

int main(int count, char **arguments) {
  CHECK(count == 2 && start_pool(atoi(arguments[1])) == atoi(arguments[1]));
  for (const Case *sizes = CASES; sizes < CASES + sizeof CASES / sizeof(Case); sizes++) {
    Model model = random_model(sizes);
    CHECK(is_consistent(&model));
    int tokens[TOKENS];
    for (int i = 0; i < TOKENS; i++) tokens[i] = random_word() % VOCABULARY;
    uint64_t hash = hash_logits(run(&model, tokens, 1, TOKENS));
    CHECK(hash == hash_logits(run(&model, tokens, 1, 1)));
    CHECK(hash == hash_logits(run(&model, tokens, 3, 7)));
    printf("%016" PRIx64 "\n", hash);
    model.head_size += 2;
    CHECK(!is_consistent(&model));
  }
}

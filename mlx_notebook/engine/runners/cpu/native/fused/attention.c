/* A task takes one KV head and a bundle of neighbouring tokens, with a row for each of their query heads.
 *
 * It walks the pages twice: once for the scores, and once for the softmax and the values. Rows that share a page
 * multiply it together, whether they are one prompt's tokens or several requests with the same prefix.
 */
#include "attention.h"

#include <math.h>

#include "../exponential.h"
#include "../pool.h"
#include "tile.h"

/* With this many rows, one page's keys or values and the rows' sums fit the first-level cache. */
enum { BUNDLE_ROWS = 48 };

typedef float Chunk[CHUNK];

/* One thread's scratch. It holds features CHUNK at a time, as add_terms reads them. */
typedef struct {
  int rows;
  Chunk *queries, *weighted_values; /* (chunk of features, rows) */
  Chunk *max_scores, *exp_sums; /* (rows): the highest score, and the sum of the weights, at each place in a page */
  Chunk *scores; /* (page, rows) */
} Bundle;

typedef struct {
  Attention attention;
  int bundle_count;
  const int *first_tokens; /* (bundle_count + 1) */
  Chunk *scratch; /* (thread, chunks_for_thread) */
} Job;

static int heads_in_group(const Model *model) { return model->heads / model->kv_heads; }
static int most_tokens_in_bundle(const Model *model) { return CEIL_DIV(BUNDLE_ROWS, heads_in_group(model)); }
static size_t feature_chunks(const Model *model) { return CEIL_DIV(model->head_size, CHUNK); }
static size_t first_tokens_bytes(int token_count) { return ROUND_UP((token_count + 1) * sizeof(int), CACHE_LINE); }

static size_t chunks_for_thread(const Model *model, int token_count, int longest) {
  size_t rows = MIN(token_count, most_tokens_in_bundle(model)) * heads_in_group(model);
  return rows * (2 * feature_chunks(model) + 2 + CEIL_DIV(longest, PAGE_TOKENS));
}

size_t attention_scratch_bytes(const Model *model, int token_count, int longest) {
  return first_tokens_bytes(token_count) + pool_size() * chunks_for_thread(model, token_count, longest) * sizeof(Chunk);
}

/* c (rows, CHUNK) += a (rows, depth) * b (depth, CHUNK), or = if it does not add. `b_stride` is in floats. */
KERNEL void multiply_tile(const Chunk *a, const float *b, int b_stride, int depth, Chunk *c, bool adds, int rows) {
  for (int column = 0; column < CHUNK; column += PANEL) {
    Sums sums;
    EACH_ROW(r, rows) EACH_VECTOR(v) sums[r][v] = adds ? load(c[r] + column + v * LANES) : splat(0);
    /* Unrolled, this loop makes GCC spill sums on AVX2. */
    _Pragma("GCC unroll 1") for (int i = 0; i < depth; i++)
      add_terms(sums, rows, (const float *)a + i, (const char *)(b + (size_t)i * b_stride + column), FLOAT32);
    EACH_ROW(r, rows) EACH_VECTOR(v) store(c[r] + column + v * LANES, sums[r][v]);
  }
}

/* Meanwhile it prefetches `ahead_floats` floats at `ahead`, since the processor cannot foresee the next page. */
static void multiply(const Chunk *a, int rows, const float *b, int b_stride, int depth, Chunk *c, bool adds,
                     const float *ahead, int ahead_floats) {
  const int tile_rows = even_part(rows, TILE_ROWS), share = CEIL_DIV(ahead_floats, CEIL_DIV(rows, tile_rows));
  for (int first = 0; first < rows; first += tile_rows, ahead += share) {
    for (int i = 0; i < share; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(ahead + i);
#define MULTIPLY(count) multiply_tile(a + first, b, b_stride, depth, c + first, adds, count)
    WITH_CONSTANT_ROWS(MIN(tile_rows, rows - first), TILE_ROWS, MULTIPLY)
  }
}

/* The places in a page that a token may see. If `end` is not past `first`, it sees none. */
typedef struct { int first, end; } Visible;

static Visible visible_in(const Attention *attention, const Token *token, int page) {
  const int end = token->position + 1 - page * PAGE_TOKENS;
  const int first = attention->window ? MAX(end - attention->window, 0) : 0;
  return (Visible){first, MIN(end + token->image.later_tokens_seen, PAGE_TOKENS)};
}

/* The part of a bundle that reads one page together. */
typedef struct {
  const Token *tokens;
  int first_row, rows;
  int page_index, visible; /* which page it is in their rows, and the most of its tokens that any of them sees */
  const float *values, *keys, *next_values, *next_keys;
} Visit;

typedef void Visitor(const Attention *attention, const Bundle *bundle, const Visit *visit);

static void score_page(const Attention *attention, const Bundle *bundle, const Visit *visit) {
  const Model *model = attention->model;
  Chunk *scores = bundle->scores + (size_t)visit->page_index * bundle->rows + visit->first_row;
  for (int feature = 0; feature < model->head_size; feature += CHUNK) {
    const Chunk *queries = bundle->queries + feature / CHUNK * bundle->rows + visit->first_row;
    const int depth = MIN(CHUNK, model->head_size - feature);
    multiply(queries, visit->rows, visit->keys + feature * PAGE_TOKENS, PAGE_TOKENS, depth, scores, feature > 0,
             visit->next_keys + feature * PAGE_TOKENS, depth * PAGE_TOKENS);
  }
  const Token *token = visit->tokens;
  for (int row = 0, group = heads_in_group(model); row < visit->rows; token++) {
    const Visible visible = visible_in(attention, token, visit->page_index);
    for (int end = row + group; row < end; row++) {
      for (int i = 0; i < visible.first; i++) scores[row][i] = -INFINITY;
      for (int i = visible.end; i < PAGE_TOKENS; i++) scores[row][i] = -INFINITY;
      float *max_scores = bundle->max_scores[visit->first_row + row];
      UNROLLED for (int i = 0; i < CHUNK; i += LANES)
        store(max_scores + i, maximum(load(scores[row] + i), load(max_scores + i)));
    }
  }
}

static void mix_page(const Attention *attention, const Bundle *bundle, const Visit *visit) {
  const Model *model = attention->model;
  Chunk *weights = bundle->scores + (size_t)visit->page_index * bundle->rows + visit->first_row;
  for (int row = 0; row < visit->rows; row++) {
    float max_score = bundle->max_scores[visit->first_row + row][0];
    float *exp_sums = bundle->exp_sums[visit->first_row + row];
    UNROLLED for (int i = 0; i < CHUNK; i += LANES) {
      floats weight = exp_of_negative(load(weights[row] + i) - max_score);
      store(weights[row] + i, weight);
      store(exp_sums + i, load(exp_sums + i) + weight);
    }
  }
  for (int feature = 0; feature < model->head_size; feature += CHUNK) {
    Chunk *weighted_values = bundle->weighted_values + feature / CHUNK * bundle->rows + visit->first_row;
    multiply(weights, visit->rows, visit->values + feature, model->head_size, visit->visible, weighted_values, true,
             visit->next_values + feature * PAGE_TOKENS, CHUNK * PAGE_TOKENS);
  }
}

/* Call the visitor for each page in order, once for each run of the tokens that share it. */
static void walk_pages(const Attention *attention, int kv_head, const Token *tokens, int count, const Bundle *bundle,
                       Visitor *visitor) {
  const Model *model = attention->model;
  const int group = heads_in_group(model);
  int last_position = 0;
  for (int i = 0; i < count; i++)
    last_position = MAX(last_position, tokens[i].position + tokens[i].image.later_tokens_seen);
  for (int index = 0; index <= last_position / PAGE_TOKENS; index++) {
    for (int first = 0, end; first < count; first = MAX(end, first + 1)) {
      int visible = 0;
      for (end = first; end < count; end++) {
        const Visible seen = visible_in(attention, &tokens[end], index);
        if (seen.end <= seen.first || tokens[end].pages[index] != tokens[first].pages[index]) break;
        visible = MAX(visible, seen.end);
      }
      if (!visible) continue;
      float *page = tokens[first].pages[index];
      float *next = tokens[first].pages[MIN(index + 1, tokens[first].position / PAGE_TOKENS)];
      Visit visit = {tokens + first, first * group, (end - first) * group, index, visible,
                     values_in(page, model, attention->layer, kv_head),
                     keys_in(page, model, attention->layer, kv_head),
                     values_in(next, model, attention->layer, kv_head),
                     keys_in(next, model, attention->layer, kv_head)};
      visitor(attention, bundle, &visit);
    }
  }
}

static void attend_bundle(const void *data, int index, int thread) {
  const Job *job = data;
  const Attention *attention = &job->attention;
  const Model *model = attention->model;
  const int kv_head = index / job->bundle_count, first = job->first_tokens[index % job->bundle_count];
  const int count = job->first_tokens[index % job->bundle_count + 1] - first;
  const int group = heads_in_group(model), rows = count * group, size = model->head_size;
  const size_t stride = padded(model->heads * size), start = first * stride + (size_t)kv_head * group * size;

  Bundle bundle = {.rows = rows};
  bundle.queries = job->scratch + thread * chunks_for_thread(model, attention->token_count, attention->longest);
  bundle.weighted_values = bundle.queries + feature_chunks(model) * rows;
  bundle.exp_sums = bundle.weighted_values + feature_chunks(model) * rows;
  bundle.max_scores = bundle.exp_sums + rows;
  bundle.scores = bundle.max_scores + rows;
  memset(bundle.weighted_values, 0, (feature_chunks(model) + 1) * rows * sizeof(Chunk));
  for (int row = 0; row < rows; row++) {
    const float *query = attention->queries + start + row / group * stride + row % group * size;
    for (int feature = 0; feature < size; feature += CHUNK)
      for (int i = 0; i < MIN(CHUNK, size - feature); i++)
        bundle.queries[feature / CHUNK * rows + row][i] = query[feature + i] * model->attention_scale;
    for (int i = 0; i < CHUNK; i++) bundle.max_scores[row][i] = -INFINITY;
  }

  walk_pages(attention, kv_head, attention->tokens + first, count, &bundle, score_page);
  for (int row = 0; row < rows; row++)
    for (int i = 1; i < CHUNK; i++)
      bundle.max_scores[row][0] = MAX(bundle.max_scores[row][0], bundle.max_scores[row][i]);
  walk_pages(attention, kv_head, attention->tokens + first, count, &bundle, mix_page);

  for (int row = 0; row < rows; row++) {
    float total = 0, *output = attention->output + start + row / group * stride + row % group * size;
    for (int i = 0; i < CHUNK; i++) total += bundle.exp_sums[row][i];
    for (int feature = 0; feature < size; feature += CHUNK)
      for (int i = 0; i < MIN(CHUNK, size - feature); i++)
        output[feature + i] = bundle.weighted_values[feature / CHUNK * rows + row][i] / total;
  }
}

static bool share_a_page(const Token *a, const Token *b) {
  for (int page = 0; page <= MIN(a->position, b->position) / PAGE_TOKENS; page++)
    if (a->pages[page] == b->pages[page]) return true;
  return false;
}

/* Cut the tokens into bundles, and return how many there are. Tokens with no page in common gain nothing from one. */
static int choose_bundles(const Attention *attention, int *first_tokens) {
  const Token *tokens = attention->tokens;
  /* Smaller bundles are chosen where that is needed to give each thread two tasks. */
  int for_threads = CEIL_DIV(attention->token_count * attention->model->kv_heads, 2 * pool_size());
  int most = MIN(most_tokens_in_bundle(attention->model), for_threads), count = 0;
  for (int first = 0, end = 1; first < attention->token_count; first = end++) {
    while (end < attention->token_count && share_a_page(&tokens[first], &tokens[end])) end++;
    for (int size = even_part(end - first, most); first < end; first += size) first_tokens[count++] = first;
  }
  first_tokens[count] = attention->token_count;
  return count;
}

void attend_to_pages(const Attention *attention) {
  int *first_tokens = attention->scratch;
  Chunk *scratch = (Chunk *)((char *)attention->scratch + first_tokens_bytes(attention->token_count));
  Job job = {*attention, choose_bundles(attention, first_tokens), first_tokens, scratch};
  parallel_for(attention->model->kv_heads * job.bundle_count, attend_bundle, &job);
}

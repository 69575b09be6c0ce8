/* One forward pass: what Python asks for, and the working memory in which it runs. */
#pragma once
#include "model.h"

/* Consecutive tokens of one row. It must match Span in fused/structs.py. */
typedef struct {
  int past; /* how many tokens the row's pages already hold */
  int count;
  int logit_count; /* how many of its last tokens need logits */
  int page_count;
} Span;

/* It must match PassArguments in fused/structs.py. */
typedef struct {
  int span_count, token_count, page_count, logit_count; /* The last three are totals over the spans. */
  const Span *spans;
  const int *token_ids; /* each span's in turn */
  float *const *pages; /* each span's in turn */
  size_t page_floats; /* in every page */
  float *logits; /* (logit_count, padded(vocabulary)) */
  char *workspace;
  size_t workspace_bytes;
} PassArguments;

/* Each array has a row for each token. The comments give a row's size. */
typedef struct {
  const Model *model;
  int layer, token_count;
  int longest; /* the most tokens that any row holds after this pass */
  Token *tokens;
  float *rotations; /* head_size */
  float *residual, *normed; /* padded(width) */
  float *queries, *attended; /* padded(heads * head_size) */
  float *keys, *values; /* padded(kv_heads * head_size) */
  float *gate, *up; /* padded(mlp_width) */
  void *scratch; /* for whichever of attention and the projections is running */
} Pass;

/* Lay a pass out in the workspace. Returns false if any size or id is wrong. */
bool begin_pass(const Model *model, const PassArguments *arguments, Pass *pass);

/* Cutting linear layers into tasks, each of which multiplies a block of rows by one panel. */
#include "linear.h"

#include "../pool.h"
#include "products.h"

/* A block's inputs stay in the second-level cache while the panels go by. */
enum { BLOCK_ROWS = 96 };
/* Tiles are cut evenly, so each has at least half the rows that it could. */
enum { BLOCK_TILES = 2 * BLOCK_ROWS / QUANTISED_TILE_ROWS };

typedef struct {
  const Projection *projections;
  const float *input;
  int rows, inputs, group_size;
  int tile_rows, tiles, block_tiles; /* rows in a tile, tiles in all, and tiles in a block */
  int panels; /* of all the projections together */
  char *scratch;
} Job;

static size_t product_scratch_bytes(const Matrix *matrix, int rows) {
  return CEIL_DIV(rows, QUANTISED_TILE_ROWS) * tile_bytes(matrix->inputs);
}

/* What passes between an adapter's two matrices comes first in the scratch. */
static size_t low_rank_bytes(const Adapter *adapter, int rows) {
  return rows * padded(adapter->down.outputs) * sizeof(float);
}

size_t projection_scratch_bytes(const Matrix *matrix, int rows) {
  const Adapter *adapter = matrix->adapter;
  size_t bytes = product_scratch_bytes(matrix, rows);
  return adapter ? low_rank_bytes(adapter, rows) + MAX(bytes, product_scratch_bytes(&adapter->up, rows)) : bytes;
}

static int panel_count(const Projection *projection) { return padded(projection->matrix->outputs) / PANEL; }

static void lay_out_row(const void *data, int row, int thread) {
  const Job *job = data;
  const float *input = job->input + row * padded(job->inputs);
  char *tile = job->scratch + row / job->tile_rows * tile_bytes(job->inputs);
  if (job->group_size) lay_out_rounded(input, job->inputs, job->group_size, tile, row % job->tile_rows);
  else lay_out_floats(input, job->inputs, tile, row % job->tile_rows);
}

static void write_tile(const Projection *projection, int first_row, int rows, int panel, Sums sums) {
  const Matrix *matrix = projection->matrix;
  for (int r = 0; r < rows; r++) {
    float *output = projection->output + (first_row + r) * padded(matrix->outputs) + panel * PANEL;
    EACH_VECTOR(v) {
      floats result = sums[r][v];
      if (matrix->bias) result += load(matrix->bias + panel * PANEL + v * LANES);
      result *= projection->scale;
      if (projection->adds) result += load(output + v * LANES);
      store(output + v * LANES, result);
    }
  }
}

static void multiply_block(const void *data, int index, int thread) {
  const Job *job = data;
  const Projection *projection = job->projections;
  int panel = index % job->panels;
  while (panel >= panel_count(projection)) panel -= panel_count(projection++);
  const int first_tile = index / job->panels * job->block_tiles, first_row = first_tile * job->tile_rows;

  const Matrix *matrix = projection->matrix;
  const BlockProduct product = {matrix, matrix->panels + panel * panel_bytes(matrix),
                                job->scratch + first_tile * tile_bytes(job->inputs),
                                MIN(job->block_tiles * job->tile_rows, job->rows - first_row), job->tile_rows};
  Sums sums[BLOCK_TILES];
  (matrix->bits ? quantised_product : float_product)(&product, sums);
  for (int tile = 0; tile < tile_count(&product); tile++)
    write_tile(projection, first_row + tile * job->tile_rows, rows_in_tile(&product, tile), panel, sums[tile]);
}

static void multiply(const Projection *projections, int count, const float *input, int rows, void *scratch) {
  const Matrix *first = projections->matrix;
  Job job = {projections, input, rows, first->inputs, first->group_size, .scratch = scratch};
  job.tile_rows = even_part(rows, first->bits ? quantised_tile_rows(rows) : TILE_ROWS);
  job.tiles = CEIL_DIV(rows, job.tile_rows);
  job.block_tiles = even_part(job.tiles, BLOCK_ROWS / job.tile_rows);
  /* Projections share a job for as long as they want their input rounded in the same way. */
  int alike = 0;
  while (alike < count && projections[alike].matrix->group_size == job.group_size)
    job.panels += panel_count(&projections[alike++]);

  parallel_for(rows, lay_out_row, &job);
  parallel_for(CEIL_DIV(job.tiles, job.block_tiles) * job.panels, multiply_block, &job);
  if (alike < count) multiply(projections + alike, count - alike, input, rows, scratch);
}

void project(const Projection *projections, int count, const float *input, int rows, void *scratch) {
  multiply(projections, count, input, rows, scratch);
  for (const Projection *each = projections; each < projections + count; each++) {
    const Adapter *adapter = each->matrix->adapter;
    if (!adapter) continue;
    char *rest = (char *)scratch + low_rank_bytes(adapter, rows);
    multiply(&(Projection){&adapter->down, scratch, 1, false}, 1, input, rows, rest);
    multiply(&(Projection){&adapter->up, each->output, each->scale * adapter->scale, true}, 1, scratch, rows, rest);
  }
}

/* The term that turns logits into log probabilities. */
#include <math.h>

#include "exponential.h"

/* The sum runs in this many chains whatever the width of a vector, so every processor gives the same bits. */
enum { CHAINS = 32 };

static float highest(const float *values, int count) {
  floats highs = splat(-INFINITY);
  int i = 0;
  for (; i + LANES <= count; i += LANES) highs = maximum(load(values + i), highs);
  float high = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) high = MAX(highs[lane], high);
  for (; i < count; i++) high = MAX(values[i], high);
  return high;
}

KERNEL void add_exponentials(float *sums, const float *values, float high) {
  UNROLLED for (int i = 0; i < CHAINS; i += LANES)
    store(sums + i, load(sums + i) + exp_of_negative(load(values + i) - high));
}

/* log(sum(exp(values))) of (count) floats. It is not finite if they hold NaN or infinity, or if all are -infinity. */
EXPORT float log_sum_exp(const float *values, int count) {
  float high = highest(values, count), sums[CHAINS] = {0}, rest[CHAINS];
  if (!isfinite(high)) return high;
  int first = 0;
  for (; first + CHAINS <= count; first += CHAINS) add_exponentials(sums, values + first, high);
  for (int i = 0; i < CHAINS; i++) rest[i] = first + i < count ? values[first + i] : -INFINITY;
  add_exponentials(sums, rest, high);
  double total = 0;
  for (int i = 0; i < CHAINS; i++) total += sums[i];
  return high + log(total);
}

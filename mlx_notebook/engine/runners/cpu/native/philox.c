/* The random bits of the tokens that might be drawn. They are those that NumPy's Philox gives, which can only make every token's.
 *
 * The generator is Philox4x64-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC11).
 */
#include "common.h"

enum { TOKENS_IN_BLOCK = 8 };

static void scramble(uint64_t words[4], uint64_t seed) {
  uint64_t key_low = seed, key_high = 0;
  for (int round = 0; round < 10; round++, key_low += 0x9E3779B97F4A7C15u, key_high += 0xBB67AE8584CAA73Bu) {
    const __uint128_t first = (__uint128_t)0xD2E7470EE14C6C93u * words[0];
    const __uint128_t second = (__uint128_t)0xCA5A826395121157u * words[2];
    words[0] = second >> 64 ^ words[1] ^ key_low;
    words[2] = first >> 64 ^ words[3] ^ key_high;
    words[1] = second;
    words[3] = first;
  }
}

/* As Noise.contenders in decoding/noise.py, for (size) logits. Returns how many ids and bits it wrote. */
EXPORT int find_contenders(uint64_t seed, uint64_t turn, uint64_t position, const float *logits, int size, float lowest,
                           float near, uint32_t lucky_bits, int32_t *ids, uint32_t *bits) {
  int found = 0;
  for (int first = 0; first < size; first += TOKENS_IN_BLOCK) {
    const int count = MIN(TOKENS_IN_BLOCK, size - first);
    int passing = 0;
    for (int i = 0; i < count; i++) passing += logits[first + i] >= lowest;
    if (!passing) continue;
    /* NumPy adds 1 to its counter before each block. */
    uint64_t words[4] = {first / TOKENS_IN_BLOCK + 1, 0, position, turn};
    scramble(words, seed);
    for (int i = 0; i < count; i++) {
      const uint32_t own = words[i / 2] >> i % 2 * 32;
      if ((own >= lucky_bits || logits[first + i] >= near) && logits[first + i] >= lowest) {
        ids[found] = first + i;
        bits[found++] = own;
      }
    }
  }
  return found;
}

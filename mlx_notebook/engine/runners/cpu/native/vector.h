/* The vector operations over which every kernel is written, in a form for each instruction set.
 *
 * The portable form, which comes last, says what each operation means. Every form gives the same bits in each lane.
 * A tile of a product holds TILE_ROWS x PANEL_VECTORS sums, which is as many as the form's registers allow. A
 * quantised product needs more registers for unpacking, so its tile has fewer rows.
 */
#pragma once
#include "common.h"

#if defined(PORTABLE_LANES)
enum { LANES = PORTABLE_LANES, PANEL_VECTORS = 2, TILE_ROWS = 12, QUANTISED_TILE_ROWS = 8 };
#elif defined(__AVX512BW__)
#include <immintrin.h>
enum { LANES = 16, PANEL_VECTORS = 2, TILE_ROWS = 12, QUANTISED_TILE_ROWS = 8 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, PANEL_VECTORS = 2, TILE_ROWS = 6, QUANTISED_TILE_ROWS = 4 };
#elif defined(__ARM_NEON)
#include <arm_neon.h>
enum { LANES = 4, PANEL_VECTORS = 4, TILE_ROWS = 5, QUANTISED_TILE_ROWS = 4 };
#else
#error "Compile for AVX2, AVX-512 or NEON, or define PORTABLE_LANES."
#endif

/* The compiler supplies arithmetic, shifts and comparisons on these. They need no more alignment than one lane. */
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

/* The value of one IEEE half-precision number. */
static inline float half_to_float(uint16_t half) {
  union { uint32_t bits; float value; } result = {(uint32_t)(half & 0x7fff) << 13};
  /* Multiplying moves the exponent from one format's bias to the other's, and is right for subnormals too. */
  if ((half & 0x7c00) == 0x7c00) result.bits |= 0x7f800000;
  else result.value *= 0x1p112f;
  return half & 0x8000 ? -result.value : result.value;
}

#if !defined(PORTABLE_LANES) && defined(__AVX512BW__)

KERNEL floats splat(float x) { return _mm512_set1_ps(x); }
KERNEL floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
KERNEL floats maximum(floats a, floats b) { return _mm512_max_ps(a, b); }
KERNEL floats widen_halves(halves x) { return _mm512_cvtph_ps((__m256i)x); }
KERNEL ints add_pair_products(ints sums, words pairs, int32_t pair) {
#ifdef __AVX512VNNI__
  /* Given the intrinsic for this instruction, GCC copies the sums from register to register, and spills some. */
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(pairs), "v"(_mm512_set1_epi32(pair)));
#else
  sums += (ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi32(pair));
  __asm__("" : "+v"(sums)); /* The AVX2 form says why. */
#endif
  return sums;
}

#elif !defined(PORTABLE_LANES) && defined(__AVX2__)

KERNEL floats splat(float x) { return _mm256_set1_ps(x); }
KERNEL floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
KERNEL floats maximum(floats a, floats b) { return _mm256_max_ps(a, b); }
KERNEL floats widen_halves(halves x) { return _mm256_cvtph_ps((__m128i)x); }
KERNEL ints add_pair_products(ints sums, words pairs, int32_t pair) {
  sums += (ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi32(pair));
  /* Without this empty instruction, GCC puts the additions off and keeps the products on the stack. */
  __asm__("" : "+x"(sums));
  return sums;
}

#elif !defined(PORTABLE_LANES)

KERNEL floats splat(float x) { return vdupq_n_f32(x); }
KERNEL floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
KERNEL floats maximum(floats a, floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
KERNEL floats widen_halves(halves x) { return vcvt_f32_f16((float16x4_t)x); }
KERNEL ints add_pair_products(ints sums, words pairs, int32_t pair) {
  int16x8_t a = (int16x8_t)pairs, b = (int16x8_t)vdupq_n_s32(pair);
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#else

/* x in every lane. */
KERNEL floats splat(float x) {
  floats result = {0};
  for (int i = 0; i < LANES; i++) result[i] = x;
  return result;
}

/* a * b + c, rounded once. */
KERNEL floats multiply_add(floats a, floats b, floats c) {
  for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

/* The greater of a and b, or b if either is not a number. */
KERNEL floats maximum(floats a, floats b) {
  for (int i = 0; i < LANES; i++) b[i] = a[i] > b[i] ? a[i] : b[i];
  return b;
}

/* Half-precision numbers as floats. */
KERNEL floats widen_halves(halves x) {
  floats result = {0};
  for (int i = 0; i < LANES; i++) result[i] = half_to_float(x[i]);
  return result;
}

/* Each word holds two 16-bit integers. Add the dot product of a lane's two with the two in `pair`. */
KERNEL ints add_pair_products(ints sums, words pairs, int32_t pair) {
  for (int i = 0; i < LANES; i++)
    sums[i] += (int16_t)pairs[i] * (int16_t)pair + (int16_t)(pairs[i] >> 16) * (int16_t)(pair >> 16);
  return sums;
}

#endif

KERNEL floats load(const float *from) { return *(const floats *)from; }
KERNEL void store(float *to, floats x) { *(floats *)to = x; }

/* `where` is the result of a comparison. */
KERNEL floats choose(ints where, floats yes, floats no) { return (floats)((where & (ints)yes) | (~where & (ints)no)); }

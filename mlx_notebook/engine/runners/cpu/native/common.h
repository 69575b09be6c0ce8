/* What every file of the library uses. Only EXPORT names are visible to Python. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* A kernel is inlined with constant sizes and its loops are unrolled, so that its sums stay in registers. */
#define KERNEL static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { CACHE_LINE = 64 };

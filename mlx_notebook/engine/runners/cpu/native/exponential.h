/* The exponential and the sigmoid. They are written out because a maths library's last bit differs between machines. */
#pragma once
#include "vector.h"

/* Adding 1.5 * 2^23 to a small float rounds it to an integer, which the sum then holds in its low bits. */
static const float ROUNDER = 0x1.8p23f;

/* e^x for x <= 0, as 2^n * e^r with a Taylor series for the small r. Below -80 it gives 0. */
KERNEL floats exp_of_negative(floats x) {
  floats rounded = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = rounded - ROUNDER;
  /* ln 2 is subtracted in two parts, so that the first product is exact. */
  floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  const float coefficients[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  floats series = splat(1.f / 720);
  UNROLLED for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(coefficients[i]));
  floats power_of_two = (floats)(((words)rounded + 127) << 23);
  return choose(x < -80.f, splat(0), series * power_of_two);
}

/* It uses e^-|x|, which cannot overflow. */
KERNEL floats sigmoid_of(floats x) {
  floats small = exp_of_negative(choose(x < 0.f, x, -x));
  return choose(x < 0.f, small, splat(1)) / (small + 1);
}

// The exact GELU, x Phi(x), by way of the normal distribution's tail. That keeps its relative accuracy for
// negative x, where 1 + erf cancels. cpu/vector/vmath.h is the same on vectors.
#pragma once

#include "kernels/numerics/scalar.h"

// Phi(-a) / exp(-a^2 / 2) = t * series(t), with t = 1 / (1 + NORMAL_TAIL_SLOPE a): a minimax fit.
#define NORMAL_TAIL_SLOPE 0.35f
#define NORMAL_TAIL_SERIES                                                                                   \
    { 0.0458325713f, -0.189131439f, 0.218319444f, 0.003314438f, 0.145430792f, 0.136425842f, 0.139808423f }
enum { NORMAL_TAIL_TERMS = 7 };
#define NORMAL_PEAK 0.398942280f // 1 / sqrt(2 pi)

NUMERIC float normal_bell(float x) { return exp2f(x * (float)(-0.5 / LN2) * x); }

NUMERIC float normal_tail_ratio(float x) {
    const float series[NORMAL_TAIL_TERMS] = NORMAL_TAIL_SERIES, t = 1 / fmaf(fabsf(x), NORMAL_TAIL_SLOPE, 1);
    float sum = series[0];
    for (int i = 1; i < NORMAL_TAIL_TERMS; i++) sum = fmaf(sum, t, series[i]);
    return sum * t;
}

NUMERIC float gelu_value(float x) {
    return fmaf(-fabsf(x) * normal_tail_ratio(x), normal_bell(x), fmaxf(x, 0));
}

// Phi(x) + x phi(x). Its values at x and -x add up to 1.
NUMERIC float gelu_derivative(float x) {
    const float left = fmaf(fabsf(x), -NORMAL_PEAK, normal_tail_ratio(x)) * normal_bell(x);
    return x < 0 ? left : 1 - left;
}

// GPT-2's approximation, x (1 + tanh(z / 2)) / 2 with z = x (LINEAR + CUBIC x^2). That is x sigmoid(z), which
// does not cancel. Past LIMIT the sigmoid is 0 or 1 in fp32, and the cube must not overflow.
#define TANH_GELU_LINEAR 1.595769122f // 2 sqrt(2 / pi)
#define TANH_GELU_CUBIC (TANH_GELU_LINEAR * 0.044715f)
#define TANH_GELU_LIMIT 16.0f

// The value, or with `slope` the derivative.
NUMERIC float tanh_gelu(float x, bool slope) {
    const float a = fminf(fabsf(x), TANH_GELU_LIMIT),
                e = expf(-a * fmaf(a * a, TANH_GELU_CUBIC, TANH_GELU_LINEAR));
    const float upper = 1 / (1 + e), lower = e * upper; // the sigmoid at |z| and at -|z|
    if (!slope) return x * (x < 0 ? lower : upper);
    const float left = lower * (1 - a * fmaf(a * a, 3 * TANH_GELU_CUBIC, TANH_GELU_LINEAR) * upper);
    return x != x ? x : x < 0 ? left : 1 - left;
}

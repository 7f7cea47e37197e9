// The exact GELU, x Phi(x), is computed from the normal distribution's tail.
// That keeps its relative accuracy for negative x, where 1 + erf cancels.
// This file has only the constants: the arithmetic is in cpu/vector/vmath.h and cuda/gelu.cuh.
#pragma once

#include "kernels/numerics/scalar.h"

// The series is a minimax fit of Phi(-a) / exp(-a^2 / 2) = t * series(t),
// with t = 1 / (1 + NORMAL_TAIL_SLOPE a).
#define NORMAL_TAIL_SLOPE 0.35f
#define NORMAL_TAIL_SERIES                                                                                   \
    { 0.0458325713f, -0.189131439f, 0.218319444f, 0.003314438f, 0.145430792f, 0.136425842f, 0.139808423f }
enum { NORMAL_TAIL_TERMS = 7 };
#define NORMAL_PEAK 0.398942280f // 1 / sqrt(2 pi)

// GPT-2's approximation is x (1 + tanh(z / 2)) / 2, with z = x (LINEAR + CUBIC x^2). It equals
// x sigmoid(z), which does not cancel. |x| is clamped to LIMIT, where the sigmoid is already 0 or 1 in
// fp32, so that the cube cannot overflow.
#define TANH_GELU_LINEAR 1.595769122f // 2 sqrt(2 / pi)
#define TANH_GELU_CUBIC (TANH_GELU_LINEAR * 0.044715f)
#define TANH_GELU_LIMIT 16.0f

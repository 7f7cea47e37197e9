// These functions compute GELU and its derivative, by the formulas of numerics/gelu.h.
#pragma once

#include "kernels/cuda/pack.cuh"
#include "kernels/numerics/gelu.h"

DEVICE float normal_bell(float x) { return exp2f(x * (float)(-0.5 / LN2) * x); }

DEVICE float normal_tail_ratio(float x) {
    const float series[NORMAL_TAIL_TERMS] = NORMAL_TAIL_SERIES;
    const float t = quick_reciprocal(fmaf(fabsf(x), NORMAL_TAIL_SLOPE, 1));
    float sum = series[0];
    UNROLLED for (int i = 1; i < NORMAL_TAIL_TERMS; i++) sum = fmaf(sum, t, series[i]);
    return sum * t;
}

// The derivative is Phi(x) + x phi(x). Its values at x and -x add up to 1.
template <bool SLOPE> DEVICE float exact_gelu(float x) {
    if (!SLOPE) return fmaf(-fabsf(x) * normal_tail_ratio(x), normal_bell(x), fmaxf(x, 0));
    const float left = fmaf(fabsf(x), -NORMAL_PEAK, normal_tail_ratio(x)) * normal_bell(x);
    return x < 0 ? left : 1 - left;
}

template <bool SLOPE> DEVICE float tanh_gelu(float x) {
    constexpr float CUBIC = (float)(-TANH_GELU_CUBIC / LN2), LINEAR = (float)(-TANH_GELU_LINEAR / LN2);
    const float a = fminf(fabsf(x), TANH_GELU_LIMIT), e = exp2f(a * fmaf(a * a, CUBIC, LINEAR));
    const float upper = quick_reciprocal(1 + e), lower = e * upper; // the sigmoid at |z| and at -|z|
    if (!SLOPE) return x * (x < 0 ? lower : upper);
    const float left = lower * fmaf(-a * fmaf(a * a, 3 * TANH_GELU_CUBIC, TANH_GELU_LINEAR), upper, 1);
    return x != x ? x : x < 0 ? left : 1 - left;
}

template <bool SLOPE> DEVICE Pack gelu(Pack x, bool by_tanh) {
    if (by_tanh)
        EACH_IN_PACK(i) x.v[i] = tanh_gelu<SLOPE>(x.v[i]);
    else
        EACH_IN_PACK(i) x.v[i] = exact_gelu<SLOPE>(x.v[i]);
    return x;
}

// These functions compute exp, GELU and the sigmoid on vectors. The polynomials are minimax fits of the
// relative error. Each function is a long chain of dependent operations, so it works on several vectors in
// lockstep: the processor's out-of-order window is too short to overlap one chain with the next.
#pragma once

#include "kernels/cpu/vector/simd.h"
#include "kernels/numerics/gelu.h"

enum { WAYS = 4 };
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument
#define EACH_WAY(w) UNROLLED for (int w = 0; w < ways; w++)

// Adding this rounds a number to an integer n, and leaves n + 127 in the low bits of the sum.
#define EXPONENT_SHIFTER (0x1.8p23f + F32_BIAS)

// x = 2^n exp(factor * x), where |factor * x| <= ln(2) / 2 and `shifted` = n + EXPONENT_SHIFTER.
// The result is 0 for n = -127.
INLINE void vexp_reduced(vfloat *x, const vfloat *shifted, const double factor, const int ways) {
    const double square = factor * factor;
    const float series[] = {(float)(0.00829031764 * square * square * factor),
                            (float)(0.0418979875 * square * square),
                            (float)(0.166676365 * square * factor),
                            (float)(0.499991491 * square),
                            (float)(0.999999707 * factor),
                            1};
    vfloat sum[WAYS];
    EACH_WAY(w) sum[w] = vsplat(series[0]);
    UNROLLED for (int i = 1; i < 6; i++) EACH_WAY(w) sum[w] = vfma(sum[w], x[w], vsplat(series[i]));
    EACH_WAY(w) x[w] = sum[w] * (vfloat)((vuint)shifted[w] << F32_MANTISSA_BITS);
}

// x = exp(x) within 3 ULP, for x up to about 0. A result below 2^-126.5 becomes 0, and NaN stays NaN.
INLINE void vexp(vfloat *x, const int ways) {
    vfloat shifted[WAYS];
    EACH_WAY(w) x[w] = vmax(vsplat(-88), x[w]);
    EACH_WAY(w) shifted[w] = vfma(x[w], vsplat((float)(1 / LN2)), vsplat(EXPONENT_SHIFTER));
    // x becomes x - n ln 2. ln 2 is split in two parts, and the first has an exact product with n.
    EACH_WAY(w) x[w] = vfma(shifted[w] - EXPONENT_SHIFTER, vsplat(-0.693359375f), x[w]);
    EACH_WAY(w) x[w] = vfma(shifted[w] - EXPONENT_SHIFTER, vsplat(2.12194440e-4f), x[w]);
    vexp_reduced(x, shifted, 1, ways);
}

// For a = |x|: bell = exp(-a^2 / 2), and ratio = Phi(-a) / bell.
INLINE void vnormal_tail(vfloat *ratio, vfloat *bell, const vfloat *x, const int ways) {
    static const float series[] = NORMAL_TAIL_SERIES;
    vfloat t[WAYS], shifted[WAYS];
    // In base 2 the reduction needs no multiplication, and x^2 is rounded either way.
    EACH_WAY(w) bell[w] = vmax(vsplat(-F32_BIAS), x[w] * (float)(-0.5 / LN2) * x[w]);
    EACH_WAY(w) shifted[w] = bell[w] + EXPONENT_SHIFTER;
    EACH_WAY(w) bell[w] -= shifted[w] - EXPONENT_SHIFTER;
    EACH_WAY(w) t[w] = 1 / vfma((vfloat)vmagnitude(x[w]), vsplat(NORMAL_TAIL_SLOPE), vsplat(1));
    vexp_reduced(bell, shifted, LN2, ways);
    EACH_WAY(w) ratio[w] = vsplat(series[0]);
    UNROLLED for (int i = 1; i < NORMAL_TAIL_TERMS; i++) EACH_WAY(w) ratio[w] =
        vfma(ratio[w], t[w], vsplat(series[i]));
    EACH_WAY(w) ratio[w] *= t[w];
}

// x = x Phi(x), which is max(x, 0) - |x| Phi(-|x|).
INLINE void vgelu(vfloat *x, const int ways) {
    vfloat ratio[WAYS], bell[WAYS];
    vnormal_tail(ratio, bell, x, ways);
    EACH_WAY(w) x[w] = vfma((vfloat)((vuint)x[w] | F32_SIGN) * ratio[w], bell[w], vmax(vsplat(0), x[w]));
}

// x = Phi(x) + x phi(x). Its values at x and -x add up to 1.
INLINE void vgelu_slope(vfloat *x, const int ways) {
    vfloat ratio[WAYS], bell[WAYS];
    vnormal_tail(ratio, bell, x, ways);
    EACH_WAY(w) {
        const vfloat left = vfma((vfloat)vmagnitude(x[w]), vsplat(-NORMAL_PEAK), ratio[w]) * bell[w];
        x[w] = vselect(x[w] < 0, left, 1 - left);
    }
}

// x = GPT-2's tanh approximation of GELU at x, or with `slope`, its derivative.
INLINE void vtanh_gelu(vfloat *x, const bool slope, const int ways) {
    vfloat a[WAYS], e[WAYS];
    EACH_WAY(w) a[w] = vmin(vsplat(TANH_GELU_LIMIT), (vfloat)vmagnitude(x[w]));
    EACH_WAY(w) e[w] = -a[w] * vfma(a[w] * a[w], vsplat(TANH_GELU_CUBIC), vsplat(TANH_GELU_LINEAR));
    vexp(e, ways);
    EACH_WAY(w) {
        const vfloat upper = 1 / (1 + e[w]), lower = e[w] * upper;
        const vfloat steepness = vfma(a[w] * a[w], vsplat(3 * TANH_GELU_CUBIC), vsplat(TANH_GELU_LINEAR));
        const vfloat left = lower * (1 - a[w] * steepness * upper);
        x[w] = slope ? vselect(x[w] < 0, left, 1 - left) : x[w] * vselect(x[w] < 0, lower, upper);
    }
}

// sigmoid = 1 / (1 + exp(-x)), and rest = 1 - sigmoid.
// Both come from exp(-|x|), so neither cancels or overflows.
INLINE void vsigmoid(vfloat *sigmoid, vfloat *rest, const vfloat *x, const int ways) {
    vfloat e[WAYS];
    EACH_WAY(w) e[w] = (vfloat)((vuint)x[w] | F32_SIGN);
    vexp(e, ways);
    EACH_WAY(w) {
        const vfloat upper = 1 / (1 + e[w]), lower = e[w] * upper;
        sigmoid[w] = vselect(x[w] < 0, lower, upper);
        rest[w] = vselect(x[w] < 0, upper, lower);
    }
}

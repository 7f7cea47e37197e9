// exp and GELU on vectors. The polynomials are minimax fits of the relative error.
#pragma once

#include "kernels/cpu/vector/simd.h"

// These functions are long chains of dependent operations, so they work on several vectors in lockstep:
// the processor's window is too short to overlap one chain with the next by itself.
enum { WAYS = 4 };
#define EACH_WAY(w) UNROLLED for (int w = 0; (w) < ways; (w)++)

// x = exp(x), for x <= 0 or about so, within 2 ulp. Below 2^-126.5 it gives 0. NaN stays NaN.
INLINE void vexp(vfloat *x, const int ways) {
    static const float series[] = {0.00829031764f, 0.0418979875f, 0.166676365f, 0.499991491f, 0.999999707f, 1};
    // Adding `shifter` rounds x / ln 2 to an integer n and leaves n + 127 in the low bits of the sum.
    const vfloat shifter = vsplat(0x1.8p23f + F32_BIAS);
    vfloat n[WAYS], power[WAYS];
    EACH_WAY(w) x[w] = vmax(vsplat(-88), x[w]);
    EACH_WAY(w) n[w] = vfma(x[w], vsplat(1.44269504f), shifter);
    EACH_WAY(w) power[w] = (vfloat)((vuint)n[w] << F32_MANTISSA_BITS);
    EACH_WAY(w) n[w] -= shifter;
    EACH_WAY(w) x[w] = vfma(n[w], vsplat(-0.693359375f), x[w]); // ln 2 in two parts; this product is exact
    EACH_WAY(w) x[w] = vfma(n[w], vsplat(2.12194440e-4f), x[w]);
    EACH_WAY(w) n[w] = vsplat(series[0]);
    UNROLLED for (int i = 1; i < 6; i++) EACH_WAY(w) n[w] = vfma(n[w], x[w], vsplat(series[i]));
    EACH_WAY(w) x[w] = n[w] * power[w];
}

// For a = |x|: bell = exp(-a^2 / 2), and ratio = Phi(-a) / bell as a polynomial in 1 / (1 + 0.35 a).
// Going through the tail keeps GELU's relative accuracy for negative x, where 1 + erf cancels.
INLINE void vnormal_tail(vfloat *ratio, vfloat *bell, const vfloat *x, const int ways) {
    static const float series[] = {0.0458325713f, -0.189131439f, 0.218319444f, 0.003314438f,
                                   0.145430792f,  0.136425842f,  0.139808423f};
    vfloat t[WAYS];
    EACH_WAY(w) t[w] = 1 / vfma((vfloat)vmagnitude(x[w]), vsplat(0.35f), vsplat(1));
    EACH_WAY(w) bell[w] = x[w] * -0.5f * x[w];
    vexp(bell, ways);
    EACH_WAY(w) ratio[w] = vsplat(series[0]);
    UNROLLED for (int i = 1; i < 7; i++) EACH_WAY(w) ratio[w] = vfma(ratio[w], t[w], vsplat(series[i]));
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
        const vfloat left = vfma((vfloat)vmagnitude(x[w]), vsplat(-0.398942280f), ratio[w]) * bell[w];
        x[w] = vselect(x[w] < 0, left, 1 - left);
    }
}

// How NVIDIA's tensor cores add (Khattak and Mikaitis, arXiv 2512.07004; MMA-Sim, arXiv 2511.10909).
//
// A dot product goes along k in blocks. In each, the exact products and the running sum are aligned to the
// largest of them, and cut toward zero. That is a bias, so its error grows with the length of the sum.
#pragma once

#include "kernels/numerics/format.h"

typedef struct {
    int products;      // in a block
    int fraction_bits; // that the terms keep below the largest one's exponent
} TensorCore;

// A subnormal has the exponent of its format's smallest normal value.
NUMERIC int tensor_core_exponent(Format f, float value) {
    return (int)(max_i64(magnitude_bits(value), format_min_normal_bits(f)) >> F32_MANTISSA_BITS) - F32_BIAS;
}

// sum + a . b, for one block of `count` values in those formats. Infinities and NaNs add as usual.
NUMERIC float tensor_core_block(TensorCore core, float sum, const float *a, Format a_format, const float *b,
                                Format b_format, int count) {
    const int none = -1000;
    int top = sum != 0 ? tensor_core_exponent(FORMAT_FP32, sum) : none;
    double plain = sum;
    for (int i = 0; i < count; i++) {
        plain += (double)a[i] * b[i];
        if (a[i] == 0 || b[i] == 0) continue;
        // A product is not normalized: 1.5 x 1.5 has the exponent 0.
        top = (int)max_i64(top, tensor_core_exponent(a_format, a[i]) + tensor_core_exponent(b_format, b[i]));
    }
    if (top == none || !isfinite(plain)) return (float)plain;

    const double to_units = ldexp(1.0, core.fraction_bits - top);
    int64_t units = (int64_t)(sum * to_units);
    for (int i = 0; i < count; i++) units += (int64_t)((double)a[i] * b[i] * to_units);
    // The result keeps as many bits after its own leading one, or all that fp32 has.
    const int64_t too_long = (int64_t)2 << min_i64(core.fraction_bits, F32_MANTISSA_BITS);
    int64_t gap = 1;
    while (units >= too_long * gap || -units >= too_long * gap) gap *= 2;
    return (float)((double)(units - units % gap) / to_units);
}

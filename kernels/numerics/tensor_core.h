// This models how NVIDIA's tensor cores add.
// It follows Khattak and Mikaitis (arXiv 2512.07004), and MMA-Sim (arXiv 2511.10909).
//
// A dot product goes along k in blocks. In each block, the exact products and the running sum are aligned to
// the largest of them, and truncated toward zero. That is a bias, so the error grows with the sum's length.
#pragma once

#include "kernels/numerics/format.h"

typedef struct {
    int products;      // products per block
    int fraction_bits; // bits that each term keeps below the largest term's exponent
} TensorCore;

// A subnormal has the exponent of its format's smallest normal value.
NUMERIC int tensor_core_exponent(Format f, float value) {
    return (int)(max_i64(magnitude_bits(value), format_min_normal_bits(f)) >> F32_MANTISSA_BITS) - F32_BIAS;
}

// Returns sum + a . b for one block of `count` values in those formats. Infinities and NaNs add as usual.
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
    // The result keeps `fraction_bits` bits after its own leading one, or as many as fp32 has.
    const int64_t too_long = (int64_t)2 << min_i64(core.fraction_bits, F32_MANTISSA_BITS);
    int64_t ulp = 1;
    while (units >= too_long * ulp || -units >= too_long * ulp) ulp *= 2;
    return (float)((double)(units - units % ulp) / to_units);
}

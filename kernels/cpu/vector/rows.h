// These helpers do arithmetic on fp32 rows of any length.
#pragma once

#include "kernels/cpu/vector/simd.h"

// Runs the statement once per vector of a row. It declares the variables that `c` and `n` name: the
// vector's first column, and its number of lanes in use. The statement is compiled twice, so that whole
// vectors pay nothing for the tail.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares its arguments
#define EACH_VECTOR(c, n, length, ...)                                                                       \
    do {                                                                                                     \
        const int64_t row_end = (length);                                                                    \
        int64_t c = 0;                                                                                       \
        _Pragma("GCC unroll 2") for (const int64_t n = LANES; c + n <= row_end; c += n) { __VA_ARGS__; }     \
        const int64_t n = row_end - c;                                                                       \
        if (n > 0) {                                                                                         \
            __VA_ARGS__;                                                                                     \
        }                                                                                                    \
    } while (0)
// NOLINTEND(bugprone-macro-parentheses)

// Returns v with its lanes from n on set to `filler`.
INLINE vfloat vfirst_or(vfloat v, int64_t n, float filler) {
    return n >= LANES ? v : vselect(vlane_numbers() < (int32_t)n, v, vsplat(filler));
}

INLINE void row_copy(float *out, const float *in, int64_t length) {
    EACH_VECTOR(c, n, length, vstore_first(out + c, vload_first(in + c, n), n));
}

INLINE void row_add(float *out, const float *a, const float *b, int64_t length) {
    EACH_VECTOR(c, n, length, vstore_first(out + c, vload_first(a + c, n) + vload_first(b + c, n), n));
}

INLINE void row_multiply(float *out, const float *a, const float *b, int64_t length) {
    EACH_VECTOR(c, n, length, vstore_first(out + c, vload_first(a + c, n) * vload_first(b + c, n), n));
}

INLINE void row_scale(float *out, const float *in, float factor, int64_t length) {
    EACH_VECTOR(c, n, length, vstore_first(out + c, vload_first(in + c, n) * factor, n));
}

INLINE float row_dot(const float *a, const float *b, int64_t length) {
    vfloat sum = {0};
    EACH_VECTOR(c, n, length, sum = vfma(vload_first(a + c, n), vload_first(b + c, n), sum));
    return vsum(sum);
}

// Divides a row by its RMS, and returns the factor.
INLINE float row_normalize(float *out, const float *in, int64_t length, float epsilon) {
    const float factor = 1 / sqrtf(row_dot(in, in, length) / (float)length + epsilon);
    row_scale(out, in, factor, length);
    return factor;
}

// Given that function's result y and its factor: dx = factor * (dy - y * mean(dy * y)).
INLINE void row_normalize_backward(float *dx, const float *dy, const float *y, float factor, int64_t length) {
    const float along = row_dot(dy, y, length) / (float)length;
    EACH_VECTOR(c, n, length,
                vstore_first(dx + c, (vload_first(dy + c, n) - vload_first(y + c, n) * along) * factor, n));
}

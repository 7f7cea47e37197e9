// These definitions let the headers of this folder compile both as C11 and as CUDA.
#pragma once

#include <math.h>
#include <stdalign.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define NUMERIC static inline __host__ __device__
#else
#define NUMERIC static inline
#endif

#define PI 3.14159265358979323846
#define LN2 0.693147180559945309

#define F32_SIGN 0x80000000u
#define F32_MAGNITUDE 0x7FFFFFFFu
#define F32_INFINITY 0x7F800000u
#define F32_MANTISSA_BITS 23
#define F32_BIAS 127

NUMERIC uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

NUMERIC float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Magnitudes compare as their bits do, with infinity above all finite values and NaN above infinity.
NUMERIC uint32_t magnitude_bits(float value) { return float_bits(value) & F32_MAGNITUDE; }

NUMERIC int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
NUMERIC int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }
NUMERIC int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
NUMERIC int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

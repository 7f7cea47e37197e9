// These counts tell what a cast did to its values. Only the cast sees both sides of the rounding, so it alone
// can tell a gradient that underflowed from one that really is zero.
#pragma once

#include "kernels/numerics/format.h"
#include "kernels/numerics/histogram.h"

typedef struct {
    uint64_t nonzero;        // inputs that were not zero
    uint64_t flushed;        // non-zero inputs that rounded to zero
    uint64_t subnormal;      // inputs that rounded to a subnormal
    uint64_t overflowed;     // finite inputs that rounded past the range, and were clipped or made non-finite
    uint64_t nonfinite;      // inputs that were already infinite or NaN
    uint32_t amax_bits;      // the amax: the largest finite input magnitude before any scale, as fp32 bits
    HistogramBin *histogram; // the histogram of an unscaled cast's inputs; NULL except during a trace
} CastCounts;

NUMERIC void cast_counts_add(CastCounts *sum, const CastCounts *part) {
    sum->nonzero += part->nonzero;
    sum->flushed += part->flushed;
    sum->subnormal += part->subnormal;
    sum->overflowed += part->overflowed;
    sum->nonfinite += part->nonfinite;
    if (part->amax_bits > sum->amax_bits) sum->amax_bits = part->amax_bits;
}

// Each limit is the bits of the largest fp32 magnitude that still rounds to zero, to a subnormal, or to a
// finite value. They let a cast count by comparing integers.
typedef struct {
    uint32_t zero, subnormal, finite;
} CastLimits;

// `f` must have less precision than fp32, so that the midpoints between its codes are fp32 values.
NUMERIC CastLimits cast_limits(Format f) {
    const float half_ulp = format_decode(f, 1) / 2;
    const uint32_t top_half_ulp = 1u << (F32_MANTISSA_BITS - format_mantissa_bits(f)) >> 1;
    CastLimits limits; // a tie goes to the even code
    limits.zero = float_bits(half_ulp);
    limits.subnormal = float_bits(float_from_bits(format_min_normal_bits(f)) - half_ulp) - 1;
    if (format_is_integer(f)) limits.subnormal = limits.zero;
    limits.finite =
        float_bits(format_largest(f)) + top_half_ulp - (top_half_ulp > 0 && (format_largest_code(f) & 1));
    return limits;
}

// Counts the cast of `value * scale`.
NUMERIC void cast_count(CastCounts *counts, CastLimits limits, float value, float scale) {
    const uint32_t input = magnitude_bits(value), scaled = magnitude_bits(value * scale);
    if (input == 0) return;
    counts->nonzero++;
    if (input >= F32_INFINITY) {
        counts->nonfinite++;
        return;
    }
    counts->flushed += scaled <= limits.zero;
    counts->subnormal += scaled > limits.zero && scaled <= limits.subnormal;
    counts->overflowed += scaled > limits.finite;
    if (input > counts->amax_bits) counts->amax_bits = input;
}

// What a cast did to the values that went through it. Only the cast sees both sides of the rounding, so it
// alone can tell a gradient that underflowed from one that really is zero.
#pragma once

#include "kernels/numerics/format.h"
#include "kernels/numerics/histogram.h"

typedef struct {
    uint64_t nonzero;        // inputs that were not zero
    uint64_t flushed;        // of those, the ones that rounded to zero
    uint64_t subnormal;      // ... that rounded to a subnormal
    uint64_t overflowed;     // ... that were finite and rounded past the range: clipped, or made infinite
    uint64_t nonfinite;      // ... that were infinite or NaN already
    uint32_t amax_bits;      // the largest finite input magnitude, before any scale
    HistogramBin *histogram; // of an unscaled cast's inputs. It is NULL except while a trace is taken
} CastCounts;

NUMERIC void cast_counts_add(CastCounts *sum, const CastCounts *part) {
    sum->nonzero += part->nonzero;
    sum->flushed += part->flushed;
    sum->subnormal += part->subnormal;
    sum->overflowed += part->overflowed;
    sum->nonfinite += part->nonfinite;
    if (part->amax_bits > sum->amax_bits) sum->amax_bits = part->amax_bits;
}

// The largest fp32 magnitude, as bits, that still has each outcome. They let a cast count by comparing.
typedef struct {
    uint32_t zero, subnormal, finite;
} CastLimits;

// For formats narrower than fp32, in which the midpoints between codes are fp32 values.
NUMERIC CastLimits cast_limits(Format f) {
    const float half_gap = format_decode(f, 1) / 2;
    const uint32_t top_half_gap = 1u << (F32_MANTISSA_BITS - format_mantissa_bits(f)) >> 1;
    CastLimits limits; // a tie goes to the even code
    limits.zero = float_bits(half_gap);
    limits.subnormal = float_bits(float_from_bits(format_min_normal_bits(f)) - half_gap) - 1;
    limits.finite =
        float_bits(format_largest(f)) + top_half_gap - (top_half_gap > 0 && (format_largest_code(f) & 1));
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

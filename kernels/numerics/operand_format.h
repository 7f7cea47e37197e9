// An OperandFormat says how a matmul's operand is rounded: its format, its scales and its rounding mode.
//
//    x     = the input, after the optional Hadamard transform
//    code  = round(x * tensor scale / block scale)
//    value = code * block scale / tensor scale
//
// A block's values lie along the summed axis, and share one block scale. These casts always saturate.
#pragma once

#include <float.h>

#include "kernels/numerics/counts.h"
#include "kernels/numerics/random.h"

typedef enum {
    SCALING_NONE,
    SCALING_DELAYED,   // one tensor scale, from the amaxes of earlier steps
    SCALING_CURRENT,   // one tensor scale, from this tensor's own amax
    SCALING_BLOCK,     // a scale per block (OCP Microscaling Formats 1.0; DeepSeek-V3, arXiv 2412.19437)
    SCALING_TWO_LEVEL, // an E4M3 scale per block, under a current tensor scale (NVFP4, arXiv 2509.25149)
    SCALING_ROW,       // a scale per line along the summed axis, which multiplies the finished sum
} Scaling;

// This says what the scale of a block or a row is.
typedef enum {
    SCALE_ROUND_UP,    // the smallest power of two that clips nothing
    SCALE_ROUND_FLOOR, // the OCP standard's power of two, which may clip the largest values
    SCALE_ROUND_NONE,  // an fp32 number that takes the amax to the format's largest value
    SCALE_ROUND_UNSET, // A recipe leaves the choice to a flag. No cast gets this.
} ScaleRounding;

enum { HADAMARD_SIZE = 16, SMALLEST_BLOCK = 16, LARGEST_BLOCK = 128 };

typedef struct {
    Format format;
    Scaling scaling;
    int block;   // values per block, a power of two; 0 without blocks
    bool square; // whether a block is `block` x `block`, and so the same along both axes
    ScaleRounding scale_rounding;
    bool stochastic;
    // The Hadamard transform applies only to a sum over rows. It cancels if both operands have it.
    bool hadamard;
    // The cast stores each whole value, for a reader that applies no scales. Otherwise it stores
    // code * block scale, or under a row's scale the code alone.
    bool dequantized;
} OperandFormat;

NUMERIC bool operand_has_tensor_scale(const OperandFormat *q) {
    return q->scaling != SCALING_NONE && q->scaling != SCALING_BLOCK && q->scaling != SCALING_ROW;
}

// Returns how many scales each line of an operand has, beside any tensor scale.
NUMERIC int64_t operand_scales_per_line(const OperandFormat *q, int64_t depth) {
    return q->block ? ceil_div(depth, q->block) : q->scaling == SCALING_ROW;
}

// Returns the value onto which the tensor scale maps the tensor's amax.
NUMERIC float operand_ceiling(const OperandFormat *q) {
    return format_largest(q->format) * (q->scaling == SCALING_TWO_LEVEL ? format_largest(FORMAT_E4M3) : 1);
}

// Returns the power of two that divides the amax down to `largest`, the format's largest value.
// The result lies from 2^lowest to 2^126, so that both it and its inverse are normal numbers.
NUMERIC float power_of_two_scale(float largest, uint32_t amax_bits, bool floor_block_scale, int lowest) {
    const uint32_t mantissa = (1u << F32_MANTISSA_BITS) - 1, top = float_bits(largest);
    const int exponent = (int)(amax_bits >> F32_MANTISSA_BITS) - (int)(top >> F32_MANTISSA_BITS) +
                         (!floor_block_scale && (amax_bits & mantissa) > (top & mantissa));
    return float_from_bits((uint32_t)(F32_BIAS + min_i64(126, max_i64(exponent, lowest)))
                           << F32_MANTISSA_BITS);
}

typedef struct {
    // `unit` is the block scale. An input times `factor`, which is tensor scale / block scale, is its code.
    float unit, factor;
} BlockScale;

// `largest` is the format's largest value, and `amax_bits` is the block's largest finite magnitude.
NUMERIC BlockScale operand_block_scale(const OperandFormat *q, float largest, uint32_t amax_bits,
                                       float tensor_scale) {
    BlockScale s = {1, tensor_scale};
    const bool one_level = q->scaling == SCALING_BLOCK || q->scaling == SCALING_ROW;
    if (one_level && q->scale_rounding == SCALE_ROUND_NONE) {
        s.unit = fmaxf(float_from_bits(amax_bits) / largest, 0x1p-126f);
        s.factor = 1 / s.unit;
    } else if (one_level) {
        s.unit = power_of_two_scale(largest, amax_bits, q->scale_rounding == SCALE_ROUND_FLOOR, -126);
        s.factor = float_from_bits((2 * F32_BIAS << F32_MANTISSA_BITS) - float_bits(s.unit));
    } else if (q->scaling == SCALING_TWO_LEVEL) {
        s.unit = format_round(FORMAT_E4M3, float_from_bits(amax_bits) * tensor_scale / largest, true);
        s.factor = s.unit > 0 ? tensor_scale / s.unit : 0;
        if (s.factor > FLT_MAX) s.factor = FLT_MAX;
    }
    return s;
}

// Returns what a cast multiplies its codes by, as it stores them.
NUMERIC float operand_stored_unit(const OperandFormat *q, float unit, float tensor_scale) {
    if (q->dequantized) return unit / tensor_scale;
    return q->scaling == SCALING_ROW ? 1 : unit;
}

// Returns code * block scale. A NaN stays NaN, even in a format that has none.
NUMERIC float operand_round(const OperandFormat *q, float value, BlockScale s, uint32_t random) {
    const float scaled = value * s.factor;
    if (scaled != scaled) return scaled;
    return s.unit * (q->stochastic ? format_round_stochastic(q->format, scaled, random, true)
                                   : format_round(q->format, scaled, true));
}

// Returns element i's random sign, times the transform's 1 / sqrt(16).
// The NVFP4 paper finds that one fixed draw of signs serves a whole training run.
NUMERIC float hadamard_sign(int i) { return 0xB51Cu >> i & 1 ? -0.25f : 0.25f; }

// Spreads an outlier over its group of 16 values, and preserves all dot products between groups.
NUMERIC void hadamard_transform(float *group) {
    for (int i = 0; i < HADAMARD_SIZE; i++) group[i] *= hadamard_sign(i);
    for (int half = 1; half < HADAMARD_SIZE; half *= 2) {
        for (int i = 0; i < HADAMARD_SIZE; i++) {
            if (i & half) continue;
            const float a = group[i], b = group[i + half];
            group[i] = a + b;
            group[i + half] = a - b;
        }
    }
}

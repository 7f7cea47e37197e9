// How a matmul's operand is rounded: its format, its scales, and the rounding itself.
//
// value x  ->  Hadamard  ->  code = round(x * tensor scale / unit)  ->  stands for code * unit / tensor scale
//
// A block's values lie along the summed axis, and share the unit. These casts always saturate.
#pragma once

#include <float.h>

#include "kernels/numerics/counts.h"
#include "kernels/numerics/random.h"

typedef enum {
    SCALING_NONE,
    SCALING_DELAYED, // one scale, from the amaxes of earlier steps
    SCALING_CURRENT, // one scale, from this tensor's amax
    SCALING_BLOCK,   // a power of two per block (OCP Microscaling Formats 1.0; DeepSeek-V3, arXiv 2412.19437)
    SCALING_TWO_LEVEL, // an E4M3 unit per block, under a current scale (NVFP4, arXiv 2509.25149)
} Scaling;

enum { HADAMARD_SIZE = 16, SMALLEST_BLOCK = 16, LARGEST_BLOCK = 128 };

typedef struct {
    Format format;
    Scaling scaling;
    int block;              // a power of two; 0 without blocks
    bool square;            // a block is `block` x `block`, so it is the same along both axes
    bool floor_block_scale; // the standard's power of two, which may clip the largest values, and not the
                            // next one up
    bool stochastic;
    bool hadamard; // when summed over rows. It cancels if both operands have it
} OperandFormat;

NUMERIC bool operand_has_tensor_scale(const OperandFormat *q) {
    return q->scaling != SCALING_NONE && q->scaling != SCALING_BLOCK;
}

// What the tensor's scale maps its amax onto.
NUMERIC float operand_ceiling(const OperandFormat *q) {
    return format_largest(q->format) * (q->scaling == SCALING_TWO_LEVEL ? format_largest(FORMAT_E4M3) : 1);
}

// A normal number from 2^lowest, so that its inverse is one too.
NUMERIC float power_of_two_scale(float largest, uint32_t amax_bits, bool floor_block_scale, int lowest) {
    const uint32_t mantissa = (1u << F32_MANTISSA_BITS) - 1, top = float_bits(largest);
    const int exponent = (int)(amax_bits >> F32_MANTISSA_BITS) - (int)(top >> F32_MANTISSA_BITS) +
                         (!floor_block_scale && (amax_bits & mantissa) > (top & mantissa));
    return float_from_bits((uint32_t)(F32_BIAS + min_i64(126, max_i64(exponent, lowest)))
                           << F32_MANTISSA_BITS);
}

// A block's unit, and the factor that takes its values to codes.
typedef struct {
    float unit, factor;
} BlockScale;

// `largest` is the format's, and `amax_bits` the block's largest finite magnitude.
NUMERIC BlockScale operand_block_scale(const OperandFormat *q, float largest, uint32_t amax_bits,
                                       float tensor_scale) {
    BlockScale s = {1, tensor_scale};
    if (q->scaling == SCALING_BLOCK) {
        s.unit = power_of_two_scale(largest, amax_bits, q->floor_block_scale, -126);
        s.factor = float_from_bits((2 * F32_BIAS << F32_MANTISSA_BITS) - float_bits(s.unit));
    } else if (q->scaling == SCALING_TWO_LEVEL) {
        s.unit = format_round(FORMAT_E4M3, float_from_bits(amax_bits) * tensor_scale / largest, true);
        s.factor = s.unit > 0 ? tensor_scale / s.unit : 0;
        if (s.factor > FLT_MAX) s.factor = FLT_MAX;
    }
    return s;
}

// A NaN stays one, even in a format that has none.
NUMERIC float operand_round(const OperandFormat *q, float value, BlockScale s, uint32_t random) {
    const float scaled = value * s.factor;
    if (scaled != scaled) return scaled;
    return s.unit * (q->stochastic ? format_round_stochastic(q->format, scaled, random, true)
                                   : format_round(q->format, scaled, true));
}

// The random signs before the transform. The paper finds that one fixed draw serves a whole training.
NUMERIC float hadamard_sign(int i) { return 0xB51Cu >> i & 1 ? -0.25f : 0.25f; } // with the 1 / sqrt(16)

// Spreads an outlier over its group, and keeps all dot products between groups.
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

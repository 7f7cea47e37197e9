// Weights in E4M3 on their way between ranks. A block's scale is a power of two, so bf16 holds its values
// exactly.
#pragma once

#include "kernels/numerics/operand_format.h"

enum { COMM_BLOCK = 128 };

typedef struct {
    uint8_t codes[COMM_BLOCK];
    float unit; // a value is its code's, times this
} CommBlock;

// The smallest power of two, from 2^-100, at which `amax` does not saturate.
NUMERIC float comm_block_scale(uint32_t amax_bits) {
    return power_of_two_scale(format_largest(FORMAT_E4M3), amax_bits, false, -100);
}

// It does not saturate, so a weight that is not finite arrives as NaN.
NUMERIC uint8_t comm_block_encode(float value, float unit) {
    return (uint8_t)format_encode(FORMAT_E4M3, value / unit, false);
}

NUMERIC uint16_t comm_block_decode(uint8_t code, float unit) {
    return (uint16_t)(float_bits(format_decode(FORMAT_E4M3, code) * unit) >> 16);
}

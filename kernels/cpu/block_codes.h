// The CPU keeps a block-scaled operand as one byte for each code, followed by the block scales in bf16:
//
//    summed axis      codes          scales
//    SUM_OVER_COLS    [rows, cols]   [rows, cols / block]
//    SUM_OVER_ROWS    [rows, cols]   [rows / block, cols]
//
// A square block repeats its scale in each of its lines.
#pragma once

#include "kernels/tensor.h"

enum { BLOCK_SCALES_ALIGNMENT = 64 };

// Returns the 8-bit format that holds the codes of `f`, or 0 if neither does. E5M2 decodes faster.
static inline Format code_byte_format(Format f) {
    if (format_mantissa_bits(f) <= 2 && format_exponent_bits(f) <= 5) return FORMAT_E5M2;
    return format_mantissa_bits(f) == 3 && format_exponent_bits(f) <= 4 ? FORMAT_E4M3 : (Format)0;
}

// Returns a tensor's codes as a plain tensor. A tensor without blocks is that already.
static inline Tensor codes_of(const Tensor *t) {
    if (!t->blocks.size) return *t;
    return tensor_of(t->data, t->rows, t->cols, (Cast){code_byte_format(t->blocks.format), NULL});
}

static inline Tensor block_scales_of(const Tensor *t, SummedAxis axis) {
    char *data = (char *)t->data + round_up(t->rows * t->cols, BLOCK_SCALES_ALIGNMENT);
    return tensor_of(data, axis == SUM_OVER_ROWS ? ceil_div(t->rows, t->blocks.size) : t->rows,
                     axis == SUM_OVER_COLS ? ceil_div(t->cols, t->blocks.size) : t->cols,
                     (Cast){FORMAT_BF16, NULL});
}

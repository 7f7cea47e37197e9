// A histogram sorts the non-zero finite inputs of a cast by their power of two.
// It holds only integers, so that threads can add to it in any order and still give the same sums of squares.
#pragma once

#include "kernels/numerics/scalar.h"

enum {
    HISTOGRAM_BINS = 255, // one bin per finite value of the fp32 exponent field
    SQUARED_BITS = 13     // the leading significand bits that are squared, enough for an RMS
};

typedef struct {
    uint64_t count, squares;
} HistogramBin;

// Bin 0 holds all of fp32's subnormals.
NUMERIC int histogram_bin_of(uint32_t magnitude) { return (int)(magnitude >> F32_MANTISSA_BITS); }

NUMERIC bool histogram_takes(uint32_t magnitude) { return magnitude != 0 && magnitude < F32_INFINITY; }

NUMERIC uint32_t histogram_square(uint32_t magnitude) {
    const uint32_t one = 1u << F32_MANTISSA_BITS, dropped = F32_MANTISSA_BITS + 1 - SQUARED_BITS;
    const uint32_t significand = (magnitude & (one - 1)) | (magnitude >= one ? one : 0);
    const uint32_t kept = (significand + (1u << dropped >> 1)) >> dropped;
    return kept * kept;
}

NUMERIC double histogram_sum_of_squares(const HistogramBin *histogram) {
    double sum = 0;
    for (int b = 0; b < HISTOGRAM_BINS; b++)
        sum += ldexp((double)histogram[b].squares, 2 * ((b > 0 ? b : 1) - F32_BIAS - (SQUARED_BITS - 1)));
    return sum;
}

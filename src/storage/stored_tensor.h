// A stored tensor's data lies inside a file, at any alignment, and is read as fp32.
#pragma once

#include "kernels/numerics/format.h"

// Other programs' files also have floats that are no Format of ours.
typedef enum {
    ENCODING_FORMAT, // the codes of fp32, or of a format of one or two bytes
    ENCODING_DOUBLE,
    ENCODING_FNUZ, // AMD's fp8: the format's bias is one more, and the only special is a NaN in place of -0
    ENCODING_EXPONENT, // E8M0, the powers of two that scale MX blocks
    ENCODING_NIBBLES,  // two codes in a byte, with the first in the low bits
} Encoding;

typedef struct {
    Format format;
    Encoding encoding;
    int rank;
    int64_t rows, cols; // `cols` is the last axis, and `rows` the product of the others.
    const char *data;
} StoredTensor;

typedef struct {
    const char *name; // as safetensors spells it
    int bits;
    Format format; // the nearest one, if the encoding is another
    Encoding encoding;
} FloatType;

// Returns NULL for a type that holds no floats, or whose packing is not defined.
const FloatType *float_type(const char *dtype);

// Reads elements `first` to `first + count - 1`, as fp32.
void stored_tensor_read(float *values, const StoredTensor *, int64_t first, int64_t count);

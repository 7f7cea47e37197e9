// What the operations of a back end work on. Every pointer here is into the back end's memory.
#pragma once

#include "kernels/numerics/counts.h"
#include "kernels/numerics/scaling.h"

// A point where fp32 values are rounded to `format`. fp32 itself rounds and counts nothing.
typedef struct {
    Format format;
    CastCounts *counts; // added to, unless NULL
} Cast;

// The blocks of an operand that is held as its codes and their units.
typedef struct {
    Format format;
    int size; // 0 if the tensor holds values
    bool square;
} Blocks;

// A dense row-major matrix, stored in the format of the cast that writes it. Without data it is "none".
typedef struct {
    void *data;
    int64_t rows, cols;
    Cast cast;
    DelayedScale *scale; // if set, a value is element * scale->inverse_scale
    void *transposed; // if set, `cast_tensor` also writes a [cols, padded_depth(rows)] copy here, padded with
                      // zeros
    Blocks blocks;    // if set, `data` is laid out as the back end's matmul wants it for one summed axis, and
                      // only `cast_operand` and `matmul` touch it. The cast's format could hold the values
} Tensor;

// fp8 tensor cores sum along rows only, 16 bytes at a time.
NUMERIC int64_t padded_depth(int64_t depth) { return round_up(depth, 16); }

// One side of a matmul: a tensor, and which of its axes the product sums over.
typedef enum { SUM_OVER_COLS, SUM_OVER_ROWS } SummedAxis;
typedef struct {
    Tensor tensor;
    SummedAxis axis;
} Operand;

static inline Tensor tensor_of(void *data, int64_t rows, int64_t cols, Cast cast) {
    const Tensor tensor = {data, rows, cols, cast, NULL, NULL, {FORMAT_FP32, 0, false}};
    return tensor;
}

static inline Tensor fp32_tensor(float *data, int64_t rows, int64_t cols) {
    const Cast none = {FORMAT_FP32, NULL};
    return tensor_of(data, rows, cols, none);
}

static inline void *tensor_at(const Tensor *t, int64_t row, int64_t col) {
    return (char *)t->data + (row * t->cols + col) * format_bytes(t->cast.format);
}

static inline int64_t tensor_bytes(const Tensor *t) {
    return t->data ? t->rows * t->cols * format_bytes(t->cast.format) : 0;
}

static inline int64_t operand_depth(const Operand *o) {
    return o->axis == SUM_OVER_COLS ? o->tensor.cols : o->tensor.rows;
}

// Vector casts of blocks, equal to the scalar ones of numerics/format.h on every input.
// Other kernels call them on blocks that are still in the first-level cache.
#pragma once

#include "kernels/cpu/vector/simd.h"
#include "kernels/tensor.h"

// Part of an fp32 matrix.
typedef struct {
    float *data;
    int64_t rows, cols, stride;
} Block;

static inline float *block_row(Block block, int64_t row) { return block.data + row * block.stride; }

// One task's use of a cast. It counts privately, and `caster_finish` adds that to the cast's counts.
typedef struct {
    Cast cast;
    float scale;
    bool scaled; // a scaled cast saturates
    CastCounts tally;
    HistogramBin *histogram;
} Caster;

static inline Caster caster_begin(Cast cast) {
    const bool counts = cast.counts && cast.format != FORMAT_FP32;
    return (Caster){.cast = cast, .scale = 1, .histogram = counts ? cast.counts->histogram : NULL};
}

#define caster_finish PER_ISA(caster_finish)
#define caster_round PER_ISA(caster_round)
#define caster_store PER_ISA(caster_store)
#define widen PER_ISA(widen)

void caster_finish(const Caster *);
// For an unscaled cast. Returns the rounded values: in `spare`, which has their shape, or for fp32 where they
// are.
Block caster_round(Caster *, Block values, float *spare);
// Writes the block into `to` at (row, col). Does nothing if that is where the block already is.
void caster_store(Caster *, const Tensor *to, int64_t row, int64_t col, Block values);

// Fills `to` from `from` at (row, col), without the tensor's scale.
void widen(Block to, const Tensor *from, int64_t row, int64_t col);

// Where to compute a block that will be stored in `t`: in place if `t` is fp32, else in `scratch`.
static inline Block block_to_write(const Tensor *t, int64_t row, int64_t col, Block scratch) {
    if (t->cast.format != FORMAT_FP32) return scratch;
    return (Block){tensor_at(t, row, col), scratch.rows, scratch.cols, t->cols};
}

// A block of `t` as fp32: in place if `t` is fp32, else widened into `scratch`.
static inline Block block_to_read(const Tensor *t, int64_t row, int64_t col, Block scratch) {
    if (t->cast.format != FORMAT_FP32) widen(scratch, t, row, col);
    return block_to_write(t, row, col, scratch);
}

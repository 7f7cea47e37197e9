// The epilogue works on a finished strip of a matmul's product, while that is still in the first-level cache.
#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/vector/cast.h"

// This is the state of one task's epilogue, which covers the columns from `col` on.
typedef struct {
    const Matmul *matmul;
    int64_t col;
    const float *bias; // the bias as fp32, or NULL
    float *spare;      // room for one strip
    Caster product, out;
} EpilogueTask;

#define epilogue_begin PER_ISA(epilogue_begin)
#define epilogue_apply PER_ISA(epilogue_apply)

// `scratch` has MR + 1 rows, of the stride that the strips will have.
EpilogueTask epilogue_begin(const Matmul *, int64_t col, Block scratch);
// `sums` holds the product's rows from `row` on, padded to whole panels. The call overwrites them.
void epilogue_apply(EpilogueTask *, int64_t row, Block sums);

static inline void epilogue_finish(const EpilogueTask *task) {
    caster_finish(&task->product);
    caster_finish(&task->out);
}

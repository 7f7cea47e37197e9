// These kernels do the arithmetic before and after a collective.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

enum { PIECE = 2048 };

typedef struct {
    const Cpu *cpu;
    float *sums;
    const Tensor *in;
} SumJob;

static void sum_task(const void *argument, int64_t task, int thread) {
    const SumJob *job = argument;
    const int64_t col = task * PIECE, cols = min_i64(PIECE, job->in->cols - col);
    const Block scratch = {thread_scratch(job->cpu, thread), 1, cols, PIECE};
    float *sums = job->sums + col;
    memset(sums, 0, (size_t)cols * sizeof *sums);
    for (int64_t row = 0; row < job->in->rows; row++)
        row_add(sums, sums, block_to_read(job->in, row, col, scratch).data, cols);
}

void cpu_sum_rows(Backend *backend, float *sums, const Tensor *in) {
    const SumJob job = {as_cpu(backend), sums, in};
    pool_run(job.cpu->pool, sum_task, &job, ceil_div(in->cols, PIECE));
}

void cpu_encode_comm_blocks(Backend *backend, CommBlock *blocks, const float *values, int64_t count) {
    (void)backend;
    for (CommBlock *block = blocks; block < blocks + count; block++, values += COMM_BLOCK) {
        uint32_t amax = 0;
        for (int i = 0; i < COMM_BLOCK; i++)
            amax = magnitude_bits(values[i]) > amax ? magnitude_bits(values[i]) : amax;
        const float scale = comm_block_scale(amax);
        block->unit = scale;
        for (int i = 0; i < COMM_BLOCK; i++) block->codes[i] = comm_block_encode(values[i], scale);
    }
}

void cpu_decode_comm_blocks(Backend *backend, uint16_t *bf16, const CommBlock *blocks, int64_t count) {
    (void)backend;
    for (int64_t b = 0; b < count; b++)
        for (int i = 0; i < COMM_BLOCK; i++) *bf16++ = comm_block_decode(blocks[b].codes[i], blocks[b].unit);
}

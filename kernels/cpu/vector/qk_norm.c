#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

typedef struct {
    const Cpu *cpu;
    const Tensor *out, *qkv;
    const Tensor *dout; // NULL in the forward pass
    int64_t heads;
    RowSplit split;
} QkNormJob;

// Normalizes x in place. Given dy, it turns x into dx instead.
static void normalize_head(float *x, const float *dy, int64_t size) {
    const float factor = row_normalize(x, x, size, QK_NORM_EPSILON);
    if (dy) row_normalize_backward(x, dy, x, factor, size);
}

static void qk_norm_task(const void *argument, int64_t task, int thread) {
    const QkNormJob *job = argument;
    const int64_t cols = job->qkv->cols, D = cols / 3, size = D / job->heads;
    const Block x = {thread_scratch(job->cpu, thread), 1, cols, cols}, spare = {x.data + cols, 1, cols, cols};
    Caster caster = caster_begin(job->out->cast);
    for (int64_t row = split_begin(job->split, task); row < split_end(job->split, task); row++) {
        widen(x, job->qkv, row, 0);
        const float *dy = job->dout ? block_to_read(job->dout, row, 0, spare).data : NULL;
        for (int64_t at = 0; at < 2 * D; at += size) normalize_head(x.data + at, dy ? dy + at : NULL, size);
        if (dy) memcpy(x.data + 2 * D, dy + 2 * D, (size_t)D * sizeof *dy);
        caster_store(&caster, job->out, row, 0, x);
    }
    caster_finish(&caster);
}

void cpu_qk_norm_forward(Backend *backend, const Tensor *out, const Tensor *qkv, int64_t heads) {
    const QkNormJob job = {.cpu = as_cpu(backend),
                           .out = out,
                           .qkv = qkv,
                           .heads = heads,
                           .split = split_rows(qkv->rows, qkv->cols)};
    pool_run(job.cpu->pool, qk_norm_task, &job, job.split.tasks);
}

void cpu_qk_norm_backward(Backend *backend, const Tensor *dqkv, const Tensor *dout, const Tensor *qkv,
                          int64_t heads) {
    const QkNormJob job = {.cpu = as_cpu(backend),
                           .out = dqkv,
                           .qkv = qkv,
                           .dout = dout,
                           .heads = heads,
                           .split = split_rows(qkv->rows, qkv->cols)};
    pool_run(job.cpu->pool, qk_norm_task, &job, job.split.tasks);
}

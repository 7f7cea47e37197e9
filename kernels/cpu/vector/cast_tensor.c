#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"

enum { PIECE = 2048 }; // elements converted, counted and stored at a time

typedef struct {
    const Cpu *cpu;
    Tensor out, in; // the tensors, viewed as one long row each
    RowSplit pieces;
    Caster caster;
} CastJob;

static void cast_task(const void *argument, int64_t task, int thread) {
    const CastJob *job = argument;
    Caster caster = job->caster;
    for (int64_t piece = split_begin(job->pieces, task); piece < split_end(job->pieces, task); piece++) {
        const int64_t start = piece * PIECE;
        const Block scratch = {thread_scratch(job->cpu, thread), 1, min_i64(PIECE, job->in.cols - start),
                               PIECE};
        const Block values = block_to_read(&job->in, 0, start, scratch);
        caster_store(&caster, &job->out, 0, start, values);
    }
    caster_finish(&caster);
}

static Tensor flattened(Tensor t) {
    t.cols *= t.rows;
    t.rows = 1;
    return t;
}

void cpu_cast_tensor(Backend *backend, const Tensor *out, const Tensor *in) {
    CastJob job = {.cpu = as_cpu(backend), .out = flattened(*out), .in = flattened(*in)};
    job.pieces = split_rows(ceil_div(job.in.cols, PIECE), PIECE);
    job.caster = caster_begin(out->cast);
    if (out->scale) {
        CastCounts own = {0};
        if (!delayed_scale_ready(out->scale)) {
            CastJob trial = job; // this first cast only measures the amax
            trial.caster.cast.counts = &own;
            pool_run(job.cpu->pool, cast_task, &trial, job.pieces.tasks);
        }
        job.caster.scaled = true;
        job.caster.scale = delayed_scale_choose(out->scale, own.amax_bits);
        out->scale->inverse_scale = 1 / job.caster.scale;
    }
    pool_run(job.cpu->pool, cast_task, &job, job.pieces.tasks);
}

// Muon needs these element-wise operations beside the matmuls.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

typedef struct {
    const MuonMatrix *op;
    MuonStage stage;
    RowSplit split;
} MuonJob;

static void muon_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const MuonJob *job = argument;
    const MuonMatrix op = *job->op;
    for (int64_t i = split_begin(job->split, task); i < split_end(job->split, task); i++)
        muon_element(&op, job->stage, i);
}

void cpu_muon(Backend *backend, const MuonMatrix *op, MuonStage stage) {
    const MuonJob job = {op, stage, split_rows(op->count, 1)};
    pool_run(as_cpu(backend)->pool, muon_task, &job, job.split.tasks);
}

typedef struct {
    Tensor out, x, y; // [1, count]
    float a, b;
    RowSplit split;
} CombineJob;

static void combine_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    enum { PIECE = 1024 };
    const CombineJob *job = argument;
    float x[PIECE], y[PIECE];
    Caster caster = caster_begin(job->out.cast);
    for (int64_t at = split_begin(job->split, task), end = split_end(job->split, task); at < end;
         at += PIECE) {
        const int64_t length = min_i64(PIECE, end - at);
        const Block sum = {x, 1, length, PIECE};
        widen(sum, &job->x, 0, at);
        widen((Block){y, 1, length, PIECE}, &job->y, 0, at);
        EACH_VECTOR(c, n, length,
                    vstore_first(x + c, vload_first(x + c, n) * job->a + vload_first(y + c, n) * job->b, n));
        caster_store(&caster, &job->out, 0, at, sum);
    }
    caster_finish(&caster);
}

static Tensor flattened(const Tensor *t) { return tensor_of(t->data, 1, t->rows * t->cols, t->cast); }

void cpu_combine(Backend *backend, const Tensor *out, float a, const Tensor *x, float b, const Tensor *y) {
    const CombineJob job = {
        flattened(out), flattened(x), flattened(y), a, b, split_rows(out->rows * out->cols, 1)};
    pool_run(as_cpu(backend)->pool, combine_task, &job, job.split.tasks);
}

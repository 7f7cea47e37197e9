// The CPU computes an operation's fp8 copy and column sums in separate passes, after the operation.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

typedef struct {
    const Cpu *cpu;
    const Tensor *in;
    RowSplit split;
    Block partials; // a row per task
} ColumnSumsJob;

static void column_sums_task(const void *argument, int64_t task, int thread) {
    const ColumnSumsJob *job = argument;
    const int64_t cols = job->in->cols, end = split_end(job->split, task);
    float *sums = block_row(job->partials, task);
    memset(sums, 0, (size_t)cols * sizeof *sums);
    for (int64_t row = split_begin(job->split, task); row < end; row += ROW_GROUP) {
        const Block scratch = {thread_scratch(job->cpu, thread), min_i64(ROW_GROUP, end - row), cols, cols};
        const Block rows = block_to_read(job->in, row, 0, scratch);
        EACH_VECTOR(c, n, cols, {
            vfloat sum = vload_first(sums + c, n);
            for (int64_t r = 0; r < rows.rows; r++) sum += vload_first(block_row(rows, r) + c, n);
            vstore_first(sums + c, sum, n);
        });
    }
}

static void sum_columns(const Cpu *cpu, const ColumnSums *sums, const Tensor *in) {
    const RowSplit split = split_rows(in->rows, in->cols);
    const ColumnSumsJob job = {cpu, in, split, {cpu->shared, 1, in->cols, round_up(in->cols, WIDEST_PANEL)}};
    pool_run(cpu->pool, column_sums_task, &job, split.tasks);

    float *total = job.partials.data;
    for (int64_t task = 1; task < split.tasks; task++)
        row_add(total, total, block_row(job.partials, task), in->cols);
    Caster caster = caster_begin(sums->cast);
    const Block totals = {total, 1, sums->count, job.partials.stride};
    if (sums->overwrite) memset(sums->data, 0, (size_t)sums->count * sizeof *sums->data);
    row_add(sums->data, sums->data, caster_round(&caster, totals, thread_scratch(cpu, 0)).data, sums->count);
    caster_finish(&caster);
}

void cpu_byproducts(Backend *backend, const Byproducts *also, const Tensor *in) {
    if (also->sums.data) sum_columns(as_cpu(backend), &also->sums, in);
    if (also->fp8.data) cpu_cast_tensor(backend, &also->fp8, in);
}

// LayerNorm and RMSNorm are computed in fp32. Each pass goes over a group of rows before the next pass
// begins, so that the rows' reductions overlap instead of waiting on each other.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

typedef struct {
    const Cpu *cpu;
    const LayerNorm *norm;
    const LayerNormGradients *gradients;
    RowSplit split;
} LayerNormJob;

INLINE void normalize_rows(Block out, const LayerNorm *norm, int64_t first, const bool centres) {
    const int64_t D = out.cols;
    const float *input = norm->input + first * D, *weight = norm->weight, *bias = norm->bias;
    float mean[ROW_GROUP] = {0}, *rstd = norm->rstd + first;
    for (int64_t r = 0; centres && r < out.rows; r++) {
        vfloat sum = {0};
        EACH_VECTOR(c, n, D, sum += vload_first(input + r * D + c, n));
        norm->mean[first + r] = mean[r] = vsum(sum) / (float)D;
    }
    // The squares are taken about the mean, so that the variance does not cancel.
    for (int64_t r = 0; r < out.rows; r++) {
        vfloat sum = {0};
        EACH_VECTOR(c, n, D, {
            const vfloat centred = vfirst_or(vload_first(input + r * D + c, n) - mean[r], n, 0);
            sum = vfma(centred, centred, sum);
        });
        rstd[r] = 1 / sqrtf(vsum(sum) / (float)D + norm->epsilon);
    }
    for (int64_t r = 0; r < out.rows; r++) {
        const float centre = mean[r], factor = rstd[r];
        EACH_VECTOR(c, n, D, {
            const vfloat normal = (vload_first(input + r * D + c, n) - centre) * factor,
                         w = vload_first(weight + c, n);
            vstore_first(block_row(out, r) + c,
                         centres ? vfma(normal, w, vload_first(bias + c, n)) : normal * w, n);
        });
    }
}

static void forward_task(const void *argument, int64_t task, int thread) {
    const LayerNormJob *job = argument;
    const Tensor *out = &job->norm->out;
    const int64_t end = split_end(job->split, task);
    Caster caster = caster_begin(out->cast);
    for (int64_t row = split_begin(job->split, task); row < end; row += ROW_GROUP) {
        const Block scratch = {thread_scratch(job->cpu, thread), min_i64(ROW_GROUP, end - row), out->cols,
                               out->cols};
        const Block rows = block_to_write(out, row, 0, scratch);
        if (job->norm->mean)
            normalize_rows(rows, job->norm, row, true);
        else
            normalize_rows(rows, job->norm, row, false);
        caster_store(&caster, out, row, 0, rows);
    }
    caster_finish(&caster);
}

void cpu_layernorm_forward(Backend *backend, const LayerNorm *norm) {
    const LayerNormJob job = {as_cpu(backend), norm, NULL, split_rows(norm->out.rows, norm->out.cols)};
    pool_run(job.cpu->pool, forward_task, &job, job.split.tasks);
    cpu_byproducts(backend, &norm->also, &norm->out);
}

// With g = dout * weight: dx = rstd * (g - mean(g) - normal * mean(g * normal)). An RMSNorm has no mean(g).
INLINE void backward_rows(Block dx, bool accumulate, float *dweight, float *dbias, Block dout,
                          const LayerNorm *norm, int64_t first, const bool centres) {
    const int64_t D = dx.cols;
    const float *input = norm->input + first * D, *weight = norm->weight;
    float mean_g[ROW_GROUP], mean_g_normal[ROW_GROUP];
    for (int64_t r = 0; r < dx.rows; r++) {
        const float centre = centres ? norm->mean[first + r] : 0, factor = norm->rstd[first + r];
        vfloat sum_g = {0}, sum_g_normal = {0};
        EACH_VECTOR(c, n, D, {
            const vfloat normal = vfirst_or((vload_first(input + r * D + c, n) - centre) * factor, n, 0);
            const vfloat dy = vload_first(block_row(dout, r) + c, n), g = dy * vload_first(weight + c, n);
            sum_g += g;
            sum_g_normal = vfma(g, normal, sum_g_normal);
            vstore_first(dweight + c, vfma(dy, normal, vload_first(dweight + c, n)), n);
            if (centres) vstore_first(dbias + c, dy + vload_first(dbias + c, n), n);
        });
        mean_g[r] = centres ? vsum(sum_g) / (float)D : 0;
        mean_g_normal[r] = vsum(sum_g_normal) / (float)D;
    }
    for (int64_t r = 0; r < dx.rows; r++) {
        const float centre = centres ? norm->mean[first + r] : 0, factor = norm->rstd[first + r];
        float *out = block_row(dx, r);
        EACH_VECTOR(c, n, D, {
            const vfloat normal = (vload_first(input + r * D + c, n) - centre) * factor;
            const vfloat g = vload_first(block_row(dout, r) + c, n) * vload_first(weight + c, n);
            const vfloat centred = vfma(normal, vsplat(-mean_g_normal[r]), g - mean_g[r]);
            vstore_first(out + c,
                         vfma(centred, vsplat(factor), accumulate ? vload_first(out + c, n) : vsplat(0)), n);
        });
    }
}

// Returns a task's partial sums: [D] of dweight, and then [D] of dbias.
static float *partial_sums(const LayerNormJob *job, int64_t task) {
    return job->cpu->shared + task * 2 * round_up(job->norm->out.cols, WIDEST_PANEL);
}

// Returns the sum of the gradients of all layers that read the norm's output.
// The scratch has room for two blocks.
static Block read_douts(const LayerNormGradients *g, int64_t row, Block scratch) {
    const Block spare = {block_row(scratch, ROW_GROUP), scratch.rows, scratch.cols, scratch.stride};
    Block sum = block_to_read(&g->dout, row, 0, scratch);
    for (int i = 0; i < 2 && g->other_douts[i].data; i++) {
        row_add(scratch.data, sum.data, block_to_read(&g->other_douts[i], row, 0, spare).data,
                sum.rows * sum.cols);
        sum = scratch;
    }
    return sum;
}

static void backward_task(const void *argument, int64_t task, int thread) {
    const LayerNormJob *job = argument;
    const LayerNormGradients *g = job->gradients;
    const int64_t D = g->dout.cols, end = split_end(job->split, task);
    float *partial = partial_sums(job, task);
    memset(partial, 0, 2 * (size_t)D * sizeof *partial);
    Caster caster = caster_begin(g->rounded_copy.cast);
    for (int64_t row = split_begin(job->split, task); row < end; row += ROW_GROUP) {
        const Block scratch = {thread_scratch(job->cpu, thread), min_i64(ROW_GROUP, end - row), D, D};
        const Block dx = {g->dresidual + row * D, scratch.rows, D, D};
        const Block dout = read_douts(g, row, scratch);
        if (job->norm->mean)
            backward_rows(dx, g->accumulate, partial, partial + D, dout, job->norm, row, true);
        else
            backward_rows(dx, g->accumulate, partial, partial + D, dout, job->norm, row, false);
        if (g->rounded_copy.data) caster_store(&caster, &g->rounded_copy, row, 0, dx);
    }
    caster_finish(&caster);
}

void cpu_layernorm_backward(Backend *backend, const LayerNormGradients *gradients, const LayerNorm *norm) {
    const int64_t D = gradients->dout.cols;
    const LayerNormJob job = {as_cpu(backend), norm, gradients, split_rows(gradients->dout.rows, D)};
    pool_run(job.cpu->pool, backward_task, &job, job.split.tasks);
    float *const totals[] = {gradients->dweight, gradients->dbias};
    for (int i = 0; i < 2 && totals[i]; i++) {
        if (gradients->overwrite) memset(totals[i], 0, (size_t)D * sizeof(float));
        for (int64_t task = 0; task < job.split.tasks; task++)
            row_add(totals[i], totals[i], partial_sums(&job, task) + i * D, D);
    }
    const Tensor dresidual = fp32_tensor(gradients->dresidual, gradients->dout.rows, D);
    cpu_byproducts(backend, &gradients->also,
                   gradients->rounded_copy.data ? &gradients->rounded_copy : &dresidual);
}

// LayerNorm is computed in fp32. Each pass goes over a group of rows before the next pass begins, so that the
// rows' reductions overlap instead of waiting on each other.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

typedef struct {
    const Cpu *cpu;
    const LayerNorm *norm;
    const LayerNormGradients *gradients;
    RowSplit split;
} LayerNormJob;

static void normalize_rows(Block out, const LayerNorm *norm, int64_t first) {
    const int64_t D = out.cols;
    const float *input = norm->input + first * D, *weight = norm->weight, *bias = norm->bias;
    float *mean = norm->mean + first, *rstd = norm->rstd + first;
    for (int64_t r = 0; r < out.rows; r++) {
        vfloat sum = {0};
        EACH_VECTOR(c, n, D, sum += vload_first(input + r * D + c, n));
        mean[r] = vsum(sum) / (float)D;
    }
    // The squares are taken about the mean, so that the variance does not cancel.
    for (int64_t r = 0; r < out.rows; r++) {
        vfloat sum = {0};
        EACH_VECTOR(c, n, D, {
            const vfloat centred = vfirst_or(vload_first(input + r * D + c, n) - mean[r], n, 0);
            sum = vfma(centred, centred, sum);
        });
        rstd[r] = 1 / sqrtf(vsum(sum) / (float)D + LAYERNORM_EPSILON);
    }
    for (int64_t r = 0; r < out.rows; r++) {
        const float centre = mean[r], factor = rstd[r];
        EACH_VECTOR(c, n, D, {
            const vfloat normal = (vload_first(input + r * D + c, n) - centre) * factor;
            vstore_first(block_row(out, r) + c,
                         vfma(normal, vload_first(weight + c, n), vload_first(bias + c, n)), n);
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
        normalize_rows(rows, job->norm, row);
        caster_store(&caster, out, row, 0, rows);
    }
    caster_finish(&caster);
}

void cpu_layernorm_forward(Backend *backend, const LayerNorm *norm) {
    const LayerNormJob job = {as_cpu(backend), norm, NULL, split_rows(norm->out.rows, norm->out.cols)};
    pool_run(job.cpu->pool, forward_task, &job, job.split.tasks);
    cpu_byproducts(backend, &norm->also, &norm->out);
}

// With g = dout * weight: dx = rstd * (g - mean(g) - normal * mean(g * normal)).
static void backward_rows(Block dx, bool accumulate, float *dweight, float *dbias, Block dout,
                          const LayerNorm *norm, int64_t first) {
    const int64_t D = dx.cols;
    const float *input = norm->input + first * D, *weight = norm->weight;
    float mean_g[ROW_GROUP], mean_g_normal[ROW_GROUP];
    for (int64_t r = 0; r < dx.rows; r++) {
        const float centre = norm->mean[first + r], factor = norm->rstd[first + r];
        vfloat sum_g = {0}, sum_g_normal = {0};
        EACH_VECTOR(c, n, D, {
            const vfloat normal = vfirst_or((vload_first(input + r * D + c, n) - centre) * factor, n, 0);
            const vfloat dy = vload_first(block_row(dout, r) + c, n), g = dy * vload_first(weight + c, n);
            sum_g += g;
            sum_g_normal = vfma(g, normal, sum_g_normal);
            vstore_first(dweight + c, vfma(dy, normal, vload_first(dweight + c, n)), n);
            vstore_first(dbias + c, dy + vload_first(dbias + c, n), n);
        });
        mean_g[r] = vsum(sum_g) / (float)D;
        mean_g_normal[r] = vsum(sum_g_normal) / (float)D;
    }
    for (int64_t r = 0; r < dx.rows; r++) {
        const float centre = norm->mean[first + r], factor = norm->rstd[first + r];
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
        backward_rows(dx, g->accumulate, partial, partial + D, block_to_read(&g->dout, row, 0, scratch),
                      job->norm, row);
        if (g->rounded_copy.data) caster_store(&caster, &g->rounded_copy, row, 0, dx);
    }
    caster_finish(&caster);
}

void cpu_layernorm_backward(Backend *backend, const LayerNormGradients *gradients, const LayerNorm *norm) {
    const int64_t D = gradients->dout.cols;
    const LayerNormJob job = {as_cpu(backend), norm, gradients, split_rows(gradients->dout.rows, D)};
    pool_run(job.cpu->pool, backward_task, &job, job.split.tasks);
    if (gradients->overwrite) {
        memset(gradients->dweight, 0, (size_t)D * sizeof(float));
        memset(gradients->dbias, 0, (size_t)D * sizeof(float));
    }
    for (int64_t task = 0; task < job.split.tasks; task++) {
        row_add(gradients->dweight, gradients->dweight, partial_sums(&job, task), D);
        row_add(gradients->dbias, gradients->dbias, partial_sums(&job, task) + D, D);
    }
    const Tensor dresidual = fp32_tensor(gradients->dresidual, gradients->dout.rows, D);
    cpu_byproducts(backend, &gradients->also,
                   gradients->rounded_copy.data ? &gradients->rounded_copy : &dresidual);
}

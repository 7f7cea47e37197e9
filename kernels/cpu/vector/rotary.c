// The rotary positions, and the QK norm before them, take one row of one projection at a time.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

typedef struct {
    const Cpu *cpu;
    const Rotary *op;
    const RotaryGradients *gradients;
    RowSplit split;
} RotaryJob;

// Rotates every head of a row. A `sign` of -1 turns them back, which is also the derivative.
static void rotate(Block out, const float *in, const Rotary *op, int64_t row, float sign) {
    const int64_t half = op->head_size / 2;
    const float *cosines = op->table + row % op->context * op->head_size, *sines = cosines + half;
    for (int64_t at = 0; at < out.cols; at += op->head_size)
        EACH_VECTOR(c, n, half, {
            const vfloat cosine = vload_first(cosines + c, n), sine = vload_first(sines + c, n) * sign;
            const vfloat first = vload_first(in + at + c, n), second = vload_first(in + at + half + c, n);
            vstore_first(out.data + at + c, first * cosine - second * sine, n);
            vstore_first(out.data + at + half + c, second * cosine + first * sine, n);
        });
}

// Returns one of the task's rows of scratch memory, as wide as that projection.
static Block scratch_row(const RotaryJob *job, int thread, int index, int kind) {
    const int64_t stride = round_up(job->op->out.cols, LANES);
    return (Block){thread_scratch(job->cpu, thread) + index * stride, 1, job->op->in[kind].cols, stride};
}

static int64_t first_column(const Rotary *op, int kind) {
    return kind == HEAD_Q ? 0 : op->in[HEAD_Q].cols + (kind - HEAD_K) * op->in[HEAD_K].cols;
}

// Normalizes a row's heads into `y`, and returns them rounded. `factors` gets one value per head.
static Block normalize(Block y, float *factors, Block x, const Rotary *op, Caster *caster, float *spare) {
    for (int64_t at = 0; at < x.cols; at += op->head_size)
        *factors++ = row_normalize(y.data + at, x.data + at, op->head_size, op->norm_epsilon);
    return caster_round(caster, y, spare);
}

static void forward_task(const void *argument, int64_t task, int thread) {
    const RotaryJob *job = argument;
    const Rotary *op = job->op;
    Caster of_out = caster_begin(op->out.cast),
           of_normalized[2] = {caster_begin(op->normalized[HEAD_Q]), caster_begin(op->normalized[HEAD_K])};
    for (int64_t row = split_begin(job->split, task); row < split_end(job->split, task); row++) {
        for (int kind = HEAD_Q; kind < HEAD_KINDS; kind++) {
            const Block y = scratch_row(job, thread, 0, kind),
                        out = block_to_write(&op->out, row, first_column(op, kind), y);
            Block x = block_to_read(&op->in[kind], row, 0, y);
            if (kind != HEAD_V && op->norm_epsilon > 0)
                x = normalize(y, scratch_row(job, thread, 1, kind).data, x, op, &of_normalized[kind],
                              scratch_row(job, thread, 2, kind).data);
            for (int64_t at = 0; kind != HEAD_V && op->weights[kind] && at < x.cols; at += op->head_size)
                row_multiply(x.data + at, x.data + at, op->weights[kind], op->head_size);
            if (kind != HEAD_V) rotate(out, x.data, op, row, 1);
            caster_store(&of_out, &op->out, row, first_column(op, kind), kind == HEAD_V ? x : out);
        }
    }
    caster_finish(&of_out);
    for (int kind = HEAD_Q; kind < HEAD_V; kind++) caster_finish(&of_normalized[kind]);
}

void cpu_rotary_forward(Backend *backend, const Rotary *op) {
    const RotaryJob job = {as_cpu(backend), op, NULL, split_rows(op->out.rows, op->out.cols)};
    pool_run(job.cpu->pool, forward_task, &job, job.split.tasks);
}

// Returns a task's partial sum of a norm's weight gradient.
static float *partial_sums(const RotaryJob *job, int64_t task, int kind) {
    return job->cpu->shared + (task * HEAD_V + kind) * round_up(job->op->head_size, WIDEST_PANEL);
}

// Turns the gradient of the norm's output into that of its input, in place.
static void norm_backward(Block d, float *dweight, const RotaryJob *job, int64_t row, int kind, int thread) {
    const Rotary *op = job->op;
    const int64_t size = op->head_size;
    const Block y = scratch_row(job, thread, 1, kind);
    float *factors = scratch_row(job, thread, 2, kind).data;
    Caster uncounted = caster_begin((Cast){op->normalized[kind].format, NULL});
    const Block rounded = normalize(y, factors, block_to_read(&op->in[kind], row, 0, y), op, &uncounted,
                                    scratch_row(job, thread, 3, kind).data);
    for (int64_t at = 0; at < d.cols; at += size) {
        if (op->weights[kind]) {
            EACH_VECTOR(c, n, size,
                        vstore_first(dweight + c,
                                     vfma(vload_first(d.data + at + c, n),
                                          vload_first(rounded.data + at + c, n), vload_first(dweight + c, n)),
                                     n));
            row_multiply(d.data + at, d.data + at, op->weights[kind], size);
        }
        row_normalize_backward(d.data + at, d.data + at, y.data + at, *factors++, size);
    }
}

static void backward_task(const void *argument, int64_t task, int thread) {
    const RotaryJob *job = argument;
    const Rotary *op = job->op;
    const RotaryGradients *g = job->gradients;
    for (int kind = HEAD_Q; kind < HEAD_KINDS; kind++) {
        const Block scratch = scratch_row(job, thread, 0, kind);
        Caster caster = caster_begin(g->din[kind].cast);
        if (kind != HEAD_V) memset(partial_sums(job, task, kind), 0, (size_t)op->head_size * sizeof(float));
        for (int64_t row = split_begin(job->split, task); row < split_end(job->split, task); row++) {
            const Block dout = block_to_read(&g->dout, row, first_column(op, kind), scratch),
                        din = block_to_write(&g->din[kind], row, 0, scratch);
            if (kind != HEAD_V) rotate(din, dout.data, op, row, -1);
            if (kind != HEAD_V && op->norm_epsilon > 0)
                norm_backward(din, partial_sums(job, task, kind), job, row, kind, thread);
            caster_store(&caster, &g->din[kind], row, 0, kind == HEAD_V ? dout : din);
        }
        caster_finish(&caster);
    }
}

void cpu_rotary_backward(Backend *backend, const RotaryGradients *g, const Rotary *op) {
    const RotaryJob job = {as_cpu(backend), op, g, split_rows(op->out.rows, op->out.cols)};
    pool_run(job.cpu->pool, backward_task, &job, job.split.tasks);
    for (int kind = HEAD_Q; kind < HEAD_V && op->weights[kind]; kind++) {
        if (g->overwrite) memset(g->dweights[kind], 0, (size_t)op->head_size * sizeof(float));
        for (int64_t task = 0; task < job.split.tasks; task++)
            row_add(g->dweights[kind], g->dweights[kind], partial_sums(&job, task, kind), op->head_size);
    }
    for (int kind = HEAD_Q; kind < HEAD_KINDS; kind++) cpu_byproducts(backend, &g->also[kind], &g->din[kind]);
}

#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

typedef struct {
    float *out;
    const float *token_table, *position_table;
    const Embedding *embedding;
    RowSplit split;
} ForwardJob;

static void forward_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const ForwardJob *job = argument;
    const Embedding e = *job->embedding;
    for (int64_t row = split_begin(job->split, task); row < split_end(job->split, task); row++) {
        float *out = job->out + row * e.width;
        for (int64_t k = 0; e.packed.words && k < e.width; k++)
            out[k] = packed_weight(&e.packed, k, e.tokens[row]);
        const float *token = e.packed.words ? out : job->token_table + e.tokens[row] * e.width;
        if (job->position_table)
            row_add(out, token, job->position_table + row % e.context * e.width, e.width);
        row_scale(out, job->position_table ? out : token, e.gain, e.width);
    }
}

void cpu_embed_forward(Backend *backend, float *out, const float *token_table, const float *position_table,
                       const Embedding *embedding) {
    const ForwardJob job = {out, token_table, position_table, embedding,
                            split_rows(embedding->rows, embedding->width)};
    pool_run(as_cpu(backend)->pool, forward_task, &job, job.split.tasks);
}

// Tasks own columns of the tables, so each walks the rows in order and no two write the same element.
enum { TASK_COLS = 64 };

typedef struct {
    float *dtoken_table, *dposition_table;
    const float *dout;
    const Embedding *embedding;
} BackwardJob;

static void add_scaled(float *sum, const float *values, float factor, int64_t count) {
    EACH_VECTOR(c, n, count,
                vstore_first(sum + c, vload_first(sum + c, n) + vload_first(values + c, n) * factor, n));
}

static void backward_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const BackwardJob *job = argument;
    const Embedding e = *job->embedding;
    const int64_t col = task * TASK_COLS;
    for (int64_t row = 0; row < e.rows; row++) {
        const float *dout = job->dout + row * e.width + col;
        const int64_t count = min_i64(TASK_COLS, e.width - col);
        if (!e.has_padding || e.tokens[row] != e.padding_token)
            add_scaled(job->dtoken_table + e.tokens[row] * e.width + col, dout, e.gain, count);
        if (job->dposition_table)
            add_scaled(job->dposition_table + row % e.context * e.width + col, dout, e.gain, count);
    }
}

void cpu_embed_backward(Backend *backend, float *dtoken_table, float *dposition_table, const float *dout,
                        const Embedding *embedding) {
    const BackwardJob job = {dtoken_table, dposition_table, dout, embedding};
    pool_run(as_cpu(backend)->pool, backward_task, &job, ceil_div(embedding->width, TASK_COLS));
}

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
        const float *position = job->position_table + row % e.context * e.width;
        float *out = job->out + row * e.width;
        for (int64_t k = 0; e.packed.words && k < e.width; k++)
            out[k] = packed_weight(&e.packed, k, e.tokens[row]);
        const float *token = e.packed.words ? out : job->token_table + e.tokens[row] * e.width;
        EACH_VECTOR(
            c, n, e.width,
            vstore_first(out + c, (vload_first(token + c, n) + vload_first(position + c, n)) * e.gain, n));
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

static void backward_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const BackwardJob *job = argument;
    const Embedding e = *job->embedding;
    const int64_t col = task * TASK_COLS;
    for (int64_t row = 0; row < e.rows; row++) {
        float *dtoken = job->dtoken_table + e.tokens[row] * e.width + col;
        float *dposition = job->dposition_table + row % e.context * e.width + col;
        const float *dout = job->dout + row * e.width + col;
        EACH_VECTOR(c, n, min_i64(TASK_COLS, e.width - col), {
            const vfloat gradient = vload_first(dout + c, n) * e.gain;
            vstore_first(dtoken + c, vload_first(dtoken + c, n) + gradient, n);
            vstore_first(dposition + c, vload_first(dposition + c, n) + gradient, n);
        });
    }
}

void cpu_embed_backward(Backend *backend, float *dtoken_table, float *dposition_table, const float *dout,
                        const Embedding *embedding) {
    const BackwardJob job = {dtoken_table, dposition_table, dout, embedding};
    pool_run(as_cpu(backend)->pool, backward_task, &job, ceil_div(embedding->width, TASK_COLS));
}

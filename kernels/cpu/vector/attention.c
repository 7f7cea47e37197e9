// Causal attention, one task per sequence and head, NR queries at a time.
//
// Scores are kept transposed, as [key][query]. A query is then a lane, so the softmax needs no reduction
// across lanes, and only the keys up to the panel's last query are ever computed.
#include "kernels/cpu/vector/gemm.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"
#include "kernels/cpu/vector/vmath.h"

typedef struct {
    const Cpu *cpu;
    const Attention *attention;
    const Tensor *dqkv, *dout;
    Cast dscores;
} AttentionJob;

// One head of one sequence, and the scratch memory that is still free.
typedef struct {
    int64_t T, D, size;
    int64_t row, col; // of the head's corner in a [R, D] tensor
    float *logsumexp;
    float *free;
} Head;

static Head head_of(const AttentionJob *job, int64_t task, int thread) {
    const Attention *a = job->attention;
    const int64_t T = a->context, size = a->out.cols / a->heads;
    return (Head){T, a->out.cols, size, task / a->heads * T, task % a->heads * size, a->logsumexp + task * T,
                  thread_scratch(job->cpu, thread)};
}

// Scratch with its columns padded to whole panels.
static Block take(Head *head, int64_t rows, int64_t cols) {
    const Block block = {head->free, rows, cols, round_up(cols, NR)};
    head->free += rows * block.stride;
    return block;
}

static Block take_zeros(Head *head, int64_t rows, int64_t cols) {
    const Block block = take(head, rows, cols);
    memset(block.data, 0, (size_t)(rows * block.stride) * sizeof *block.data);
    return block;
}

// The head's [T, size] part of a tensor. `section` picks q, k or v.
static Block load_head(Head *head, const Tensor *from, int section) {
    const Block block = head->size % NR ? take_zeros(head, head->T, head->size) : take(head, head->T, head->size);
    widen(block, from, head->row, section * head->D + head->col);
    return block;
}

static Block rows_of(Block block, int64_t first, int64_t rows) {
    return (Block){block_row(block, first), rows, block.cols, block.stride};
}

static GemmA as_left(Block block) { return (GemmA){block.data, block.stride, 1}; }
static GemmA as_left_transposed(Block block) { return (GemmA){block.data, 1, block.stride}; }
static GemmB as_right(Block block) { return (GemmB){block.data, block.stride, NR}; }

// out[key][query] = keys[key] . queries[query]; `panel` is scratch.
static void dot_products(Block out, Block keys, Block queries, Block panel, Prefetcher *prefetcher) {
    const Operand transposed = {fp32_tensor(queries.data, queries.rows, queries.stride), SUM_OVER_COLS};
    pack_panels(panel.data, &transposed, 0, 0, queries.cols, queries.rows);
    gemm(out, as_left(keys), as_right(panel), keys.cols, false, prefetcher);
}

// Which of the vector's queries may see `key`. The panel's queries start at `first`.
INLINE vint sees(int64_t key, int64_t first, int vector) {
    return vlane_numbers() + vector * LANES >= (int32_t)(key - first);
}

// Turns a panel of dot products into probabilities, and gives each query's logsumexp.
static void softmax(Block scores, float *logsumexp, int64_t first, float scale) {
    vfloat largest[NV], sum[NV] = {0};
    for (int j = 0; j < NV; j++) largest[j] = vsplat(-INFINITY);
    for (int64_t key = 0; key < scores.rows; key++) {
        UNROLLED for (int j = 0; j < NV; j++) {
            vfloat score = vload(block_row(scores, key) + j * LANES) * scale;
            if (key > first) score = vselect(sees(key, first, j), score, vsplat(-INFINITY));
            largest[j] = vmax(largest[j], score);
            vstore(block_row(scores, key) + j * LANES, score);
        }
    }
    for (int64_t key = 0; key < scores.rows; key++) {
        vfloat e[NV];
        UNROLLED for (int j = 0; j < NV; j++) e[j] = vload(block_row(scores, key) + j * LANES) - largest[j];
        vexp(e, NV);
        UNROLLED for (int j = 0; j < NV; j++) {
            sum[j] += e[j];
            vstore(block_row(scores, key) + j * LANES, e[j]);
        }
    }
    for (int64_t i = 0; i < scores.cols; i++) logsumexp[i] = largest[i / LANES][i % LANES] + logf(sum[i / LANES][i % LANES]);
    UNROLLED for (int j = 0; j < NV; j++) {
        const vfloat share = 1 / sum[j];
        for (float *p = scores.data + j * LANES; p < block_row(scores, scores.rows); p += NR) vstore(p, vload(p) * share);
    }
}

// While a head is computed, the next one is fetched: most often the same thread gets it or its neighbour.
static void prefetch_head(Prefetcher *p, const Head *head, const Tensor *t, int sections) {
    for (int s = 0; s < sections; s++) prefetcher_add(p, t, head->row, s * head->D + head->col, head->T, head->size);
}

static void forward_task(const void *argument, int64_t task, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->attention;
    Head head = head_of(job, task, thread);
    const Block q = load_head(&head, &a->qkv, 0), k = load_head(&head, &a->qkv, 1), v = load_head(&head, &a->qkv, 2);
    const Block out = take(&head, head.T, head.size), panel = take(&head, head.size, NR);
    float *scores = take(&head, head.T, NR).data;
    Caster probabilities = caster_begin(a->probabilities), output = caster_begin(a->out.cast);
    Prefetcher prefetcher = {0};
    prefetch_head(&prefetcher, &head, &a->out, 1);
    prefetcher_pace(&prefetcher, ceil_div(head.T, MR));

    for (int64_t first = 0; first < head.T; first += NR) {
        const int64_t queries = min_i64(NR, head.T - first), keys = first + queries;
        const Block p = {scores, keys, queries, NR};
        dot_products(p, k, rows_of(q, first, queries), panel, &prefetcher);
        softmax(p, head.logsumexp + first, first, a->scale);
        caster_round(&probabilities, p);
        gemm(rows_of(out, first, queries), as_left_transposed(p), as_right(v), keys, false, NULL);
    }
    caster_store(&output, &a->out, head.row, head.col, out);
    caster_finish(&probabilities);
    caster_finish(&output);
}

static int64_t head_count(const Attention *a) { return a->out.rows / a->context * a->heads; }

void cpu_attention_forward(Backend *backend, const Attention *attention) {
    const AttentionJob job = {.cpu = as_cpu(backend), .attention = attention};
    pool_run(job.cpu->pool, forward_task, &job, head_count(attention));
}

// In place: dot products become probabilities p, and their gradient dp becomes the scores', p * (dp - delta).
static void softmax_backward(Block p, Block dp, const float *logsumexp, const float *delta, int64_t first, float scale) {
    float padded[NR] = {0};
    memcpy(padded, logsumexp, (size_t)p.cols * sizeof *padded);
    for (int64_t key = 0; key < p.rows; key++) {
        vfloat e[NV];
        UNROLLED for (int j = 0; j < NV; j++) e[j] = vload(block_row(p, key) + j * LANES) * scale - vload(padded + j * LANES);
        vexp(e, NV);
        UNROLLED for (int j = 0; j < NV; j++) {
            vfloat dscore = e[j] * (vload(block_row(dp, key) + j * LANES) - vload(delta + j * LANES));
            if (key > first) {
                e[j] = vkeep(sees(key, first, j), e[j]);
                dscore = vkeep(sees(key, first, j), dscore);
            }
            vstore(block_row(p, key) + j * LANES, e[j]);
            vstore(block_row(dp, key) + j * LANES, dscore);
        }
    }
}

static void backward_task(const void *argument, int64_t task, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->attention;
    Head head = head_of(job, task, thread);
    const Block q = load_head(&head, &a->qkv, 0), k = load_head(&head, &a->qkv, 1), v = load_head(&head, &a->qkv, 2);
    const Block out = load_head(&head, &a->out, 0), dout = load_head(&head, job->dout, 0);
    const Block dq = take(&head, head.T, head.size);
    const Block dk = take_zeros(&head, head.T, head.size), dv = take_zeros(&head, head.T, head.size);
    const Block panel = take(&head, head.size, NR);
    float *scores = take(&head, head.T, NR).data, *dscores = take(&head, head.T, NR).data;
    // The forward pass has counted these probabilities already.
    Caster probabilities = caster_begin((Cast){a->probabilities.format, NULL});
    Caster score_gradients = caster_begin(job->dscores), output = caster_begin(job->dqkv->cast);
    Prefetcher prefetcher = {0};
    prefetch_head(&prefetcher, &head, job->dqkv, 3);
    prefetcher_pace(&prefetcher, 4 * ceil_div(head.T, MR));

    for (int64_t first = 0; first < head.T; first += NR) {
        const int64_t queries = min_i64(NR, head.T - first), keys = first + queries;
        const Block p = {scores, keys, queries, NR}, ds = {dscores, keys, queries, NR};
        const Block panel_q = rows_of(q, first, queries), panel_dout = rows_of(dout, first, queries);
        float delta[NR] = {0}; // sum(p * dp) over the keys, which is dout . out
        for (int64_t i = 0; i < queries; i++) delta[i] = row_dot(block_row(panel_dout, i), block_row(out, first + i), head.size);

        dot_products(p, k, panel_q, panel, &prefetcher);
        dot_products(ds, v, panel_dout, panel, &prefetcher);
        softmax_backward(p, ds, head.logsumexp + first, delta, first, a->scale);
        caster_round(&probabilities, p);
        caster_round(&score_gradients, ds);
        gemm(rows_of(dv, 0, keys), as_left(p), as_right(panel_dout), queries, true, NULL);
        gemm(rows_of(dk, 0, keys), as_left(ds), as_right(panel_q), queries, true, NULL);
        gemm(rows_of(dq, first, queries), as_left_transposed(ds), as_right(k), keys, false, NULL);
    }
    row_scale(dq.data, dq.data, a->scale, head.T * dq.stride);
    row_scale(dk.data, dk.data, a->scale, head.T * dk.stride);
    caster_store(&output, job->dqkv, head.row, head.col, dq);
    caster_store(&output, job->dqkv, head.row, head.D + head.col, dk);
    caster_store(&output, job->dqkv, head.row, 2 * head.D + head.col, dv);
    caster_finish(&score_gradients);
    caster_finish(&output);
}

void cpu_attention_backward(Backend *backend, const Tensor *dqkv, Cast dscores, const Tensor *dout,
                            const Attention *attention) {
    const AttentionJob job = {as_cpu(backend), attention, dqkv, dout, dscores};
    pool_run(job.cpu->pool, backward_task, &job, head_count(attention));
}

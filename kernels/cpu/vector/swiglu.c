// SwiGLU is elementwise, so its tensors are taken as flat arrays,
// in pieces that stay in the first-level cache.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"
#include "kernels/cpu/vector/vmath.h"

enum { PIECE = 512, PIECES_PER_TASK = 32 };

typedef struct {
    const SwiGlu *op;
    const SwiGluGradients *gradients;
    int64_t count;
} SwiGluJob;

// silu = x sigmoid(x), and if it is wanted, slope = sigmoid(x) (1 + x (1 - sigmoid(x))).
// The outputs have room for a whole piece.
INLINE void silu_piece(float *silu, float *slope, Block x) {
    const int ways = WAYS;
    for (int64_t c = 0; c < x.cols; c += WAYS * LANES) {
        vfloat v[WAYS], sigmoid[WAYS], rest[WAYS];
        if (c + WAYS * LANES <= x.cols)
            EACH_WAY(w) v[w] = vload(x.data + c + w * LANES);
        else
            EACH_WAY(w)
        v[w] =
            c + w * LANES < x.cols ? vload_first(x.data + c + w * LANES, x.cols - c - w * LANES) : vsplat(0);
        vsigmoid(sigmoid, rest, v, ways);
        EACH_WAY(w) vstore(silu + c + w * LANES, v[w] * sigmoid[w]);
        if (slope) EACH_WAY(w) vstore(slope + c + w * LANES, sigmoid[w] * vfma(v[w], rest[w], vsplat(1)));
    }
}

static Block piece_in(float *memory, int64_t count) { return (Block){memory, 1, count, PIECE}; }

// Writes a * b into the tensor's piece. `scratch` may be one of the two.
static void store_product(Caster *caster, const Tensor *to, int64_t at, Block a, Block b, float *scratch) {
    const Block product = block_to_write(to, 0, at, piece_in(scratch, a.cols));
    row_multiply(product.data, a.data, b.data, a.cols);
    caster_store(caster, to, 0, at, product);
}

static int64_t task_end(const SwiGluJob *job, int64_t task) {
    return min_i64(job->count, (task + 1) * PIECES_PER_TASK * PIECE);
}

static void forward_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const SwiGluJob *job = argument;
    const SwiGlu *op = job->op;
    _Alignas(64) float silu[PIECE], rounded[PIECE], read[PIECE];
    Caster of_activation = caster_begin(op->activation), of_out = caster_begin(op->out.cast);
    for (int64_t at = task * PIECES_PER_TASK * PIECE; at < task_end(job, task); at += PIECE) {
        const int64_t count = min_i64(PIECE, job->count - at);
        silu_piece(silu, NULL, block_to_read(&op->gate, 0, at, piece_in(read, count)));
        const Block activation = caster_round(&of_activation, piece_in(silu, count), rounded);
        store_product(&of_out, &op->out, at, activation, block_to_read(&op->up, 0, at, piece_in(read, count)),
                      read);
    }
    caster_finish(&of_activation);
    caster_finish(&of_out);
}

static void backward_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const SwiGluJob *job = argument;
    const SwiGlu *op = job->op;
    const SwiGluGradients *g = job->gradients;
    _Alignas(64) float silu[PIECE], slope[PIECE], rounded[PIECE], read[PIECE], read_dout[PIECE];
    Caster of_activation = caster_begin((Cast){op->activation.format, NULL}),
           of_dactivation = caster_begin(g->dactivation), of_dgate = caster_begin(g->dgate.cast),
           of_dup = caster_begin(g->dup.cast);
    for (int64_t at = task * PIECES_PER_TASK * PIECE; at < task_end(job, task); at += PIECE) {
        const int64_t count = min_i64(PIECE, job->count - at);
        const Block dout = block_to_read(&g->dout, 0, at, piece_in(read_dout, count));
        silu_piece(silu, slope, block_to_read(&op->gate, 0, at, piece_in(read, count)));
        store_product(&of_dup, &g->dup, at, dout,
                      caster_round(&of_activation, piece_in(silu, count), rounded), silu);
        row_multiply(read, dout.data, block_to_read(&op->up, 0, at, piece_in(read, count)).data, count);
        const Block dactivation = caster_round(&of_dactivation, piece_in(read, count), rounded);
        store_product(&of_dgate, &g->dgate, at, dactivation, piece_in(slope, count), slope);
    }
    caster_finish(&of_dactivation);
    caster_finish(&of_dgate);
    caster_finish(&of_dup);
}

void cpu_swiglu_forward(Backend *backend, const SwiGlu *op) {
    const SwiGluJob job = {op, NULL, op->gate.rows * op->gate.cols};
    pool_run(as_cpu(backend)->pool, forward_task, &job, ceil_div(job.count, PIECES_PER_TASK * PIECE));
    cpu_byproducts(backend, &op->also, &op->out);
}

void cpu_swiglu_backward(Backend *backend, const SwiGluGradients *gradients, const SwiGlu *op) {
    const SwiGluJob job = {op, gradients, op->gate.rows * op->gate.cols};
    pool_run(as_cpu(backend)->pool, backward_task, &job, ceil_div(job.count, PIECES_PER_TASK * PIECE));
    cpu_byproducts(backend, &gradients->of_dgate, &gradients->dgate);
    cpu_byproducts(backend, &gradients->of_dup, &gradients->dup);
}

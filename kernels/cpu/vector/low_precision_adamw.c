// Low-precision AdamW converts a block to fp32, updates it by the scalar rule, and casts it back.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/operations.h"

typedef struct {
    const LowPrecisionAdamW *op;
    RowSplit blocks;
} LowPrecisionJob;

static Tensor array_of(void *data, Format format, int64_t count) {
    return tensor_of(data, 1, count, (Cast){format, NULL});
}

static void load(Block to, void *data, Format format, int64_t first) {
    const Tensor array = array_of(data, format, first + to.cols);
    widen(to, &array, 0, first);
}

static void store(void *data, Format format, int64_t first, Block values) {
    const Tensor array = array_of(data, format, first + values.cols);
    Caster caster = caster_begin(array.cast);
    caster_store(&caster, &array, 0, first, values);
}

static void load_moments(Block to, const LowPrecisionAdamW *op, void *data, int64_t first) {
    if (!op->kind.coded_moments) {
        load(to, data, op->kind.moments, first);
        return;
    }
    const MomentBlock *block = (const MomentBlock *)data + first / MOMENT_BLOCK;
    for (int64_t i = 0; i < to.cols; i++)
        to.data[i] = moment_decode(block->codes[i], block->amax, data == op->m);
}

static void store_moments(const LowPrecisionAdamW *op, void *data, int64_t first, Block values,
                          uint64_t key) {
    if (op->kind.coded_moments)
        moment_block_update((MomentBlock *)data + first / MOMENT_BLOCK, values.data, (int)values.cols,
                            data == op->m, key, (uint32_t)first);
    else
        store(data, op->kind.moments, first, values);
}

static void low_precision_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const LowPrecisionJob *job = argument;
    const LowPrecisionAdamW *op = job->op;
    const OptimizerKind kind = op->kind;
    const AdamStep step = op->step->adam;
    const uint64_t key = random_key(op->key, (uint64_t)op->step->updates);
    float w[MOMENT_BLOCK], m[MOMENT_BLOCK], v[MOMENT_BLOCK], compensation[MOMENT_BLOCK] = {0};
    for (int64_t b = split_begin(job->blocks, task); b < split_end(job->blocks, task); b++) {
        const int64_t first = b * MOMENT_BLOCK, n = min_i64(MOMENT_BLOCK, op->count - first);
        load((Block){w, 1, n, n}, op->weights, kind.weights, first);
        load_moments((Block){m, 1, n, n}, op, op->m, first);
        load_moments((Block){v, 1, n, n}, op, op->v, first);
        if (op->compensation) load((Block){compensation, 1, n, n}, op->compensation, kind.weights, first);
        for (int64_t i = 0; i < n; i++) {
            AdamElement e = {w[i], m[i], v[i], compensation[i]};
            low_precision_adam_update(&e, op->gradients[first + i], adam_step_of(step, op->groups, first + i),
                                      &kind, random_word(key, (uint32_t)(first + i)));
            w[i] = e.weight;
            m[i] = e.m;
            v[i] = e.v;
            compensation[i] = e.compensation;
        }
        store(op->weights, kind.weights, first, (Block){w, 1, n, n});
        store_moments(op, op->m, first, (Block){m, 1, n, n}, key);
        store_moments(op, op->v, first, (Block){v, 1, n, n}, key);
        if (op->compensation) store(op->compensation, kind.weights, first, (Block){compensation, 1, n, n});
    }
}

void cpu_low_precision_adamw(Backend *backend, const LowPrecisionAdamW *op) {
    if (op->step->record.skipped) return;
    const LowPrecisionJob job = {op, split_rows(ceil_div(op->count, MOMENT_BLOCK), MOMENT_BLOCK)};
    pool_run(as_cpu(backend)->pool, low_precision_task, &job, job.blocks.tasks);
}

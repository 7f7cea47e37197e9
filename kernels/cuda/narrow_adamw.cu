// AdamW on narrow state. A warp has a block of 128 parameters, so that it can find the amax of 8-bit moments.
#include "kernels/cuda/pack.cuh"

enum { PER_LANE = MOMENT_BLOCK / WARP };

DEVICE float load_moment(const NarrowAdamW &op, const void *array, int64_t at) {
    if (!op.kind.coded_moments) return load_value(array, op.kind.moments, at);
    const MomentBlock *block = (const MomentBlock *)array + at / MOMENT_BLOCK;
    return moment_decode(block->codes[at % MOMENT_BLOCK], block->amax, array == op.m);
}

// The whole warp calls it. Values past the parameters' end are 0.
DEVICE void store_moments(const NarrowAdamW &op, void *array, int64_t first,
                          const float (&values)[PER_LANE]) {
    MomentBlock *block = (MomentBlock *)array + first / MOMENT_BLOCK;
    uint32_t bits = 0;
    UNROLLED for (const float value : values) bits = Max()(bits, magnitude_bits(value));
    const float amax = float_from_bits(reduce<WARP>(bits, Max()));
    __syncwarp(); // only a fence: all lanes have read the old amax
    if (op.kind.coded_moments && lane() == 0) block->amax = amax;
    UNROLLED for (int i = 0; i < PER_LANE; i++) {
        const int place = i * WARP + lane();
        if (first + place >= op.count) continue;
        if (op.kind.coded_moments)
            block->codes[place] = moment_encode(values[i], amax, array == op.m);
        else
            store_value(array, op.kind.moments, first + place, values[i]);
    }
}

KERNEL(BLOCK, 2) update(NarrowAdamW op) {
    if (op.step->record.skipped) return;
    const AdamStep step = op.step->adam;
    const uint64_t key = random_key(op.key, (uint64_t)op.step->updates);
    const Format f = op.kind.weights;
    for (int64_t first = grid_index<WARP>() * MOMENT_BLOCK; first < op.count;
         first += grid_size<WARP>() * MOMENT_BLOCK) {
        float m[PER_LANE] = {}, v[PER_LANE] = {};
        UNROLLED for (int i = 0; i < PER_LANE; i++) {
            const int64_t at = first + i * WARP + lane();
            if (at >= op.count) continue;
            AdamElement e = {load_value(op.weights, f, at), load_moment(op, op.m, at),
                             load_moment(op, op.v, at), op.lost ? load_value(op.lost, f, at) : 0};
            narrow_adam_update(&e, op.gradients[at], adam_step_of(step, op.undecayed, at), &op.kind,
                               random_word(key, (uint32_t)at));
            store_value(op.weights, f, at, e.weight);
            if (op.lost) store_value(op.lost, f, at, e.lost);
            m[i] = e.m, v[i] = e.v;
        }
        store_moments(op, op.m, first, m);
        store_moments(op, op.v, first, v);
    }
}

void gpu_narrow_adamw(Backend *backend, const NarrowAdamW *op) {
    Gpu *gpu = as_gpu(backend);
    LAUNCH(gpu, update, grid_for(gpu, op->count, BLOCK_WARPS * MOMENT_BLOCK), *op);
}

// The casts of numerics/quantizer.h, by its scalar rules. A thread has one block, or 16 values where there
// are no blocks; neighbouring threads have neighbouring lines, so a square block is a group of them.
#include "kernels/cuda/tensor_scale.cuh"

enum { GROUP = HADAMARD_SIZE };

// The operand as `lines` lines along its summed axis, cut into spans.
struct Lines {
    int64_t lines, depth, line_step, depth_step;
    int64_t span, spans, tiles; // a tile is one span of BLOCK lines
};

static Lines lines_of(const Quantization &op) {
    const int64_t rows = op.in.rows, cols = op.in.cols, span = max_i64(op.how.block, GROUP);
    Lines l = op.axis == SUM_OVER_COLS ? Lines{rows, cols, cols, 1, span, 0, 0}
                                       : Lines{cols, rows, 1, cols, span, 0, 0};
    l.spans = ceil_div(l.depth, span);
    l.tiles = l.spans * ceil_div(l.lines, BLOCK);
    return l;
}

// What lies outside the tensor is 0.
DEVICE void load_group(float (&group)[GROUP], const Quantization &op, const Lines &l, int64_t line,
                       int64_t k) {
    UNROLLED for (int i = 0; i < GROUP; i++) {
        const bool inside = line < l.lines && k + i < l.depth;
        group[i] =
            inside ? load_value(op.in.data, op.in.cast.format, line * l.line_step + (k + i) * l.depth_step)
                   : 0;
    }
    if (op.how.hadamard && op.axis == SUM_OVER_ROWS && k + GROUP <= l.depth) hadamard_transform(group);
}

DEVICE uint32_t span_amax(const Quantization &op, const Lines &l, int64_t line, int64_t first) {
    uint32_t amax = 0;
    for (int64_t k = first; k < first + l.span; k += GROUP) {
        float group[GROUP];
        load_group(group, op, l, line, k);
        UNROLLED for (const float value : group) amax = Max()(amax, finite_magnitude(value));
    }
    return amax;
}

KERNEL(BLOCK, 2) measure(Amaxes amaxes, Quantization op, Lines l) {
    if (delayed_scale_ready(op.out.scale)) return;
    uint32_t amax = 0;
    for (int64_t tile = blockIdx.x; tile < l.tiles; tile += gridDim.x)
        amax = Max()(amax, span_amax(op, l, tile / l.spans * BLOCK + threadIdx.x, tile % l.spans * l.span));
    store_amax(amaxes, amax);
}

DEVICE uint32_t square_amax(uint32_t mine, int size) {
    __shared__ uint32_t of_line[BLOCK];
    __syncthreads(); // the previous tile's have been read
    of_line[threadIdx.x] = mine;
    __syncthreads();
    for (int i = 0; i < size; i++) mine = Max()(mine, of_line[threadIdx.x / size * size + i]);
    return mine;
}

KERNEL(BLOCK, 2) round_spans(Quantization op, Lines l, Amaxes amaxes) {
    const float tensor_scale = op.out.scale ? choose_scale(op.out.scale, amaxes) : 1;
    const uint64_t key = op.how.stochastic ? random_key(op.key, (uint64_t)*op.counter) : 0;
    const float largest = format_largest(op.how.format);
    Counter counter({op.how.format, op.out.cast.counts});
    for (int64_t tile = blockIdx.x; tile < l.tiles; tile += gridDim.x) {
        const int64_t line = tile / l.spans * BLOCK + threadIdx.x, first = tile % l.spans * l.span;
        uint32_t amax = op.how.block ? span_amax(op, l, line, first) : 0;
        if (op.how.square) amax = square_amax(amax, op.how.block);
        if (line >= l.lines) continue;
        const BlockScale scale = quantizer_block_scale(&op.how, largest, amax, tensor_scale);
        if (op.out.units.data) op.out.units.data[line * l.spans + tile % l.spans] = scale.unit;
        for (int64_t k = first; k < first + l.span; k += GROUP) {
            float group[GROUP];
            load_group(group, op, l, line, k);
            UNROLLED for (int i = 0; i < GROUP; i++) {
                if (k + i >= l.depth) continue;
                const int64_t at = line * l.line_step + (k + i) * l.depth_step;
                if (counter.counts) counter.add(group[i], scale.factor);
                store_value(op.out.data, op.out.cast.format, at,
                            quantizer_round(&op.how, group[i], scale, random_word(key, (uint32_t)at)));
            }
        }
    }
    counter.flush();
}

void gpu_quantize_operand(Backend *backend, const Quantization *op) {
    Gpu *gpu = as_gpu(backend);
    const Lines l = lines_of(*op);
    const Amaxes amaxes = amaxes_for(gpu, l.tiles);
    if (op->out.scale) LAUNCH(gpu, measure, {dim3(amaxes.count)}, amaxes, *op, l);
    LAUNCH(gpu, round_spans, grid_for(gpu, l.tiles, 1), *op, l, amaxes);
}

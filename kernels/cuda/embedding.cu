// The embeddings. In the backward pass each row of a table has one writer, so there is no float atomic.
#include "kernels/cuda/columns.cuh"

KERNEL(BLOCK) forward(float *out, const float *token_table, const float *position_table, Embedding e) {
    const int64_t row_packs = ceil_div(e.width, PACK);
    for (int64_t index = grid_index(); index < e.rows * row_packs; index += grid_size()) {
        const int64_t row = index / row_packs, col = index % row_packs * PACK;
        const int n = pack_length(col, e.width);
        const Pack position = load_pack(position_table, row % e.context * e.width + col, n);
        Pack x = load_pack(token_table, e.tokens[row] * e.width + col, n);
        EACH_IN_PACK(i) x.v[i] = (x.v[i] + position.v[i]) * e.gain;
        store_pack(out, row * e.width + col, n, x);
    }
}

KERNEL(BLOCK) forward_packed(float *out, const float *position_table, Embedding e) {
    for (int64_t at = grid_index(); at < e.rows * e.width; at += grid_size()) {
        const int64_t row = at / e.width, col = at % e.width;
        out[at] =
            (packed_weight(&e.packed, col, e.tokens[row]) + position_table[row % e.context * e.width + col]) *
            e.gain;
    }
}

void gpu_embed_forward(Backend *backend, float *out, const float *token_table, const float *position_table,
                       const Embedding *e) {
    Gpu *gpu = as_gpu(backend);
    if (e->packed.words)
        return LAUNCH(gpu, forward_packed, grid_for(gpu, e->rows * e->width), out, position_table, *e);
    LAUNCH(gpu, forward, grid_for(gpu, e->rows * ceil_div(e->width, PACK)), out, token_table, position_table,
           *e);
}

KERNEL(BLOCK) position_gradients(float *dtable, const float *dout, Embedding e) {
    const int64_t sequence = e.context * e.width;
    for (int64_t at = grid_index() * PACK; at < sequence; at += grid_size() * PACK) {
        const int n = pack_length(at, sequence);
        Pack sum = load_pack(dtable, at, n);
        for (int64_t start = 0; start < e.rows * e.width; start += sequence) {
            const Pack gradient = load_pack(dout, start + at, n);
            EACH_IN_PACK(i) sum.v[i] += gradient.v[i] * e.gain;
        }
        store_pack(dtable, at, n, sum);
    }
}

// `first_rows` starts as all ones.
KERNEL(BLOCK) find_first_rows(unsigned long long *first_rows, Embedding e) {
    for (int64_t row = grid_index(); row < e.rows; row += grid_size())
        atomicMin(&first_rows[e.tokens[row]], (unsigned long long)row);
}

// The block of a token's first row gathers all its rows. Its warps take turns of 32, since in a character
// model one token can have a sixth of them.
KERNEL(BLOCK)
token_gradients(float *dtable, const float *dout, const unsigned long long *first_rows, Embedding e) {
    const int64_t left = (int64_t)blockIdx.y * BLOCK_COLS, col = left + lane() * PACK;
    const int n = pack_length(col, e.width);
    for (int64_t first = blockIdx.x; first < e.rows; first += gridDim.x) {
        const int32_t token = e.tokens[first];
        if ((int64_t)first_rows[token] != first) continue;
        Pack sum = {};
        for (int64_t start = first + warp() * WARP; start < e.rows; start += BLOCK) {
            const bool mine = start + lane() < e.rows && e.tokens[start + lane()] == token;
            for (unsigned matches = __ballot_sync(ALL_LANES, mine); matches; matches &= matches - 1) {
                const Pack gradient = load_pack(dout, (start + __ffs((int)matches) - 1) * e.width + col, n);
                EACH_IN_PACK(i) sum.v[i] += gradient.v[i] * e.gain;
            }
        }
        const float total = sum_over_warps(sum);
        if (left + threadIdx.x < e.width) dtable[token * e.width + left + threadIdx.x] += total;
    }
}

void gpu_embed_backward(Backend *backend, float *dtoken_table, float *dposition_table, const float *dout,
                        const Embedding *e) {
    Gpu *gpu = as_gpu(backend);
    LAUNCH(gpu, position_gradients, grid_for(gpu, e->context * e->width, BLOCK * PACK), dposition_table, dout,
           *e);
    auto *first_rows = (unsigned long long *)gpu->scratch.partials;
    GPU_DO(gpu, cudaMemsetAsync(first_rows, 0xFF, e->vocab * sizeof *first_rows, gpu->stream));
    LAUNCH(gpu, find_first_rows, grid_for(gpu, e->rows), first_rows, *e);
    Grid grid = grid_for(gpu, e->rows, 1);
    grid.blocks.y = (unsigned)ceil_div(e->width, BLOCK_COLS);
    LAUNCH(gpu, token_gradients, grid, dtoken_table, dout, first_rows, *e);
}

// These kernels run before and after a collective.
// They use no scratch memory, so the side stream can run them.
#include "kernels/cuda/pack.cuh"

KERNEL(BLOCK) sum_rows(float *sums, Tensor in) {
    for (int64_t col = grid_index() * PACK; col < in.cols; col += grid_size() * PACK) {
        const int n = pack_length(col, in.cols);
        Pack sum = {};
        for (int64_t row = 0; row < in.rows; row++) {
            const Pack pack = load_pack(in, row * in.cols + col, n);
            EACH_IN_PACK(i) sum.v[i] += pack.v[i];
        }
        store_pack(sums, col, n, sum);
    }
}

void gpu_sum_rows(Backend *backend, float *sums, const Tensor *in) {
    Gpu *gpu = as_gpu(backend);
    launch(gpu, {"sum of ranks", tensor_bytes(in) + in->cols * (int64_t)sizeof *sums}, sum_rows,
           grid_for(gpu, in->cols, BLOCK * PACK), sums, *in);
}

// Each warp encodes one CommBlock at a time.
KERNEL(BLOCK) encode(CommBlock *blocks, const float *values, int64_t count) {
    for (int64_t b = grid_index<WARP>(); b < count; b += grid_size<WARP>()) {
        const float *from = values + b * COMM_BLOCK;
        uint32_t amax = 0;
        for (int i = lane(); i < COMM_BLOCK; i += WARP) amax = Max()(amax, magnitude_bits(from[i]));
        const float unit = comm_block_scale(reduce<WARP>(amax, Max()));
        for (int i = lane(); i < COMM_BLOCK; i += WARP) blocks[b].codes[i] = comm_block_encode(from[i], unit);
        if (lane() == 0) blocks[b].unit = unit;
    }
}

void gpu_encode_comm_blocks(Backend *backend, CommBlock *blocks, const float *values, int64_t count) {
    Gpu *gpu = as_gpu(backend);
    launch(gpu, {"quantize to fp8", count * (int64_t)(sizeof *blocks + COMM_BLOCK * sizeof *values)}, encode,
           grid_for(gpu, count, BLOCK_WARPS), blocks, values, count);
}

KERNEL(BLOCK) decode(uint16_t *bf16, const CommBlock *blocks, int64_t count) {
    for (int64_t b = grid_index<WARP>(); b < count; b += grid_size<WARP>())
        for (int i = lane(); i < COMM_BLOCK; i += WARP)
            bf16[b * COMM_BLOCK + i] = comm_block_decode(blocks[b].codes[i], blocks[b].unit);
}

void gpu_decode_comm_blocks(Backend *backend, uint16_t *bf16, const CommBlock *blocks, int64_t count) {
    Gpu *gpu = as_gpu(backend);
    launch(gpu, {"dequantize from fp8", count * (int64_t)(sizeof *blocks + COMM_BLOCK * sizeof *bf16)},
           decode, grid_for(gpu, count, BLOCK_WARPS), bf16, blocks, count);
}

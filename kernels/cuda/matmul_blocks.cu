// Turns block-scaled codes back into values, for a product that cannot take them as they are.
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/pack.cuh"

KERNEL(BLOCK)
decode_blocks(void *to, Format format, int64_t padded_outer, BlockCodes from, int64_t first, int64_t outer,
              int64_t stride) {
    for (int64_t at = grid_index() * PACK; at < padded_outer * stride; at += grid_size() * PACK) {
        const int64_t line = at / stride, k = at % stride;
        Pack pack = {};
        if (line < outer) EACH_IN_PACK(i) pack.v[i] = block_codes_value(&from, first + line, k + i);
        store_whole_pack((char *)to + at * stored_bytes(format), format, pack);
    }
}

void gpu_decode_blocks(Gpu *gpu, void *to, Format format, int64_t padded_outer, const BlockCodes *from,
                       int64_t first, int64_t outer, int64_t depth) {
    const int64_t stride = padded_depth(depth), count = padded_outer * stride;
    launch(gpu, {"block decoding", code_offset(from, outer, 0) + count * format_bytes(format)}, decode_blocks,
           grid_for(gpu, count, BLOCK * PACK), to, format, padded_outer, *from, first, outer, stride);
}

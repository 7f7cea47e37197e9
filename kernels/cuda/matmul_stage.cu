// This kernel brings an operand into a form that cuBLASLt accepts: transposed, padded or in more precision.
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/pack.cuh"

enum { TILE = WARP };

// The data passes through a tile in shared memory, so that both reads and writes go along rows.
KERNEL(BLOCK)
stage(void *to, Format format, int64_t padded_outer, BlasOperand from, int64_t outer, int64_t depth) {
    __shared__ float tile[TILE][TILE + 1];
    const int64_t stride = padded_depth(depth), across = ceil_div(stride, TILE);
    const bool transposes = from.axis == SUM_OVER_ROWS;
    for (int64_t index = blockIdx.x; index < across * ceil_div(padded_outer, TILE); index += gridDim.x) {
        const int64_t top = index / across * TILE, left = index % across * TILE;
        __syncthreads(); // the previous tile has been read
        for (int line = warp(); line < TILE; line += BLOCK_WARPS) {
            const int r = transposes ? lane() : line, c = transposes ? line : lane();
            const int64_t row = top + r, k = left + c,
                          at = transposes ? k * from.stride + row : row * from.stride + k;
            tile[r][c] = row < outer && k < depth ? format_load(from.format, from.data, at) : 0;
        }
        __syncthreads();
        for (int line = warp(); line < TILE && top + line < padded_outer && left + lane() < stride;
             line += BLOCK_WARPS) {
            const int64_t at = (top + line) * stride + left + lane();
            if (format_bytes(format) == 1)
                format_store_code(format, to, at, format_encode(format, tile[line][lane()], false));
            else
                store_value(to, format, at, tile[line][lane()]);
        }
    }
}

void gpu_stage_operand(Gpu *gpu, void *to, Format format, int64_t padded_outer, const BlasOperand *from,
                       int64_t outer, int64_t depth) {
    const int64_t tiles = ceil_div(padded_outer, TILE) * ceil_div(depth, TILE);
    const int64_t bytes = outer * depth * format_bytes(from->format) +
                          padded_outer * padded_depth(depth) * format_bytes(format);
    launch(gpu, {"operand staging", bytes}, stage, grid_for(gpu, tiles, 1), to, format, padded_outer, *from,
           outer, depth);
}

// Sums down the columns, in an order that depends on the shape alone: each block sums one strip of rows for
// 256 columns, and a second kernel adds up the strips.
#pragma once

#include "kernels/cuda/counter.cuh"

enum { BLOCK_COLS = WARP * PACK };

static inline Grid grid_of_strips(int64_t rows, int64_t cols) {
    const int64_t across = ceil_div(cols, BLOCK_COLS);
    const int64_t enough = min_i64(MAX_STRIPS, ceil_div(MAX_PARTIALS, across));
    return {dim3((unsigned)across, (unsigned)min_i64(enough, ceil_div(rows, 4 * BLOCK_WARPS)))};
}

// In such a grid: the thread's columns, and its rows.
DEVICE int64_t strip_col() { return (int64_t)blockIdx.x * BLOCK_COLS + lane() * PACK; }
DEVICE int64_t strip_first_row() { return (int64_t)blockIdx.y * BLOCK_WARPS + warp(); }
DEVICE int64_t strip_row_step() { return (int64_t)gridDim.y * BLOCK_WARPS; }

// Each warp has a pack per lane. Thread i gets element i of their sum.
DEVICE float sum_over_warps(const Pack &pack) {
    __shared__ __align__(16) float of_warp[BLOCK_WARPS][BLOCK_COLS];
    __syncthreads(); // the previous sum has been read
    store_pack(of_warp[warp()], lane() * PACK, PACK, pack);
    __syncthreads();
    float sum = 0;
    UNROLLED for (int w = 0; w < BLOCK_WARPS; w++) sum += of_warp[w][threadIdx.x];
    return sum;
}

// `strips` is [gridDim.y, cols].
DEVICE void store_strip(float *strips, int64_t cols, const Pack &pack) {
    const float sum = sum_over_warps(pack);
    const int64_t col = (int64_t)blockIdx.x * BLOCK_COLS + threadIdx.x;
    if (col < cols) strips[blockIdx.y * cols + col] = sum;
}

// sums[cols] += product(the sum of the strips)
void gpu_add_strips(Gpu *, float *sums, Cast product, const float *strips, int strip_count, int64_t cols);

#include "kernels/cuda/columns.cuh"

KERNEL(BLOCK) sum_strips(float *strips, Tensor in) {
    const int n = pack_length(strip_col(), in.cols);
    Pack sum = {};
    for (int64_t row = strip_first_row(); row < in.rows; row += strip_row_step()) {
        const Pack pack = load_pack(in, row * in.cols + strip_col(), n);
        EACH_IN_PACK(i) sum.v[i] += pack.v[i];
    }
    store_strip(strips, in.cols, sum);
}

// Eight threads share a column, which shortens the chain of loads.
enum { SHARERS = 8 };

KERNEL(BLOCK) add_strips(float *sums, Cast product, const float *strips, int strip_count, int64_t cols) {
    const int64_t col = grid_index<SHARERS>();
    float sum = 0;
    for (int strip = lane() % SHARERS; col < cols && strip < strip_count; strip += SHARERS)
        sum += strips[strip * cols + col];
    sum = reduce<SHARERS>(sum, Sum());
    Counter counter(product);
    if (col < cols && lane() % SHARERS == 0) {
        if (counter.counts) counter.add(sum);
        sums[col] += round_to(product.format, sum);
    }
    counter.flush();
}

void gpu_add_strips(Gpu *gpu, float *sums, Cast product, const float *strips, int strip_count, int64_t cols) {
    LAUNCH(gpu, add_strips, {dim3((unsigned)ceil_div(cols, BLOCK / SHARERS))}, sums, product, strips,
           strip_count, cols);
}

void gpu_column_sums(Backend *backend, float *sums, Cast product, const Tensor *in) {
    Gpu *gpu = as_gpu(backend);
    float *strips = (float *)gpu->scratch.partials;
    const Grid grid = grid_of_strips(in->rows, in->cols);
    LAUNCH(gpu, sum_strips, grid, strips, *in);
    gpu_add_strips(gpu, sums, product, strips, (int)grid.blocks.y, in->cols);
}

// This kernel copies rows between arrays with different strides.
#include "kernels/cuda/grid.cuh"

KERNEL(BLOCK) copy_rows(RowCopy op) {
    for (int64_t row = grid_index<WARP>(); row < op.rows; row += grid_size<WARP>())
        for (int64_t i = lane(); i < op.bytes; i += WARP)
            ((char *)op.to)[row * op.to_stride + i] = ((const char *)op.from)[row * op.from_stride + i];
}

void gpu_copy_rows(Backend *backend, const RowCopy *op) {
    Gpu *gpu = as_gpu(backend);
    launch(gpu, {"copy of rows", 2 * op->rows * op->bytes}, copy_rows, grid_for(gpu, op->rows, BLOCK_WARPS),
           *op);
}

// The loss and its gradient in one kernel: a row is read for its logsumexp, and again, from the cache, to be
// turned into its gradient.
#include "kernels/cuda/counter.cuh"

// GROUP threads have a row. Packs start at aligned addresses even where rows do not, so the first may be
// short.
template <int GROUP> KERNEL(BLOCK, 2) row_losses(double *losses, CrossEntropy op) {
    const int64_t V = op.logits.cols;
    const float factor = op.dlogits.data ? op.gradient_factor * *op.loss_scale : 0;
    Counter counter(op.dlogits.cast);
    for (int64_t row = grid_index<GROUP>(); row < op.logits.rows; row += grid_size<GROUP>()) {
        const int64_t begin = row * V, end = begin + V, target = begin + op.targets[row];
        const int64_t first = begin / PACK * PACK + threadIdx.x % GROUP * PACK;
        const float at_target = load_value(op.logits.data, op.logits.cast.format, target);
        float my_largest = -FLT_MAX, my_sum = 0;
        for (int64_t aligned = first; aligned < end; aligned += GROUP * PACK) {
            const int64_t at = max_i64(aligned, begin);
            const int n = pack_length(at, min_i64(aligned + PACK, end));
            const Pack x = load_pack(op.logits, at, n);
            const float before = my_largest;
            EACH_IN_PACK(i) if (i < n) my_largest = fmaxf(my_largest, x.v[i]);
            my_sum *= expf(before - my_largest);
            EACH_IN_PACK(i) if (i < n) my_sum += expf(x.v[i] - my_largest);
        }
        const float largest = reduce<GROUP>(my_largest, Max());
        const float sum = reduce<GROUP>(my_sum * expf(my_largest - largest), Sum()), share = factor / sum;
        if (threadIdx.x % GROUP == 0) losses[row] = (double)logf(sum) + (largest - at_target);
        if (!op.dlogits.data) continue;

        const float target_gradient = (expf(at_target - largest) / sum - 1) * factor;
        __syncwarp(); // only a fence: the gradient may replace the target's logit, which all lanes have read
        for (int64_t aligned = first; aligned < end; aligned += GROUP * PACK) {
            const int64_t at = max_i64(aligned, begin);
            const int n = pack_length(at, min_i64(aligned + PACK, end)), target_place = (int)(target - at);
            Pack x = load_pack(op.logits, at, n);
            EACH_IN_PACK(i) x.v[i] = i == target_place ? target_gradient : expf(x.v[i] - largest) * share;
            store_pack(op.dlogits, at, n, x, counter);
        }
    }
    counter.flush();
}

KERNEL(BLOCK) add_losses(double *total, const double *losses, int64_t count) {
    double sum = 0;
    for (int64_t i = threadIdx.x; i < count; i += BLOCK) sum += losses[i];
    sum = reduce<BLOCK>(sum, Sum());
    if (threadIdx.x == 0) *total += sum;
}

void gpu_cross_entropy(Backend *backend, const CrossEntropy *op) {
    Gpu *gpu = as_gpu(backend);
    double *losses = (double *)gpu->scratch.partials;
    const int64_t rows = op->logits.rows;
    if (op->logits.cols <= 4 * WARP * PACK)
        LAUNCH(gpu, row_losses<WARP>, grid_for(gpu, rows, BLOCK_WARPS), losses, *op);
    else
        LAUNCH(gpu, row_losses<BLOCK>, grid_for(gpu, rows, 1), losses, *op);
    LAUNCH(gpu, add_losses, {dim3(1)}, op->loss_sum, losses, rows);
}

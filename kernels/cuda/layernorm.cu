// LayerNorm, in fp32. A warp has a row, which its later passes find in the cache.
#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/matmul.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument
#define EACH_PACK_OF_ROW(col, D) for (int64_t col = lane() * PACK; col < (D); col += WARP * PACK)

// With a branch, it first writes sum = residual + branch. `sum` is then the norm's input.
KERNEL(BLOCK) forward(LayerNorm norm, float *sum, const float *residual, Tensor branch) {
    const int64_t D = norm.out.cols;
    Counter counter(norm.out.cast);
    for (int64_t row = grid_index<WARP>(); row < norm.out.rows; row += grid_size<WARP>()) {
        float total = 0, squares = 0;
        EACH_PACK_OF_ROW(col, D) {
            const int n = pack_length(col, D);
            Pack x = load_pack(residual, row * D + col, n);
            if (branch.data) {
                const Pack added = load_pack(branch, row * D + col, n);
                EACH_IN_PACK(i) x.v[i] += added.v[i];
                store_pack(sum, row * D + col, n, x);
            }
            total += (x.v[0] + x.v[1] + (x.v[2] + x.v[3])) + (x.v[4] + x.v[5] + (x.v[6] + x.v[7]));
        }
        const float mean = reduce<WARP>(total, Sum()) / (float)D;
        EACH_PACK_OF_ROW(col, D) { // about the mean, so that the variance does not cancel
            const int n = pack_length(col, D);
            const Pack x = load_pack(norm.input, row * D + col, n);
            EACH_IN_PACK(i) if (i < n) squares = fmaf(x.v[i] - mean, x.v[i] - mean, squares);
        }
        const float rstd = 1 / sqrtf(reduce<WARP>(squares, Sum()) / (float)D + LAYERNORM_EPSILON);
        if (lane() == 0) norm.mean[row] = mean, norm.rstd[row] = rstd;
        EACH_PACK_OF_ROW(col, D) {
            const int n = pack_length(col, D);
            const Pack weight = load_pack(norm.weight, col, n), bias = load_pack(norm.bias, col, n);
            Pack x = load_pack(norm.input, row * D + col, n);
            EACH_IN_PACK(i) x.v[i] = fmaf((x.v[i] - mean) * rstd, weight.v[i], bias.v[i]);
            store_pack(norm.out, row * D + col, n, x, counter);
        }
    }
    counter.flush();
}

void gpu_residual_layernorm(Gpu *gpu, const LayerNorm *norm, float *sum, const float *residual,
                            const Tensor *branch) {
    LAUNCH(gpu, forward, grid_for(gpu, norm->out.rows, BLOCK_WARPS), *norm, sum, residual, *branch);
}

void gpu_layernorm_forward(Backend *backend, const LayerNorm *norm) {
    const Tensor none = {};
    gpu_residual_layernorm(as_gpu(backend), norm, nullptr, norm->input, &none);
}

struct RowTerms {
    Pack normal, g; // (x - mean) * rstd, and dout * weight
};

DEVICE RowTerms row_terms(const LayerNorm &norm, const Tensor &dout, int64_t row, int64_t col, int n) {
    const float mean = norm.mean[row], rstd = norm.rstd[row];
    const Pack weight = load_pack(norm.weight, col, n);
    RowTerms t = {load_pack(norm.input, row * dout.cols + col, n), load_pack(dout, row * dout.cols + col, n)};
    EACH_IN_PACK(i) t.normal.v[i] = (t.normal.v[i] - mean) * rstd, t.g.v[i] *= weight.v[i];
    return t;
}

// dx = rstd * (g - mean(g) - normal * mean(g * normal))
KERNEL(BLOCK) input_gradient(LayerNormGradients gradients, LayerNorm norm) {
    const int64_t D = gradients.dout.cols;
    Counter counter(gradients.narrowed.cast);
    for (int64_t row = grid_index<WARP>(); row < gradients.dout.rows; row += grid_size<WARP>()) {
        float sum_g = 0, sum_g_normal = 0;
        EACH_PACK_OF_ROW(col, D) {
            const RowTerms t = row_terms(norm, gradients.dout, row, col, pack_length(col, D));
            EACH_IN_PACK(i) sum_g += t.g.v[i], sum_g_normal = fmaf(t.g.v[i], t.normal.v[i], sum_g_normal);
        }
        const float mean_g = reduce<WARP>(sum_g, Sum()) / (float)D, rstd = norm.rstd[row];
        const float mean_g_normal = reduce<WARP>(sum_g_normal, Sum()) / (float)D;
        EACH_PACK_OF_ROW(col, D) {
            const int n = pack_length(col, D);
            const RowTerms t = row_terms(norm, gradients.dout, row, col, n);
            Pack dx = load_pack(gradients.dresidual, row * D + col, gradients.accumulate ? n : 0);
            EACH_IN_PACK(i)
            dx.v[i] = fmaf(fmaf(t.normal.v[i], -mean_g_normal, t.g.v[i] - mean_g), rstd, dx.v[i]);
            store_pack(gradients.dresidual, row * D + col, n, dx);
            if (gradients.narrowed.data) store_pack(gradients.narrowed, row * D + col, n, dx, counter);
        }
    }
    counter.flush();
}

KERNEL(BLOCK) parameter_gradients(float *weight_strips, float *bias_strips, Tensor dout, LayerNorm norm) {
    const int n = pack_length(strip_col(), dout.cols);
    Pack dweight = {}, dbias = {};
    for (int64_t row = strip_first_row(); row < dout.rows; row += strip_row_step()) {
        const int64_t at = row * dout.cols + strip_col();
        const Pack x = load_pack(norm.input, at, n), dy = load_pack(dout, at, n);
        const float mean = norm.mean[row], rstd = norm.rstd[row];
        EACH_IN_PACK(i) dweight.v[i] = fmaf(dy.v[i], (x.v[i] - mean) * rstd, dweight.v[i]);
        EACH_IN_PACK(i) dbias.v[i] += dy.v[i];
    }
    store_strip(weight_strips, dout.cols, dweight);
    store_strip(bias_strips, dout.cols, dbias);
}

void gpu_layernorm_backward(Backend *backend, const LayerNormGradients *g, const LayerNorm *norm) {
    Gpu *gpu = as_gpu(backend);
    const int64_t D = g->dout.cols;
    const Grid grid = grid_of_strips(g->dout.rows, D);
    float *weight_strips = (float *)gpu->scratch.partials, *bias_strips = weight_strips + grid.blocks.y * D;
    LAUNCH(gpu, parameter_gradients, grid, weight_strips, bias_strips, g->dout, *norm);
    LAUNCH(gpu, input_gradient, grid_for(gpu, g->dout.rows, BLOCK_WARPS), *g, *norm);
    gpu_add_strips(gpu, g->dweight, {FORMAT_FP32, nullptr}, weight_strips, (int)grid.blocks.y, D);
    gpu_add_strips(gpu, g->dbias, {FORMAT_FP32, nullptr}, bias_strips, (int)grid.blocks.y, D);
}

// What follows a product: scales, bias and rounding where the library has not done them, then GELU or the
// sum.
#include "kernels/cuda/counter.cuh"
#include "kernels/cuda/matmul.h"
#include "kernels/numerics/gelu.h"

// `p` is the rounded product.
DEVICE void apply_epilogue(const Matmul &m, int64_t at, int n, Pack p, Counter &out_counter) {
    if (m.epilogue == EPILOGUE_GELU) {
        if (m.tanh_gelu)
            EACH_IN_PACK(i) p.v[i] = tanh_gelu(p.v[i], false);
        else
            EACH_IN_PACK(i) p.v[i] = gelu_value(p.v[i]);
    } else {
        const Pack aux = load_pack(m.aux, at, n);
        if (m.epilogue == EPILOGUE_ADD)
            EACH_IN_PACK(i) p.v[i] += aux.v[i];
        else if (m.tanh_gelu)
            EACH_IN_PACK(i) p.v[i] *= tanh_gelu(aux.v[i], true);
        else
            EACH_IN_PACK(i) p.v[i] *= gelu_derivative(aux.v[i]);
    }
    store_pack(m.out, at, n, p, out_counter);
}

// The product is dense and whole, so the matrix is one long row.
KERNEL(BLOCK) after_finished_product(Matmul m, const void *product) {
    const int64_t count = m.out.rows * m.out.cols;
    Counter counter(m.out.cast);
    for (int64_t at = grid_index() * PACK; at < count; at += grid_size() * PACK) {
        const int n = pack_length(at, count);
        apply_epilogue(m, at, n, load_pack(product, m.product.format, at, n), counter);
    }
    counter.flush();
}

KERNEL(BLOCK) after_plain_sums(Matmul m, ProductSlice slice, bool count_only) {
    const int64_t cols = m.out.cols, row_packs = ceil_div(cols, PACK);
    // Two multiplications: the product of two tiny factors could underflow where the result does not.
    const float a_scale = slice.a_scale ? *slice.a_scale : 1, b_scale = slice.b_scale ? *slice.b_scale : 1;
    Counter product_counter(m.product), out_counter(m.out.cast, 1);
    for (int64_t index = grid_index(); index < slice.rows * row_packs; index += grid_size()) {
        const int64_t row = index / row_packs, col = (index - row * row_packs) * PACK;
        const int64_t at = (slice.first + row) * cols + col;
        const int n = pack_length(col, cols);
        Pack p = load_pack((const float *)slice.data, row * slice.stride + col, n);
        EACH_IN_PACK(i) p.v[i] = p.v[i] * a_scale * b_scale;
        if (m.bias.data) {
            const Pack bias = load_pack(m.bias, col, n);
            EACH_IN_PACK(i) p.v[i] += bias.v[i];
        }
        product_counter.add(p, n);
        if (count_only) continue;
        if (m.epilogue == EPILOGUE_STORE || m.epilogue == EPILOGUE_GELU)
            store_pack(m.epilogue == EPILOGUE_STORE ? m.out.data : m.aux.data, m.product.format, at, n, p);
        if (m.epilogue == EPILOGUE_STORE) continue;
        EACH_IN_PACK(i) p.v[i] = round_to(m.product.format, p.v[i]);
        apply_epilogue(m, at, n, p, out_counter);
    }
    product_counter.flush();
    out_counter.flush();
}

void gpu_matmul_epilogue(Gpu *gpu, const Matmul *m, const ProductSlice *slice, bool count_only) {
    const Grid grid = grid_for(gpu, slice->rows * ceil_div(m->out.cols, PACK));
    if (slice->finished)
        LAUNCH(gpu, after_finished_product, grid, *m, slice->data);
    else
        LAUNCH(gpu, after_plain_sums, grid, *m, *slice, count_only);
}

#include "kernels/cpu/vector/epilogue.h"

#include "kernels/cpu/vector/rows.h"
#include "kernels/cpu/vector/vmath.h"

EpilogueTask epilogue_begin(const Matmul *matmul, int64_t col, Block scratch) {
    EpilogueTask task = {
        .matmul = matmul,
        .col = col,
        .spare = block_row(scratch, 1),
        .product = caster_begin(matmul->product),
        .out = caster_begin(matmul->out.cast),
    };
    scratch.rows = 1;
    if (matmul->bias.data) task.bias = block_to_read(&matmul->bias, 0, col, scratch).data;
    return task;
}

static float inverse_scale_factor(const Operand *operand) {
    return operand->tensor.scale ? operand->tensor.scale->inverse_scale : 1;
}

// Returns the product before rounding. It is in `to` if there is a bias, and otherwise stays in `sums`.
static Block unscale_and_add_bias(const EpilogueTask *task, Block to, int64_t first_row, Block sums) {
    // The two factors are applied in turn, since their product could underflow where the result does not.
    const float a = inverse_scale_factor(&task->matmul->a), b = inverse_scale_factor(&task->matmul->b);
    const float *of_rows = operand_row_scales(&task->matmul->a),
                *of_cols = operand_row_scales(&task->matmul->b);
    for (int64_t r = 0; r < sums.rows; r++) {
        float *row = block_row(sums, r);
        const float of_row = of_rows ? of_rows[first_row + r] : 1;
        if (of_cols)
            EACH_VECTOR(
                c, n, sums.cols,
                vstore(row + c, vload(row + c) * of_row * vload_first(of_cols + task->col + c, n) * a * b));
        else if (of_row != 1 || a != 1 || b != 1)
            EACH_VECTOR(c, n, round_up(sums.cols, LANES), vstore(row + c, vload(row + c) * of_row * a * b));
        if (task->bias) row_add(block_row(to, r), row, task->bias, sums.cols);
    }
    return task->bias ? to : sums;
}

// out = gelu(x), or with `gradient`, out = gradient * gelu'(x).
INLINE void gelu_vectors(float *out, const float *x, const float *gradient, bool tanh_gelu, const int ways,
                         int64_t n) {
    vfloat v[WAYS];
    EACH_WAY(w) v[w] = vload_first(x + w * LANES, n);
    if (tanh_gelu)
        vtanh_gelu(v, gradient != NULL, ways);
    else if (gradient)
        vgelu_slope(v, ways);
    else
        vgelu(v, ways);
    if (gradient) EACH_WAY(w) v[w] *= vload(gradient + w * LANES);
    EACH_WAY(w) vstore_first(out + w * LANES, v[w], n);
}

INLINE void gelu_block(Block out, Block x, const Block *gradient, bool tanh_gelu) {
    for (int64_t r = 0; r < out.rows; r++) {
        float *to = block_row(out, r);
        const float *from = block_row(x, r);
        int64_t c = 0;
        for (; c + WAYS * LANES <= out.cols; c += WAYS * LANES)
            gelu_vectors(to + c, from + c, gradient ? block_row(*gradient, r) + c : NULL, tanh_gelu, WAYS,
                         LANES);
        for (; c < out.cols; c += LANES)
            gelu_vectors(to + c, from + c, gradient ? block_row(*gradient, r) + c : NULL, tanh_gelu, 1,
                         out.cols - c);
    }
}

void epilogue_apply(EpilogueTask *task, int64_t row, Block sums) {
    const Matmul *m = task->matmul;
    const int64_t col = task->col;
    const Block out = block_to_write(&m->out, row, col, sums);
    if (m->epilogue == EPILOGUE_STORE || m->epilogue == EPILOGUE_GELU) {
        const Tensor *stored = m->epilogue == EPILOGUE_STORE ? &m->out : &m->aux;
        caster_store(&task->product, stored, row, col,
                     unscale_and_add_bias(task, block_to_write(stored, row, col, sums), row, sums));
        if (m->epilogue == EPILOGUE_STORE) return;
        gelu_block(out, block_to_read(stored, row, col, sums), NULL, m->tanh_gelu);
    } else {
        const Block product =
            caster_round(&task->product, unscale_and_add_bias(task, sums, row, sums), task->spare);
        const Block unused = {product.data == sums.data ? task->spare : sums.data, sums.rows, sums.cols,
                              sums.stride};
        const Block aux = m->aux.data ? block_to_read(&m->aux, row, col, unused) : unused;
        if (m->epilogue == EPILOGUE_GELU_BACKWARD)
            gelu_block(out, aux, &product, m->tanh_gelu);
        else if (m->aux.data)
            for (int64_t r = 0; r < out.rows; r++)
                row_add(block_row(out, r), block_row(aux, r), block_row(product, r), out.cols);
        else
            for (int64_t r = 0; r < out.rows; r++)
                row_copy(block_row(out, r), block_row(product, r), out.cols);
    }
    caster_store(&task->out, &m->out, row, col, out);
}

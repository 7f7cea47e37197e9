#include "src/quantize/algebra.h"

#include <stdlib.h>

#include "src/base/files.h"

enum { BLOCK_ROWS = 96 };

Matrix matrix_new(int64_t rows, int64_t cols) {
    return (Matrix){allocate((size_t)(rows * cols), sizeof(float)), rows, cols};
}

bool algebra_open(Backend **cpu, const char *isa, int threads, Error *error) {
    // A product that sums over rows needs no scratch memory that grows with it.
    const Extents none = {.rows = 1, .context = 1, .width = 1, .heads = 1, .vocab = 1, .widest_layer = 1};
    void *arena;
    return cpu_backend_open(cpu, isa, threads, error) && (*cpu)->reserve(*cpu, &arena, 0, &none, error);
}

static Tensor tensor_from(Matrix m) { return fp32_tensor(m.data, m.rows, m.cols); }

void algebra_add_product(Backend *cpu, Matrix out, Matrix a, Matrix b) {
    if (a.rows == 0) return;
    cpu->matmul(cpu, &(Matmul){.out = tensor_from(out),
                               .aux = tensor_from(out),
                               .a = operand_along(tensor_from(a), SUM_OVER_ROWS),
                               .b = operand_along(tensor_from(b), SUM_OVER_ROWS),
                               .product.format = FORMAT_FP32,
                               .epilogue = EPILOGUE_ADD});
}

// Factors rows `first` to `end`, from which all earlier blocks have been subtracted.
static bool factor_block(Matrix h, int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i++) {
        float *restrict row = matrix_row(h, i);
        for (int64_t j = first; j < i; j++) {
            const float *restrict above = matrix_row(h, j);
            for (int64_t c = i; c < h.cols; c++) row[c] -= above[i] * above[c];
        }
        if (!(row[i] > 0)) return false;
        const float share = 1 / sqrtf(row[i]);
        memset(row, 0, (size_t)i * sizeof *row);
        for (int64_t c = i; c < h.cols; c++) row[c] *= share;
    }
    return true;
}

bool algebra_cholesky(Backend *cpu, Matrix h) {
    bool definite = true;
    for (int64_t first = 0; definite && first < h.rows; first += BLOCK_ROWS) {
        const Matrix negated = matrix_new(first, min_i64(BLOCK_ROWS, h.rows - first));
        for (int64_t j = 0; j < first; j++)
            for (int64_t c = 0; c < negated.cols; c++)
                matrix_row(negated, j)[c] = -matrix_row(h, j)[first + c];
        algebra_add_product(cpu, matrix_rows(h, first, negated.cols), negated, matrix_rows(h, 0, first));
        free(negated.data);
        definite = factor_block(h, first, first + negated.cols);
    }
    return definite;
}

// GPTQ (Frantar et al., arXiv 2210.17323): each input's rounding error is made up for by the inputs still to
// come.
//
// With hessian = R^T R, the output's error is |R e|^2 for the weights' error e. R is upper triangular, so
// from the last input back, e[k] alone is free in row k, and is chosen to cancel the rest of that row. That
// is the paper's update, with one factorization and no inverse (Chee et al., arXiv 2307.13304). The levels
// are fixed beforehand, so the order leaves no trace in the file.
#include <stdlib.h>

#include "src/base/files.h"
#include "src/quantize/rounding.h"

enum { BLOCK_ROWS = 64 };
#define SMALLEST_DAMPING 1e-6

typedef struct {
    float size;
    int64_t input;
} Turn;

static int last_first(const void *left, const void *right) {
    const Turn *a = left, *b = right;
    return a->size != b->size ? (a->size > b->size) - (a->size < b->size)
                              : (a->input < b->input) - (a->input > b->input);
}

// Damping makes a singular Hessian definite.
// It also gives a dead input a row of its own, so that its weights are rounded to nearest.
static double factorize(Matrix factor, const Rounding *r, const Turn *order, double damping) {
    const Matrix h = r->seen.hessian;
    double mean = 0;
    for (int64_t k = 0; k < h.rows; k++) mean += (double)matrix_row(h, k)[k] / (double)h.rows;
    for (;; damping = fmax(10 * damping, SMALLEST_DAMPING)) {
        for (int64_t i = 0; i < h.rows; i++) {
            const float *from = matrix_row(h, order[i].input);
            for (int64_t j = 0; j < h.rows; j++)
                matrix_row(factor, i)[j] = mean > 0 ? (float)(from[order[j].input] / mean) : 0;
            matrix_row(factor, i)[i] += (float)damping;
        }
        if (algebra_cholesky(r->cpu, factor)) return damping;
    }
}

// `errors` has the rounding errors of the inputs from place `end` on in the order, and gets this block's.
static void round_block(const Rounding *r, Matrix factor, const Turn *order, Matrix errors, int64_t first,
                        int64_t end) {
    const int64_t N = errors.cols, later = errors.rows - end;
    const Matrix couplings = matrix_new(later, end - first), owed = matrix_new(end - first, N);
    for (int64_t j = 0; j < later; j++)
        for (int64_t i = first; i < end; i++)
            matrix_row(couplings, j)[i - first] = matrix_row(factor, i)[end + j];
    algebra_add_product(r->cpu, owed, couplings, matrix_rows(errors, end, later));
    for (int64_t i = end - 1; i >= first; i--) {
        float *restrict wanted = matrix_row(owed, i - first),
                        *weights = matrix_row(r->weights, order[i].input);
        const float *row = matrix_row(factor, i);
        for (int64_t j = i + 1; j < end; j++)
            for (int64_t n = 0; n < N; n++) wanted[n] += row[j] * matrix_row(errors, j)[n];
        for (int64_t n = 0; n < N; n++) wanted[n] = weights[n] + wanted[n] / row[i];
        rounding_store_row(r, order[i].input, wanted, wanted);
        for (int64_t n = 0; n < N; n++) {
            matrix_row(errors, i)[n] = weights[n] - wanted[n];
            weights[n] = wanted[n];
        }
    }
    free(couplings.data);
    free(owed.data);
}

double rounding_by_gptq(const Rounding *r, double damping, bool by_activation) {
    const int64_t K = r->weights.rows;
    Turn *order = allocate((size_t)K, sizeof *order);
    for (int64_t k = 0; k < K; k++)
        order[k] = (Turn){by_activation ? matrix_row(r->seen.hessian, k)[k] : 0, k};
    qsort(order, (size_t)K, sizeof *order, last_first);
    const Matrix factor = matrix_new(K, K), errors = matrix_new(K, r->weights.cols);
    damping = factorize(factor, r, order, damping);
    for (int64_t end = K; end > 0; end -= BLOCK_ROWS)
        round_block(r, factor, order, errors, max_i64(0, end - BLOCK_ROWS), end);
    free(order);
    free(factor.data);
    free(errors.data);
    return damping;
}

// These are dense matrices on the host.
// The CPU back end's product does the work, so there is no need for LAPACK.
#pragma once

#include "kernels/backend.h"

typedef struct {
    float *data;
    int64_t rows, cols;
} Matrix;

// Returns a matrix of zeros. The caller frees its data.
Matrix matrix_new(int64_t rows, int64_t cols);
static inline float *matrix_row(Matrix m, int64_t row) { return m.data + row * m.cols; }
static inline Matrix matrix_rows(Matrix m, int64_t first, int64_t count) {
    return (Matrix){matrix_row(m, first), count, m.cols};
}

// Opens a CPU back end for the functions below. Close it as any other.
bool algebra_open(Backend **, const char *isa, int threads, Error *);

// out += a^T . b
void algebra_add_product(Backend *, Matrix out, Matrix a, Matrix b);

// Replaces a symmetric h by the upper triangular r with r^T . r = h.
// Returns false if h is not positive definite.
bool algebra_cholesky(Backend *, Matrix h);

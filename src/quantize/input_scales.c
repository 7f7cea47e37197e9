// Chooses a factor per input that moves from the activations into the weights.
// The product stays the same, but its rounding changes.
#include <stdlib.h>

#include "src/base/files.h"
#include "src/quantize/rounding.h"

enum { EXPONENTS = 20, SAMPLED_OUTPUTS = 256 };
#define SMALLEST_SIZE 1e-2 // This is a share of the mean. A dead input would otherwise get a factor of 0.

// Writes sizes^exponent, spread evenly around 1.
static void powers_of(float *factors, const double *sizes, int64_t count, double exponent) {
    double mean = 0, low = INFINITY, high = 0;
    for (int64_t k = 0; k < count; k++) mean += sizes[k] / (double)count;
    for (int64_t k = 0; k < count; k++) {
        factors[k] = mean > 0 ? (float)pow(fmax(sizes[k] / mean, SMALLEST_SIZE), exponent) : 1;
        low = fmin(low, factors[k]);
        high = fmax(high, factors[k]);
    }
    for (int64_t k = 0; k < count; k++) factors[k] /= (float)sqrt(low * high);
}

// Returns the outputs' squared error, if these weights are rounded to nearest under those factors.
static double error_with(const Rounding *r, Matrix weights, const float *factors) {
    const int64_t K = weights.rows, N = weights.cols, group = r->packed->group;
    const Matrix change = matrix_new(K, N), mixed = matrix_new(K, N);
    for (int64_t i = 0; i < K * N; i++) change.data[i] = weights.data[i] * factors[i / N];
    for (int64_t k = 0; k < K; k += group)
        for (int64_t n = 0; n < N; n++)
            round_group(matrix_row(change, k) + n, matrix_row(change, k) + n, min_i64(group, K - k), N,
                        &r->packing);
    for (int64_t i = 0; i < K * N; i++) change.data[i] = change.data[i] / factors[i / N] - weights.data[i];
    algebra_add_product(r->cpu, mixed, r->seen.hessian, change);
    double error = 0;
    for (int64_t i = 0; i < K * N; i++) error += (double)change.data[i] * mixed.data[i];
    free(change.data);
    free(mixed.data);
    return error;
}

// AWQ (Lin et al., arXiv 2306.00978): the weights of large inputs get finer levels. The factors are a power
// of the inputs' RMS, and the power is the one that leaves the least error on some of the outputs.
void input_scales_by_awq(float *factors, const Rounding *r) {
    const int64_t K = r->weights.rows, N = r->weights.cols;
    const Matrix sample = matrix_new(K, min_i64(N, SAMPLED_OUTPUTS));
    double *sizes = allocate((size_t)K, sizeof *sizes), least = INFINITY, best = 0;
    for (int64_t k = 0; k < K; k++) {
        sizes[k] = sqrt((double)matrix_row(r->seen.hessian, k)[k]);
        for (int64_t n = 0; n < sample.cols; n++)
            matrix_row(sample, k)[n] = matrix_row(r->weights, k)[n * N / sample.cols];
    }
    for (int i = 0; i < EXPONENTS; i++) {
        powers_of(factors, sizes, K, (double)i / EXPONENTS);
        const double error = error_with(r, sample, factors);
        if (error < least) best = (double)i / EXPONENTS;
        least = fmin(least, error);
    }
    powers_of(factors, sizes, K, best);
    free(sizes);
    free(sample.data);
}

// SmoothQuant (Xiao et al., arXiv 2211.10438): an input that is far larger than the rest would take a token's
// whole range, so the weights take half of its excess.
void input_scales_for_integers(float *factors, const Rounding *r) {
    const Matrix w = r->weights;
    double *sizes = allocate((size_t)w.rows, sizeof *sizes);
    for (int64_t k = 0; k < w.rows; k++) {
        float largest = 0;
        for (int64_t n = 0; n < w.cols; n++) largest = fmaxf(largest, fabsf(matrix_row(w, k)[n]));
        sizes[k] = largest > 0 ? (double)r->seen.amax[k] / largest : 0;
    }
    powers_of(factors, sizes, w.rows, 0.5);
    free(sizes);
}

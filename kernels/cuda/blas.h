// Matrix products through cuBLASLt, in row-major terms, with fp32 sums and one cached algorithm per shape.
#pragma once

#include "kernels/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

// An operand with `outer` rows of the product's M or N, and K along the summed axis.
typedef struct {
    const void *data;
    int64_t stride; // elements from one stored row to the next
    Format format;
    SummedAxis axis;
    const float *scale; // on an fp8 operand's values, or NULL
} BlasOperand;

// out[M, N] = a . b + bias + addend
typedef struct {
    int64_t M, N, K;
    BlasOperand a, b;
    void *out;
    int64_t out_stride;
    Format out_format;
    const void *addend; // laid out as `out`, or NULL
    const void *bias;   // [N], or NULL
    Format bias_format;
} Gemm;

bool blas_open(Gpu *);
void blas_close(Gpu *);
// The caller keeps to the library's rules: matmul.c knows them.
void blas_gemm(Gpu *, const Gemm *);

#ifdef __cplusplus
}
#endif

// Matrix products through cuBLASLt, in row-major terms, with fp32 sums and one cached algorithm per shape.
#pragma once

#include "kernels/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

// What an operand's `scale` points at.
typedef enum { SCALES_ONE, SCALES_1X128, SCALES_128X128, SCALES_MX, SCALES_NVFP4 } ScaleMode;

// An operand with `outer` rows of the product's M or N, and K along the summed axis.
typedef struct {
    const void *data;
    int64_t stride; // elements from one stored row to the next
    Format format;
    SummedAxis axis;
    const float *scale; // on an fp8 or fp4 operand's values, or NULL
    ScaleMode scale_mode;
} BlasOperand;

// out[M, N] = a . b + bias + addend
typedef struct Gemm {
    int64_t M, N, K;
    BlasOperand a, b;
    void *out;
    int64_t out_stride;
    Format out_format;
    const void *addend; // laid out as `out`, or NULL
    const void *bias;   // [N], or NULL
    Format bias_format;
} Gemm;

// The mode in which this GPU and this library multiply such blocks, or SCALES_ONE if they cannot.
ScaleMode blas_scale_mode(const Gpu *, Format, int block, bool square, bool two_level);

Work gemm_work(const char *name, const Gemm *);

bool blas_open(Gpu *);
void blas_close(Gpu *);
// The caller keeps to the library's rules: matmul.c knows them. Even so the library may have no algorithm.
// Then this does nothing and returns false, and so it does for that shape ever after.
bool blas_gemm(Gpu *, const Gemm *);

#ifdef __cplusplus
}
#endif

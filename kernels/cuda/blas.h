// These matrix products go through cuBLASLt, in row-major terms, with one cached algorithm per shape.
// The library is asked for fp32 sums.
#pragma once

#include "kernels/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

// A ScaleMode says what an operand's `scale` points at: one tensor scale, or block scales in some layout.
typedef enum { SCALES_ONE, SCALES_1X128, SCALES_128X128, SCALES_MX, SCALES_NVFP4 } ScaleMode;

// An operand has K values along its summed axis, and the product's M or N along its outer axis.
typedef struct {
    const void *data;
    int64_t stride; // elements from one stored row to the next
    Format format;
    SummedAxis axis;
    const float *scale; // the scale or scales of an fp8 or fp4 operand, or NULL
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
    bool fast_accumulation; // It only applies to fp8 without block scales.
} Gemm;

// Returns the mode in which this GPU and this library multiply such blocks, or SCALES_ONE if they cannot.
ScaleMode blas_scale_mode(const Gpu *, Format, int block, bool square, bool two_level);

Work gemm_work(const char *name, const Gemm *);

bool blas_open(Gpu *);
void blas_close(Gpu *);
// The caller must keep to the library's rules, as matmul.c does. The library may still have no algorithm.
// Then this does nothing and returns false, now and on every later call with that shape.
bool blas_gemm(Gpu *, const Gemm *);

#ifdef __cplusplus
}
#endif

// The kernels on either side of the library's product.
#pragma once

#include "kernels/cuda/block_codes.h"

#ifdef __cplusplus
extern "C" {
#endif

// Copies an operand of `outer` x `depth` into a [padded_outer, padded_depth(depth)] matrix of `format`, which
// must hold its values exactly. The padding is zero.
void gpu_stage_operand(Gpu *, void *to, Format format, int64_t padded_outer, const BlasOperand *,
                       int64_t outer, int64_t depth);

// The same for the values of lines `first` onwards of an operand in codes.
void gpu_decode_blocks(Gpu *, void *to, Format format, int64_t padded_outer, const BlockCodes *,
                       int64_t first, int64_t outer, int64_t depth);

// The whole of a matmul whose weights are packed.
void gpu_packed_matmul(Gpu *, const Matmul *);

// In place of the library, on fp32 operands, with no scales, bias or addend. The running sums are rounded to
// `accumulator`.
void gpu_own_gemm(Gpu *, const Gemm *, Format accumulator);

// Rows `first` to `first + rows - 1` of a matmul's plain sums.
typedef struct {
    const float *data;
    int64_t first, rows, stride;
    const float *a_scale, *b_scale; // that they still lack, or NULL
} ProductSlice;

// Scales, bias and rounding, and the matmul's epilogue but neither its byproducts nor its norm. With
// `count_only` it writes nothing.
void gpu_matmul_epilogue(Gpu *, const Matmul *, const ProductSlice *, bool count_only);
// The epilogue and its byproducts, where the library has done the rest.
void gpu_finish_product(Gpu *, const Matmul *, const Tensor *product);

// norm->input = residual + branch, and then the norm's forward pass.
enum { WIDEST_FUSED_NORM = 4096 };
void gpu_residual_layernorm(Gpu *, const LayerNorm *, float *sum, const float *residual,
                            const Tensor *branch);

#ifdef __cplusplus
}
#endif

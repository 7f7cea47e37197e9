// Which way a matmul takes.
//
// Directly: cuBLASLt reads the operands where they lie, and applies the scales, the bias and the rounding.
// In slices: it leaves plain fp32 sums in scratch, and our kernel does the rest. That way takes any operands,
// staged in a form that the library accepts, and it can count the rounding. So it also serves as the probe of
// a direct product, whose rounding we cannot see.
#include "kernels/cuda/matmul.h"

#include <assert.h>

static bool is_fp8(Format f) { return format_bytes(f) == 1; }
static bool is_aligned(const void *pointer) { return (uintptr_t)pointer % 16 == 0; }

static BlasOperand operand_of(const Operand *o) {
    const Tensor *t = &o->tensor;
    const float *scale = t->scale ? &t->scale->dequantize : NULL;
    if (t->transposed && o->axis == SUM_OVER_ROWS)
        return (BlasOperand){t->transposed, padded_depth(t->rows), t->cast.format, SUM_OVER_COLS, scale};
    return (BlasOperand){t->data, t->cols, t->cast.format, o->axis, scale};
}

// The format that the library gets an operand in. fp16 holds both fp8 formats exactly, and fp32 holds all.
static Format library_format(const Gpu *gpu, Format own, Format other) {
    const bool native = !gpu->base.emulates(&gpu->base, own);
    if (is_fp8(own) && is_fp8(other))
        return native && (own != FORMAT_E5M2 || other != FORMAT_E5M2) ? own : FORMAT_FP16;
    return own == other && native ? own : FORMAT_FP32;
}

// fp8 tensor cores need rows along the summed axis, in whole units of 16 bytes.
static bool usable_as_it_lies(const BlasOperand *o, Format wanted) {
    if (o->format != wanted) return false;
    return !is_fp8(wanted) || (o->axis == SUM_OVER_COLS && o->stride % 16 == 0 && is_aligned(o->data));
}

// The matmul as one call of the library, but for its output.
static Gemm gemm_of(const Matmul *m) {
    const Format format = m->product.format;
    return (Gemm){
        .M = m->out.rows,
        .N = m->out.cols,
        .K = operand_depth(&m->a),
        .a = operand_of(&m->a),
        .b = operand_of(&m->b),
        .out_stride = m->out.cols,
        .out_format = format,
        .bias = m->bias.data,
        .bias_format = m->bias.cast.format,
    };
}

static bool can_go_directly(const Gpu *gpu, const Gemm *g) {
    if (!usable_as_it_lies(&g->a, library_format(gpu, g->a.format, g->b.format)) ||
        !usable_as_it_lies(&g->b, library_format(gpu, g->b.format, g->a.format)))
        return false;
    if (g->bias && (g->bias_format != g->out_format || !is_aligned(g->bias))) return false;
    if (!is_fp8(g->a.format))
        return !g->a.scale && !g->b.scale && (g->out_format == FORMAT_FP32 || g->out_format == g->a.format);
    return g->N % 16 == 0 && !is_fp8(g->out_format) && !(g->bias && g->out_format == FORMAT_FP32);
}

// Rows `first` onwards of an operand, in a form that the library takes with `padded_outer` rows.
static BlasOperand prepared(Gpu *gpu, BlasOperand o, Format wanted, int64_t first, int64_t outer,
                            int64_t padded_outer, int64_t depth, void *scratch) {
    o.data = (const char *)o.data + first * (o.axis == SUM_OVER_COLS ? o.stride : 1) * format_bytes(o.format);
    o.scale = NULL;
    if (usable_as_it_lies(&o, wanted) && padded_outer == outer) return o;
    assert(padded_outer * padded_depth(depth) <= gpu->scratch.matrix_floats);
    gpu_stage_operand(gpu, scratch, wanted, padded_outer, &o, outer, depth);
    return (BlasOperand){scratch, padded_depth(depth), wanted, SUM_OVER_COLS, NULL};
}

static void go_in_slices(Gpu *gpu, const Matmul *m, const Gemm *whole, bool count_only) {
    const Scratch *scratch = &gpu->scratch;
    const Format a_format = library_format(gpu, whole->a.format, whole->b.format),
                 b_format = library_format(gpu, whole->b.format, whole->a.format);
    const int64_t N = whole->N, K = whole->K;
    Gemm g = {
        .N = is_fp8(a_format) ? padded_depth(N) : N,
        .K = is_fp8(a_format) ? padded_depth(K) : K,
        .out = scratch->product,
        .out_stride = padded_depth(N),
        .out_format = FORMAT_FP32,
    };
    g.b = prepared(gpu, whole->b, b_format, 0, N, g.N, K, scratch->staged_b);
    const int64_t slice_rows = scratch->matrix_floats / padded_depth(max_i64(N, K)) / 16 * 16;
    for (int64_t first = 0; first < whole->M; first += slice_rows) {
        g.M = min_i64(slice_rows, whole->M - first);
        g.a = prepared(gpu, whole->a, a_format, first, g.M, g.M, K, scratch->staged_a);
        blas_gemm(gpu, &g);
        const ProductSlice slice = {g.out, first,          g.M,           g.out_stride, FORMAT_FP32,
                                    false, whole->a.scale, whole->b.scale};
        gpu_matmul_epilogue(gpu, m, &slice, count_only);
    }
}

// Where the library can leave the rounded product, or NULL if it has no place large and aligned enough.
static void *direct_target(const Gpu *gpu, const Matmul *m, const Gemm *g) {
    const bool adds = m->epilogue == EPILOGUE_ADD && g->out_format == FORMAT_FP32;
    if (m->epilogue == EPILOGUE_STORE || m->epilogue == EPILOGUE_GELU || adds) {
        void *target = m->epilogue == EPILOGUE_GELU ? m->aux.data : m->out.data;
        return !is_fp8(g->a.format) || (is_aligned(target) && is_aligned(m->aux.data)) ? target : NULL;
    }
    return g->M * g->N <= gpu->scratch.matrix_floats ? gpu->scratch.product : NULL;
}

void gpu_matmul(Backend *backend, const Matmul *m) {
    Gpu *gpu = as_gpu(backend);
    Gemm g = gemm_of(m);
    g.out = can_go_directly(gpu, &g) ? direct_target(gpu, m, &g) : NULL;
    if (!g.out) {
        go_in_slices(gpu, m, &g, false);
    } else {
        if (m->product.counts && m->product.format != FORMAT_FP32) go_in_slices(gpu, m, &g, true);
        if (is_fp8(g.a.format)) g.K = padded_depth(g.K);
        if (m->epilogue == EPILOGUE_ADD && g.out == m->out.data) g.addend = m->aux.data;
        blas_gemm(gpu, &g);
        if (m->epilogue != EPILOGUE_STORE && !g.addend) {
            if (m->norm) {
                const Tensor branch = tensor_of(g.out, g.M, g.N, m->product);
                gpu_residual_layernorm(gpu, m->norm, m->out.data, m->aux.data, &branch);
                return;
            }
            const ProductSlice all = {g.out, 0, g.M, g.N, g.out_format, true, NULL, NULL};
            gpu_matmul_epilogue(gpu, m, &all, false);
        }
    }
    if (m->norm) gpu_layernorm_forward(backend, m->norm);
}

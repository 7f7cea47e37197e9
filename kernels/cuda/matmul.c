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
        return (BlasOperand){t->transposed, padded_depth(t->rows), t->cast.format, SUM_OVER_COLS, scale,
                             SCALES_ONE};
    return (BlasOperand){t->data, t->cols, t->cast.format, o->axis, scale, SCALES_ONE};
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
    if (g->out_format != FORMAT_FP32 && format_bytes(g->out_format) != 2) return false;
    if (!is_fp8(g->a.format))
        return !g->a.scale && !g->b.scale && (g->out_format == FORMAT_FP32 || g->out_format == g->a.format);
    return g->N % 16 == 0 && !(g->bias && g->out_format == FORMAT_FP32);
}

static void skip_lines(BlasOperand *o, int64_t count) {
    o->data =
        (const char *)o->data + count * (o->axis == SUM_OVER_COLS ? o->stride : 1) * format_bytes(o->format);
}

// Rows `first` onwards of an operand, in a form that the library takes with `padded_outer` rows.
static BlasOperand prepared(Gpu *gpu, BlasOperand o, Format wanted, int64_t first, int64_t outer,
                            int64_t padded_outer, int64_t depth, void *scratch) {
    skip_lines(&o, first);
    o.scale = NULL;
    if (usable_as_it_lies(&o, wanted) && padded_outer == outer) return o;
    assert(padded_outer * padded_depth(depth) <= gpu->scratch.matrix_floats);
    gpu_stage_operand(gpu, scratch, wanted, padded_outer, &o, outer, depth);
    return (BlasOperand){scratch, padded_depth(depth), wanted, SUM_OVER_COLS, NULL, SCALES_ONE};
}

static ScaleMode scale_mode_of(const Gpu *gpu, const Operand *o) {
    const BlockUnits *u = &o->tensor.units;
    return u->data ? blas_scale_mode(gpu, u->format, u->block, u->square, o->tensor.scale != NULL)
                   : SCALES_ONE;
}

// Otherwise block-scaled operands are multiplied as the values that they hold, with the same result.
static bool multiplies_codes(const Gpu *gpu, const Matmul *m) {
    const ScaleMode a = scale_mode_of(gpu, &m->a), b = scale_mode_of(gpu, &m->b);
    const BlockUnits *ua = &m->a.tensor.units, *ub = &m->b.tensor.units;
    return a != SCALES_ONE && b != SCALES_ONE && ua->block == ub->block && (a != SCALES_128X128 || b != a) &&
           (ua->format != FORMAT_E5M2 || ub->format != FORMAT_E5M2) && !m->accumulator;
}

// Lines `first` onwards of such an operand, as codes and scales.
static BlasOperand as_codes(Gpu *gpu, const Operand *operand, int64_t first, int64_t outer, void *scratch) {
    BlasOperand o = operand_of(operand);
    BlockUnits units = operand->tensor.units;
    skip_lines(&o, first);
    units.data += first * ceil_div(operand_depth(operand), units.block);
    return gpu_stage_blocks(gpu, scratch, scale_mode_of(gpu, operand), &o, units, outer,
                            operand_depth(operand));
}

static void go_in_slices(Gpu *gpu, const Matmul *m, const Gemm *whole, bool count_only) {
    const Scratch *scratch = &gpu->scratch;
    const Format a_format =
                     m->accumulator ? FORMAT_FP32 : library_format(gpu, whole->a.format, whole->b.format),
                 b_format =
                     m->accumulator ? FORMAT_FP32 : library_format(gpu, whole->b.format, whole->a.format);
    const bool codes = multiplies_codes(gpu, m);
    const int64_t N = whole->N, K = whole->K, unit = codes ? NATIVE_TILE : is_fp8(a_format) ? 16 : 1;
    Gemm g = {
        .N = round_up(N, unit),
        .K = round_up(K, unit),
        .out = scratch->product,
        .out_stride = padded_depth(round_up(N, unit)),
        .out_format = FORMAT_FP32,
    };
    g.b = codes ? as_codes(gpu, &m->b, 0, N, scratch->staged_b)
                : prepared(gpu, whole->b, b_format, 0, N, g.N, K, scratch->staged_b);
    const int64_t slice_rows =
        scratch->matrix_floats / round_up(max_i64(N, K), NATIVE_TILE) / NATIVE_TILE * NATIVE_TILE;
    for (int64_t first = 0; first < whole->M; first += slice_rows) {
        const int64_t rows = min_i64(slice_rows, whole->M - first);
        g.M = codes ? round_up(rows, NATIVE_TILE) : rows;
        g.a = codes ? as_codes(gpu, &m->a, first, rows, scratch->staged_a)
                    : prepared(gpu, whole->a, a_format, first, rows, rows, K, scratch->staged_a);
        if (m->accumulator)
            gpu_gemm_with_accumulator(gpu, &g, m->accumulator);
        else
            blas_gemm(gpu, &g);
        const ProductSlice slice = {g.out, first, rows, g.out_stride, whole->a.scale, whole->b.scale};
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
    if (m->packed.words) {
        gpu_packed_matmul(gpu, m);
        return;
    }
    Gemm g = gemm_of(m);
    g.out = !m->accumulator && !multiplies_codes(gpu, m) && can_go_directly(gpu, &g)
                ? direct_target(gpu, m, &g)
                : NULL;
    if (!g.out) {
        go_in_slices(gpu, m, &g, false);
        gpu_byproducts(backend, &m->also, &m->out);
    } else {
        if (m->product.counts && m->product.format != FORMAT_FP32) go_in_slices(gpu, m, &g, true);
        if (is_fp8(g.a.format)) g.K = padded_depth(g.K);
        if (g.out == m->out.data) g.addend = m->epilogue == EPILOGUE_ADD ? m->aux.data : NULL;
        blas_gemm(gpu, &g);
        if (g.out != m->out.data) {
            const Tensor product = tensor_of(g.out, g.M, g.N, m->product);
            if (m->norm && g.N <= WIDEST_FUSED_NORM) {
                gpu_residual_layernorm(gpu, m->norm, m->out.data, m->aux.data, &product);
                return;
            }
            gpu_finish_product(gpu, m, &product);
        }
    }
    if (m->norm) gpu_layernorm_forward(backend, m->norm);
}

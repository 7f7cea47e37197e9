// This file chooses between two routes for a matmul.
//
// On the direct route, cuBLASLt reads the operands in place, and applies the scales, the bias and the
// rounding. On the sliced route, it leaves plain fp32 sums in scratch memory, and our kernel does the
// rest. That route takes any operands, staged in a form that the library accepts, and it can count the
// rounding. So it also counts a direct product, whose rounding we cannot see, and it is the fallback when
// the library has no algorithm.
#include "kernels/cuda/matmul.h"

#include <assert.h>

// On so few rows the library may add the bias in a kernel of its own, and so round a 16-bit output twice.
enum { FEW_ROWS = 16 };

static bool is_aligned(const void *pointer) { return (uintptr_t)pointer % 16 == 0; }

static BlasOperand operand_of(const Operand *o) {
    const Tensor *t = &o->tensor;
    const float *scale = t->scale ? &t->scale->inverse_scale : NULL;
    if (t->transposed && o->axis == SUM_OVER_ROWS)
        return (BlasOperand){t->transposed, padded_depth(t->rows), t->cast.format, SUM_OVER_COLS, scale,
                             SCALES_ONE};
    return (BlasOperand){t->data, t->cols, t->cast.format, o->axis, scale, SCALES_ONE};
}

// Returns the format in which the library gets an operand. fp16 holds both fp8 formats exactly,
// and fp32 holds every format.
static Format library_format(const Gpu *gpu, Format own, Format other) {
    const bool native = !gpu->base.emulates(&gpu->base, own);
    if (format_is_fp8(own) && format_is_fp8(other))
        return native && (own != FORMAT_E5M2 || other != FORMAT_E5M2) ? own : FORMAT_FP16;
    return own == other && native ? own : FORMAT_FP32;
}

// fp8 tensor cores need the summed axis to be contiguous, in multiples of 16 bytes.
static bool usable_as_it_lies(const BlasOperand *o, Format wanted) {
    if (o->format != wanted) return false;
    return !format_is_fp8(wanted) || (o->axis == SUM_OVER_COLS && o->stride % 16 == 0 && is_aligned(o->data));
}

static BlockCodes codes_of(const Gpu *gpu, const Operand *o) {
    return block_codes_of(gpu, &o->tensor, o->axis);
}

// Returns whether the library can multiply the operands' codes. If not, they are first decoded to values.
static bool multiplies_codes(const Gpu *gpu, const Matmul *m) {
    const BlockCodes a = codes_of(gpu, &m->a), b = codes_of(gpu, &m->b);
    return a.mode != SCALES_ONE && m->a.tensor.blocks.size == m->b.tensor.blocks.size &&
           (a.mode != SCALES_128X128 || b.mode != a.mode) &&
           (a.format != FORMAT_E5M2 || b.format != a.format);
}

static void take_codes(const Gpu *gpu, const Matmul *m, Gemm *g) {
    const BlockCodes a = codes_of(gpu, &m->a), b = codes_of(gpu, &m->b);
    g->a = block_codes_operand(&a);
    g->b = block_codes_operand(&b);
    g->K = a.depth;
}

// The fastest tensor-core kernels need each contiguous extent to be a multiple of 16 bytes, and a weight
// gradient's rows are contiguous in its first operand. If that operand's stride is such a multiple, the
// library may go on into its padding. The extra rows of the product are never read.
static int64_t aligned_rows(const BlasOperand *a, int64_t rows) {
    const int64_t unit = 16 / format_bytes(a->format);
    return a->axis == SUM_OVER_ROWS && a->stride % unit == 0 ? round_up(rows, unit) : rows;
}

// Describes the matmul as one call of the library, with the output pointer still unset.
static Gemm gemm_of(const Gpu *gpu, const Matmul *m) {
    const Format format = m->product.format;
    Gemm g = {
        .M = m->out.rows,
        .N = m->out.cols,
        .K = operand_depth(&m->a),
        .a = operand_of(&m->a),
        .b = operand_of(&m->b),
        .out_stride = m->out.cols,
        .out_format = format,
        .bias = m->bias.data,
        .bias_format = m->bias.cast.format,
        .fast_accumulation = m->fast_accumulation,
    };
    if (multiplies_codes(gpu, m)) take_codes(gpu, m, &g);
    if (m->epilogue == EPILOGUE_ADD) g.M = aligned_rows(&g.a, g.M);
    return g;
}

// A cast may hold fp8 codes in a wider format. Two such operands are still multiplied as fp8.
static Format multiplied_format(const Operand *own, const Operand *other) {
    const bool are_fp8 = format_is_fp8(own->cast.format) && format_is_fp8(other->cast.format) &&
                         !own->cast.block && !other->cast.block;
    return are_fp8 ? own->cast.format : own->tensor.cast.format;
}

static bool can_go_directly(const Gpu *gpu, const Matmul *m, const Gemm *g) {
    if (operand_row_scales(&m->a) || operand_row_scales(&m->b)) return false;
    if (multiplied_format(&m->a, &m->b) != m->a.tensor.cast.format ||
        multiplied_format(&m->b, &m->a) != m->b.tensor.cast.format)
        return false;
    const bool has_codes = m->a.tensor.blocks.size || m->b.tensor.blocks.size;
    if (m->accumulator || (has_codes && (!g->a.scale_mode || g->M % 16 != 0))) return false;
    if (!usable_as_it_lies(&g->a, library_format(gpu, g->a.format, g->b.format)) ||
        !usable_as_it_lies(&g->b, library_format(gpu, g->b.format, g->a.format)))
        return false;
    if (g->bias && (g->bias_format != g->out_format || !is_aligned(g->bias))) return false;
    if (g->bias && g->out_format != FORMAT_FP32 && g->M <= FEW_ROWS) return false;
    if (g->out_format != FORMAT_FP32 && format_bytes(g->out_format) != 2) return false;
    if (!format_is_fp8(g->a.format))
        return !g->a.scale && !g->b.scale && (g->out_format == FORMAT_FP32 || g->out_format == g->a.format);
    return g->N % 16 == 0 && !(g->bias && g->out_format == FORMAT_FP32);
}

static void skip_lines(BlasOperand *o, int64_t count) {
    o->data =
        (const char *)o->data + count * (o->axis == SUM_OVER_COLS ? o->stride : 1) * format_bytes(o->format);
}

// These are the ways to compute a slice's sums.
// Each is slower than the one before, and the last one needs no library.
typedef enum { AS_CODES, AS_THEY_LIE, PADDED, BY_OWN_KERNEL } Way;

// Returns lines `first` onwards of an operand, without its tensor scale, in a form that the library accepts
// and padded to `padded_outer` lines.
static BlasOperand prepared(Gpu *gpu, const Operand *operand, Way way, Format wanted, int64_t first,
                            int64_t outer, int64_t padded_outer, void *scratch) {
    const int64_t depth = operand_depth(operand);
    const BlockCodes codes = codes_of(gpu, operand);
    if (codes.mode != SCALES_ONE) {
        gpu_decode_blocks(gpu, scratch, wanted, padded_outer, &codes, first, outer, depth);
    } else {
        BlasOperand o = operand_of(operand);
        skip_lines(&o, first);
        o.scale = NULL;
        if (way != PADDED && usable_as_it_lies(&o, wanted) && padded_outer == outer) return o;
        gpu_stage_operand(gpu, scratch, wanted, padded_outer, &o, outer, depth);
    }
    assert(padded_outer * padded_depth(depth) <= gpu->scratch.matrix_floats);
    return (BlasOperand){scratch, padded_depth(depth), wanted, SUM_OVER_COLS, NULL, SCALES_ONE};
}

// Leaves the slice's plain sums in scratch memory. Returns false if that way cannot compute them.
static bool sum_slice(Gpu *gpu, const Matmul *m, const ProductSlice *slice, Way way) {
    Gemm g = {.out = gpu->scratch.product,
              .out_stride = slice->stride,
              .out_format = FORMAT_FP32,
              .fast_accumulation = m->fast_accumulation};
    // The layout of the block scales depends on the number of lines, so codes cannot be sliced.
    if (way == AS_CODES) {
        if (!multiplies_codes(gpu, m) || slice->rows < m->out.rows) return false;
        take_codes(gpu, m, &g);
        g.M = codes_of(gpu, &m->a).lines;
        g.N = codes_of(gpu, &m->b).lines;
        return blas_gemm(gpu, &g);
    }
    if (way == PADDED && m->b.tensor.data == gpu->scratch.staged_b)
        return false; // the padded copy would overwrite the unpacked weights
    const Format a = multiplied_format(&m->a, &m->b), b = multiplied_format(&m->b, &m->a);
    const Format a_format = way == BY_OWN_KERNEL ? FORMAT_FP32 : library_format(gpu, a, b),
                 b_format = way == BY_OWN_KERNEL ? FORMAT_FP32 : library_format(gpu, b, a);
    const int64_t unit = way == PADDED || format_is_fp8(a_format) ? 16 : 1;
    g.M = round_up(slice->rows, way == PADDED ? unit : 1);
    g.N = round_up(m->out.cols, unit);
    g.K = round_up(operand_depth(&m->a), unit);
    g.a = prepared(gpu, &m->a, way, a_format, slice->first, slice->rows, g.M, gpu->scratch.staged_a);
    g.b = prepared(gpu, &m->b, way, b_format, 0, m->out.cols, g.N, gpu->scratch.staged_b);
    g.M = aligned_rows(&g.a, g.M);
    if (way != BY_OWN_KERNEL) return blas_gemm(gpu, &g);
    gpu_own_gemm(gpu, &g, m->accumulator ? m->accumulator : FORMAT_FP32);
    return true;
}

static void go_in_slices(Gpu *gpu, const Matmul *m, bool count_only) {
    const int64_t stride = round_up(m->out.cols, NATIVE_TILE);
    const int64_t longest = max_i64(stride, round_up(operand_depth(&m->a), NATIVE_TILE));
    const int64_t slice_rows = gpu->scratch.matrix_floats / longest / NATIVE_TILE * NATIVE_TILE;
    for (int64_t first = 0; first < m->out.rows; first += slice_rows) {
        const ProductSlice slice = {
            .data = gpu->scratch.product,
            .first = first,
            .rows = min_i64(slice_rows, m->out.rows - first),
            .stride = stride,
            .a_scale = operand_of(&m->a).scale,
            .b_scale = operand_of(&m->b).scale,
        };
        Way way = m->accumulator ? BY_OWN_KERNEL : AS_CODES;
        while (!sum_slice(gpu, m, &slice, way)) way++;
        gpu_matmul_epilogue(gpu, m, &slice, count_only);
    }
    if (!count_only) gpu_byproducts(&gpu->base, &m->also, &m->out);
}

// Returns where the library can write the rounded product, or NULL if no place is large and aligned enough.
static void *direct_target(const Gpu *gpu, const Matmul *m, const Gemm *g) {
    const bool adds = m->epilogue == EPILOGUE_ADD && g->out_format == FORMAT_FP32 && g->M == m->out.rows;
    if (m->epilogue == EPILOGUE_STORE || m->epilogue == EPILOGUE_GELU || adds) {
        void *target = m->epilogue == EPILOGUE_GELU ? m->aux.data : m->out.data;
        return !format_is_fp8(g->a.format) || (is_aligned(target) && is_aligned(m->aux.data)) ? target : NULL;
    }
    return g->M * g->N <= gpu->scratch.matrix_floats ? gpu->scratch.product : NULL;
}

static void multiply(Gpu *gpu, const Matmul *m) {
    Gemm g = gemm_of(gpu, m);
    g.out = can_go_directly(gpu, m, &g) ? direct_target(gpu, m, &g) : NULL;
    if (!g.out) {
        go_in_slices(gpu, m, false);
    } else {
        if (m->product.counts && m->product.format != FORMAT_FP32) go_in_slices(gpu, m, true);
        if (format_is_fp8(g.a.format)) g.K = padded_depth(g.K);
        if (g.out == m->out.data) g.addend = m->epilogue == EPILOGUE_ADD ? m->aux.data : NULL;
        if (!blas_gemm(gpu, &g)) {
            Matmul probed = *m; // the product has been counted above, and must not count twice
            probed.product.counts = NULL;
            go_in_slices(gpu, &probed, false);
        } else if (g.out != m->out.data) {
            const Tensor product = tensor_of(g.out, m->out.rows, g.N, m->product);
            if (m->norm && g.N <= WIDEST_FUSED_NORM) {
                gpu_residual_layernorm(gpu, m->norm, m->out.data, m->aux.data, &product);
                return;
            }
            gpu_finish_product(gpu, m, &product);
        }
    }
    if (m->norm) gpu_layernorm_forward(&gpu->base, m->norm);
}

// Returns a part of a matmul whose first operand is summed over its rows.
static Matmul rows_of(const Matmul *m, int64_t first, int64_t rows) {
    Matmul part = *m;
    part.a.tensor.data = tensor_at(&m->a.tensor, 0, first);
    part.out.data = tensor_at(&m->out, first, 0);
    if (m->aux.data) part.aux.data = tensor_at(&m->aux, first, 0);
    part.out.rows = part.aux.rows = rows;
    return part;
}

// The output has no room for the extra rows of an aligned product, which therefore goes through scratch
// memory. To spare most rows that detour, this returns how many the library should add in place first.
static int64_t body_rows(const Gpu *gpu, const Matmul *m) {
    const Gemm g = gemm_of(gpu, m);
    const bool splits =
        g.M > m->out.rows && g.out_format == FORMAT_FP32 && !m->norm && can_go_directly(gpu, m, &g);
    return splits ? m->out.rows / NATIVE_TILE * NATIVE_TILE : 0;
}

void gpu_matmul(Backend *backend, const Matmul *m) {
    Gpu *gpu = as_gpu(backend);
    if (m->packed.words) {
        gpu_packed_matmul(gpu, m);
        return;
    }
    const int64_t body = body_rows(gpu, m);
    if (body == 0) {
        multiply(gpu, m);
        return;
    }
    const Matmul parts[] = {rows_of(m, 0, body), rows_of(m, body, m->out.rows - body)};
    multiply(gpu, &parts[0]);
    multiply(gpu, &parts[1]);
}

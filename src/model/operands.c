#include "src/model/operands.h"

bool operand_is_plain_fp8(const OperandFormat *q) {
    return format_bytes(q->format) == 1 && operand_has_tensor_scale(q) && !q->block && !q->stochastic &&
           !q->hadamard;
}

Format operand_storage_format(const OperandFormat *q) {
    const int unit_bits = q->scaling == SCALING_TWO_LEVEL ? format_mantissa_bits(FORMAT_E4M3) + 1 : 0;
    if (format_mantissa_bits(q->format) + unit_bits <= format_mantissa_bits(FORMAT_BF16)) return FORMAT_BF16;
    return !q->block && (q->format == FORMAT_FP16 || q->format == FORMAT_TF32) ? q->format : FORMAT_FP32;
}

static OperandCast operand_cast_along(const MatmulInput *input, SummedAxis axis, const CastContext *o,
                                      CastCounts *counts) {
    OperandCast op = {
        .out = input->along[axis],
        .in = input->source,
        .how = input->how,
        .axis = axis,
        .key = random_key(input->key, 2 * o->salt + axis),
        .counter = o->counter,
    };
    op.in.rows = op.out.rows = o->rows;
    op.out.cast.counts = counts;
    return op;
}

static void cast_along(const MatmulInput *input, SummedAxis axis, const CastContext *o, CastCounts *counts) {
    const OperandCast op = operand_cast_along(input, axis, o, counts);
    if (input->quantized && !operand_is_plain_fp8(&input->how))
        o->backend->cast_operand(o->backend, &op);
    else
        o->backend->cast_tensor(o->backend, &op.out, &op.in);
}

static bool one_reading_serves_both_axes(const MatmulInput *input) {
    return input->along[0].blocks.size && input->along[1].blocks.size &&
           input->how.scaling == SCALING_BLOCK && !input->how.stochastic;
}

static void cast_along_both(const MatmulInput *input, const CastContext *o, bool counts) {
    OperandCast ops[2];
    for (SummedAxis axis = SUM_OVER_COLS; axis <= SUM_OVER_ROWS; axis++)
        ops[axis] = operand_cast_along(input, axis, o, counts ? input->along[axis].cast.counts : NULL);
    ops[SUM_OVER_COLS].along_rows = ops[SUM_OVER_ROWS].out;
    o->backend->cast_operand(o->backend, &ops[SUM_OVER_COLS]);
}

// A narrow master is widened first.
static void round_to_levels(const MatmulInput *weight, Backend *backend) {
    const Tensor *source = &weight->source, *out = &weight->along[0];
    const bool wide = source->cast.format == FORMAT_FP32;
    if (!wide) backend->cast_tensor(backend, out, source);
    WeightRounding op = {out->data,      wide ? source->data : out->data, out->rows, out->cols, out->cols, 1,
                         weight->packing};
    if (weight->out_major)
        op = (WeightRounding){op.out, op.in, out->cols, out->rows, 1, out->cols, op.packing};
    backend->round_weights(backend, &op);
}

Tensor operands_byproduct(const MatmulInput *input, const CastContext *o) {
    Tensor fp8 = input->along[SUM_OVER_COLS];
    if (!o->scales_are_ready || !input->quantized || input->how.scaling != SCALING_DELAYED ||
        !operand_is_plain_fp8(&input->how) || fp8.data != input->along[SUM_OVER_ROWS].data)
        return (Tensor){0};
    fp8.rows = o->rows;
    if (!o->counts_operands) fp8.cast.counts = NULL;
    return fp8;
}

void operands_make(const MatmulInput *input, const CastContext *o) {
    if (operands_byproduct(input, o).data) return;
    if (input->packing.kind) {
        round_to_levels(input, o->backend);
        return;
    }
    const bool two_casts = o->both_axes && input->along[0].data != input->along[1].data;
    const bool counts = input->quantized ? o->counts_operands : o->counts;
    if (two_casts && one_reading_serves_both_axes(input)) {
        cast_along_both(input, o, counts);
        return;
    }
    for (SummedAxis axis = SUM_OVER_COLS; axis <= (two_casts ? SUM_OVER_ROWS : SUM_OVER_COLS); axis++) {
        const Tensor *out = &input->along[axis];
        if (out->data == input->source.data) continue;
        if (out->scale && o->amaxes_to && (o->histories_are_empty || input->how.scaling != SCALING_DELAYED)) {
            cast_along(input, axis, o, exchange_begin_amax(o->amaxes_to));
            exchange_finish_amax(o->amaxes_to, out->scale);
        }
        cast_along(input, axis, o, counts ? out->cast.counts : NULL);
    }
}

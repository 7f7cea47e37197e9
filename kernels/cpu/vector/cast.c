#include "kernels/cpu/vector/cast.h"

#include "kernels/cpu/vector/convert.h"
#include "kernels/cpu/vector/rows.h"

// A block is cast in one pass that assumes every value to be finite and in range, and counts the
// magnitudes above each limit. The amax tells afterwards whether the assumption held. If it did not, the
// scalar code casts the block again.
typedef enum { TO_CODES, TO_SCALED_CODES, TO_FLOATS, TO_FLOATS_OF_ANY_FORMAT } Target;

typedef struct {
    vint nonzero, kept, normal, amax; // a lane of padding is 0 and counts nowhere
} LaneCounts;

INLINE LaneCounts cast_vector(const Format f, const Target target, char *to, vfloat x, const int64_t n,
                              float scale, const CastLimits limits, LaneCounts lanes) {
    lanes.amax = vmax_int(lanes.amax, vmagnitude(x));
    lanes.nonzero -= vmagnitude(x) > 0;
    if (target == TO_SCALED_CODES) x *= scale;
    lanes.kept -= vmagnitude(x) > (int32_t)limits.zero;
    lanes.normal -= vmagnitude(x) > (int32_t)limits.subnormal;
    if (target == TO_FLOATS_OF_ANY_FORMAT)
        vstore_first((float *)to,
                     (vfloat)((vint)vround_magnitude(f, (vfloat)vmagnitude(x)) | ((vint)x ^ vmagnitude(x))),
                     n);
    else if (target == TO_FLOATS)
        vstore_first((float *)to, vround(f, x), n);
    else
        vstore_as(f, to, x, n);
    return lanes;
}

static void cast_by_scalars(Caster *caster, Target target, char *to, int64_t row_bytes, Block values) {
    const Format f = caster->cast.format;
    const CastLimits limits = cast_limits(f);
    for (int64_t r = 0; r < values.rows; r++, to += row_bytes) {
        for (int64_t c = 0; c < values.cols; c++) {
            const float value = block_row(values, r)[c];
            const uint32_t code = format_encode(f, value * caster->scale, caster->scaled);
            cast_count(&caster->tally, limits, value, caster->scale);
            if (target >= TO_FLOATS)
                ((float *)to)[c] = format_decode(f, code);
            else
                format_store_code(f, to, c, code);
        }
    }
}

INLINE void cast_block(const Format f, const Target target, Caster *caster, char *to, int64_t stride,
                       Block values) {
    if (f == FORMAT_FP32) __builtin_unreachable();
    const int64_t bytes = format_bytes(target >= TO_FLOATS ? FORMAT_FP32 : f);
    const CastLimits limits = cast_limits(f);
    const float scale = caster->scale;
    LaneCounts lanes = {0};
    for (int64_t r = 0; r < values.rows; r++) {
        const float *row = block_row(values, r);
        char *out = to + r * stride * bytes;
        EACH_VECTOR(c, n, values.cols,
                    lanes = cast_vector(f, target, out + c * bytes, vload_first(row + c, n), n, scale, limits,
                                        lanes));
    }
    const uint32_t amax = (uint32_t)vlargest_int(lanes.amax);
    if (magnitude_bits(float_from_bits(amax) * scale) > limits.finite) {
        cast_by_scalars(caster, target, to, stride * bytes, values);
        return;
    }
    CastCounts *tally = &caster->tally;
    tally->nonzero += (uint64_t)vsum_int(lanes.nonzero);
    tally->flushed += (uint64_t)vsum_int(lanes.nonzero - lanes.kept);
    tally->subnormal += (uint64_t)vsum_int(lanes.kept - lanes.normal);
    if (amax > tally->amax_bits) tally->amax_bits = amax;
}

static void cast_unpacked(Caster *caster, float *to, int64_t stride, Block values) {
    cast_block(caster->cast.format, TO_FLOATS_OF_ANY_FORMAT, caster, (char *)to, stride, values);
}

static __attribute__((noinline)) void add_to_histogram(HistogramBin *histogram, Block values) {
    HistogramBin own[HISTOGRAM_BINS] = {0};
    for (int64_t r = 0; r < values.rows; r++) {
        for (int64_t c = 0; c < values.cols; c++) {
            const uint32_t magnitude = magnitude_bits(block_row(values, r)[c]);
            if (!histogram_takes(magnitude)) continue;
            own[histogram_bin_of(magnitude)].count++;
            own[histogram_bin_of(magnitude)].squares += histogram_square(magnitude);
        }
    }
    for (int b = 0; b < HISTOGRAM_BINS; b++) {
        if (own[b].count == 0) continue;
        __atomic_fetch_add(&histogram[b].count, own[b].count, __ATOMIC_RELAXED);
        __atomic_fetch_add(&histogram[b].squares, own[b].squares, __ATOMIC_RELAXED);
    }
}

Block caster_round(Caster *caster, Block values, float *spare) {
    if (caster->cast.format == FORMAT_FP32) return values;
    if (caster->histogram) add_to_histogram(caster->histogram, values);
    if (format_is_packed(caster->cast.format)) {
        WITH_FORMAT(caster->cast.format, cast_block, TO_FLOATS, caster, (char *)spare, values.stride, values)
    } else {
        cast_unpacked(caster, spare, values.stride, values);
    }
    values.data = spare;
    return values;
}

void caster_store(Caster *caster, const Tensor *to, int64_t row, int64_t col, Block values) {
    char *start = tensor_at(to, row, col);
    if (caster->histogram) add_to_histogram(caster->histogram, values);
    if (to->cast.format == FORMAT_FP32) {
        for (int64_t r = 0; r < values.rows && start != (char *)values.data; r++)
            row_copy((float *)start + r * to->cols, block_row(values, r), values.cols);
    } else if (!format_is_packed(to->cast.format)) {
        cast_unpacked(caster, (float *)start, to->cols, values);
    } else if (caster->scaled) {
        WITH_FORMAT(to->cast.format, cast_block, TO_SCALED_CODES, caster, start, to->cols, values)
    } else {
        WITH_FORMAT(to->cast.format, cast_block, TO_CODES, caster, start, to->cols, values)
    }
}

// The counts are integer sums and a maximum, so the order in which tasks finish does not matter.
void caster_finish(const Caster *caster) {
    CastCounts *counts = caster->cast.counts;
    const CastCounts *tally = &caster->tally;
    if (!counts || tally->nonzero == 0) return;
    __atomic_fetch_add(&counts->nonzero, tally->nonzero, __ATOMIC_RELAXED);
    __atomic_fetch_add(&counts->flushed, tally->flushed, __ATOMIC_RELAXED);
    __atomic_fetch_add(&counts->subnormal, tally->subnormal, __ATOMIC_RELAXED);
    __atomic_fetch_add(&counts->overflowed, tally->overflowed, __ATOMIC_RELAXED);
    __atomic_fetch_add(&counts->nonfinite, tally->nonfinite, __ATOMIC_RELAXED);
    atomic_max(&counts->amax_bits, tally->amax_bits);
}

INLINE void widen_from(const Format f, Block to, const char *from, int64_t stride) {
    const int64_t bytes = format_bytes(f);
    for (int64_t r = 0; r < to.rows; r++, from += stride * bytes) {
        float *row = block_row(to, r);
        EACH_VECTOR(c, n, to.cols, vstore_first(row + c, vload_as(f, from + c * bytes, n), n));
    }
}

void widen(Block to, const Tensor *from, int64_t row, int64_t col) {
    WITH_FORMAT(from->cast.format, widen_from, to, tensor_at(from, row, col), from->cols)
}

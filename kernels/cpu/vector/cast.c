#include "kernels/cpu/vector/cast.h"

#include "kernels/cpu/vector/convert.h"

// Lane-wise counts of the magnitudes above each limit. A lane of padding is 0 and counts nowhere.
typedef struct {
    vint nonzero, kept, normal, amax;
} LaneCounts;

INLINE void count_vector(LaneCounts *lanes, vfloat x, CastLimits limits, float scale, const bool scaled) {
    const vint input = vmagnitude(x), magnitude = scaled ? vmagnitude(x * scale) : input;
    lanes->amax = vmax_int(lanes->amax, input);
    lanes->nonzero -= input > 0;
    lanes->kept -= magnitude > (int32_t)limits.zero;
    lanes->normal -= magnitude > (int32_t)limits.subnormal;
}

INLINE LaneCounts count_lanes(Block values, CastLimits limits, float scale, const bool scaled) {
    LaneCounts lanes = {0};
    for (int64_t r = 0; r < values.rows; r++) {
        const float *row = block_row(values, r);
        int64_t c = 0;
        for (; c + LANES <= values.cols; c += LANES) count_vector(&lanes, vload(row + c), limits, scale, scaled);
        if (c < values.cols) count_vector(&lanes, vload_first(row + c, values.cols - c), limits, scale, scaled);
    }
    return lanes;
}

INLINE void count_as(const Format f, Caster *caster, Block values) {
    if (f == FORMAT_FP32) return;
    const CastLimits limits = cast_limits(f);
    const LaneCounts lanes =
        caster->scaled ? count_lanes(values, limits, caster->scale, true) : count_lanes(values, limits, 1, false);
    CastCounts *tally = &caster->tally;
    const uint32_t amax = (uint32_t)vlargest_int(lanes.amax);
    if (magnitude_bits(float_from_bits(amax) * caster->scale) > limits.finite) {
        // Overflows and non-finite values are rare, and the amax gives them away: only then look for them.
        for (int64_t r = 0; r < values.rows; r++)
            for (int64_t c = 0; c < values.cols; c++) cast_count(tally, limits, block_row(values, r)[c], caster->scale);
        return;
    }
    tally->nonzero += (uint64_t)vsum_int(lanes.nonzero);
    tally->flushed += (uint64_t)vsum_int(lanes.nonzero - lanes.kept);
    tally->subnormal += (uint64_t)vsum_int(lanes.kept - lanes.normal);
    if (amax > tally->amax_bits) tally->amax_bits = amax;
}

void caster_count(Caster *caster, Block values) {
    if (caster->cast.counts) WITH_FORMAT(caster->cast.format, count_as, caster, values)
}

// Integer sums and a maximum: the order in which tasks finish does not matter.
void caster_finish(const Caster *caster) {
    CastCounts *counts = caster->cast.counts;
    const CastCounts *tally = &caster->tally;
    if (!counts || tally->nonzero == 0) return;
    __atomic_fetch_add(&counts->nonzero, tally->nonzero, __ATOMIC_RELAXED);
    __atomic_fetch_add(&counts->flushed, tally->flushed, __ATOMIC_RELAXED);
    __atomic_fetch_add(&counts->subnormal, tally->subnormal, __ATOMIC_RELAXED);
    __atomic_fetch_add(&counts->overflowed, tally->overflowed, __ATOMIC_RELAXED);
    __atomic_fetch_add(&counts->nonfinite, tally->nonfinite, __ATOMIC_RELAXED);
    uint32_t seen = __atomic_load_n(&counts->amax_bits, __ATOMIC_RELAXED);
    while (seen < tally->amax_bits && !__atomic_compare_exchange_n(&counts->amax_bits, &seen, tally->amax_bits, true,
                                                                   __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

INLINE void round_as(const Format f, Block values) {
    if (f == FORMAT_FP32) return;
    for (int64_t r = 0; r < values.rows; r++) {
        float *row = block_row(values, r);
        int64_t c = 0;
        for (; c + LANES <= values.cols; c += LANES) vstore(row + c, vround(f, vload(row + c)));
        const int64_t n = values.cols - c;
        if (n > 0) vstore_first(row + c, vround(f, vload_first(row + c, n)), n);
    }
}

void caster_round(Caster *caster, Block values) {
    caster_count(caster, values);
    WITH_FORMAT(caster->cast.format, round_as, values)
}

INLINE void store_vector(const Format f, char *to, const float *from, int64_t n, float scale, const bool scaled) {
    const vfloat x = vload_first(from, n);
    vstore_as(f, to, scaled ? vsaturate(f, x * scale) : x, n);
}

INLINE void store_as(const Format f, char *to, int64_t stride, Block values, float scale, const bool scaled) {
    const int64_t bytes = format_bytes(f);
    for (int64_t r = 0; r < values.rows; r++, to += stride * bytes) {
        const float *row = block_row(values, r);
        int64_t c = 0;
        for (; c + LANES <= values.cols; c += LANES) store_vector(f, to + c * bytes, row + c, LANES, scale, scaled);
        if (c < values.cols) store_vector(f, to + c * bytes, row + c, values.cols - c, scale, scaled);
    }
}

void caster_store(Caster *caster, const Tensor *to, int64_t row, int64_t col, Block values) {
    char *start = tensor_at(to, row, col);
    if (start == (char *)values.data) return;
    caster_count(caster, values);
    if (caster->scaled) {
        WITH_FORMAT(to->cast.format, store_as, start, to->cols, values, caster->scale, true)
    } else {
        WITH_FORMAT(to->cast.format, store_as, start, to->cols, values, 1, false)
    }
}

INLINE void widen_from(const Format f, Block to, const char *from, int64_t stride) {
    const int64_t bytes = format_bytes(f);
    for (int64_t r = 0; r < to.rows; r++, from += stride * bytes) {
        float *row = block_row(to, r);
        int64_t c = 0;
        for (; c + LANES <= to.cols; c += LANES) vstore(row + c, vload_as(f, from + c * bytes, LANES));
        const int64_t n = to.cols - c;
        if (n > 0) vstore_first(row + c, vload_as(f, from + c * bytes, n), n);
    }
}

void widen(Block to, const Tensor *from, int64_t row, int64_t col) {
    WITH_FORMAT(from->cast.format, widen_from, to, tensor_at(from, row, col), from->cols)
}

#include "kernels/cpu/vector/panel_scales.h"

#include "kernels/cpu/vector/rows.h"

// Returns each lane's largest magnitude in `count` vectors, which lie `step` floats apart.
INLINE vint lane_amaxes(const float *from, int64_t count, int64_t step, const bool finite_only) {
    vint amax = {0};
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++) {
        const vint magnitude = vmagnitude(vload(from + i * step));
        amax = vmax_int(amax, finite_only ? magnitude & (magnitude < (int32_t)F32_INFINITY) : magnitude);
    }
    return amax;
}

// The compiler vectorizes this, which costs far less than reducing each vector across its lanes.
static void larger_of_pairs(int32_t *restrict to, const int32_t *restrict from, int64_t pairs) {
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): it loses track of a memcpy's length
    for (int64_t i = 0; i < pairs; i++) to[i] = from[2 * i] > from[2 * i + 1] ? from[2 * i] : from[2 * i + 1];
}

INLINE void find_amaxes(PanelScales *s, Block panel, const bool finite_only) {
    alignas(64) int32_t first[WIDTH * LANES], second[WIDTH * LANES / 2];
    const int64_t width = (int64_t)1 << s->tile.width_shift;
    int64_t count = s->tile.one_row ? s->count * LANES : WIDTH;
    vint largest = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const vint amaxes =
            s->tile.one_row ? lane_amaxes(panel.data + i / LANES * width, width / LANES, LANES, finite_only)
                            : lane_amaxes(panel.data + i, panel.rows, WIDTH, finite_only);
        memcpy(first + i, &amaxes, sizeof amaxes);
        largest = vmax_int(largest, amaxes);
    }
    s->amax = (uint32_t)vlargest_int(largest);
    int32_t *from = first;
    for (int32_t *to = second; count > s->count; from = to, to = to == first ? second : first)
        larger_of_pairs(to, from, count /= 2);
    memcpy(s->amaxes, from, (size_t)count * sizeof *from);
    for (; count % LANES; count++) s->amaxes[count] = 0;
}

void panel_find_amaxes(PanelScales *s, Block panel) {
    s->count = tile_index(s->tile, panel.rows - 1, WIDTH - 1) + 1;
    find_amaxes(s, panel, false);
    s->all_finite = s->amax < F32_INFINITY;
    if (!s->all_finite) find_amaxes(s, panel, true);
}

INLINE vfloat vpower_of_two_scale(float largest, vint amax, bool floor_block_scale) {
    const int32_t mantissa = (1 << F32_MANTISSA_BITS) - 1, top = (int32_t)float_bits(largest);
    vint exponent = (amax >> F32_MANTISSA_BITS) - (top >> F32_MANTISSA_BITS);
    if (!floor_block_scale) exponent -= (amax & mantissa) > (top & mantissa);
    return (vfloat)((F32_BIAS + vmin_int(vsplat_int(126), vmax_int(exponent, vsplat_int(-126))))
                    << F32_MANTISSA_BITS);
}

void panel_choose_scales(PanelScales *s, const OperandFormat *how, float tensor_scale, bool stores_codes) {
    const float largest = format_largest(how->format);
    for (int64_t i = 0; i < s->count; i += LANES) {
        vint amax;
        memcpy(&amax, s->amaxes + i, sizeof amax);
        vfloat unit = vsplat(1);
        if (how->scaling == SCALING_ROW)
            unit = vfirst_or(vload_first(s->units + i, s->count - i), s->count - i, 1);
        else if (how->scaling == SCALING_TWO_LEVEL)
            unit = vround_magnitude(FORMAT_E4M3, vmin((vfloat)amax * tensor_scale / largest,
                                                      vsplat(format_largest(FORMAT_E4M3))));
        else if (how->scaling == SCALING_BLOCK && how->scale_rounding == SCALE_ROUND_NONE)
            unit = vmax((vfloat)amax / largest, vsplat(0x1p-126f));
        else if (how->scaling == SCALING_BLOCK)
            unit = vpower_of_two_scale(largest, amax, how->scale_rounding == SCALE_ROUND_FLOOR);
        vstore(s->units + i, unit);
        vstore(s->factors + i, vkeep(unit > 0, vmin(tensor_scale / unit, vsplat(FLT_MAX))));
        const bool applied_later = stores_codes || how->scaling == SCALING_ROW;
        vstore(s->stored_units + i, how->dequantized ? unit / tensor_scale
                                    : applied_later  ? vsplat(1)
                                                     : unit);
    }
}

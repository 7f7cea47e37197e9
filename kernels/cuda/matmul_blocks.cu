// Turns a block-scaled operand, which is held as its values, into the codes and scales that cuBLASLt
// multiplies.
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/pack.cuh"

// The shapes are padded to whole multiples of NATIVE_TILE.
struct Target {
    uint8_t *codes;
    void *scales;
    ScaleMode mode;
    int64_t outer, depth;
};

struct Source {
    BlasOperand values;
    BlockUnits units;
    int64_t outer, depth;

    MEMBER float unit(int64_t line, int64_t block) const {
        const int64_t blocks = ceil_div(depth, units.block);
        return line < outer && block < blocks ? units.data[line * blocks + block] : 1;
    }

    MEMBER uint32_t code(int64_t line, int64_t k) const {
        if (line >= outer || k >= depth) return 0;
        const int64_t at = values.axis == SUM_OVER_COLS ? line * values.stride + k : k * values.stride + line;
        const float value = load_value(values.data, values.format, at);
        return value == 0 ? 0 : format_encode(units.format, value / unit(line, k / units.block), true);
    }
};

// Four-bit codes go two to a byte, the first in the low half.
KERNEL(BLOCK) write_codes(Target to, Source from) {
    const int per_byte = 8 / format_bits(from.units.format);
    for (int64_t byte = grid_index(); byte < to.outer * to.depth / per_byte; byte += grid_size()) {
        const int64_t line = byte * per_byte / to.depth, k = byte * per_byte % to.depth;
        to.codes[byte] = (uint8_t)(from.code(line, k) | (per_byte == 2 ? from.code(line, k + 1) << 4 : 0));
    }
}

KERNEL(BLOCK) write_scales(Target to, Source from) {
    const int64_t blocks = to.depth / from.units.block;
    for (int64_t index = grid_index(); index < to.outer * blocks; index += grid_size()) {
        const int64_t line = index / blocks, block = index % blocks;
        const float unit = from.unit(line, block);
        if (to.mode == SCALES_1X128) {
            ((float *)to.scales)[block * to.outer + line] = unit;
        } else if (to.mode == SCALES_128X128) {
            if (line % 128 == 0) ((float *)to.scales)[line / 128 * round_up(blocks, 4) + block] = unit;
        } else { // tiles of 128 lines x 4 blocks, in which lines 32 apart are neighbours
            const int64_t tile = line / 128 * (blocks / 4) + block / 4;
            ((uint8_t *)to.scales)[tile * 512 + line % 32 * 16 + line % 128 / 32 * 4 + block % 4] =
                (uint8_t)(to.mode == SCALES_MX ? float_bits(unit) >> F32_MANTISSA_BITS
                                               : format_encode(FORMAT_E4M3, unit, true));
        }
    }
}

BlasOperand gpu_stage_blocks(Gpu *gpu, void *scratch, ScaleMode mode, const BlasOperand *values,
                             BlockUnits units, int64_t outer, int64_t depth) {
    Target to = {(uint8_t *)scratch, nullptr, mode, round_up(outer, NATIVE_TILE),
                 round_up(depth, NATIVE_TILE)};
    to.scales = to.codes + to.outer * to.depth;
    const Source from = {*values, units, outer, depth};
    LAUNCH(gpu, write_codes, grid_for(gpu, to.outer * to.depth), to, from);
    LAUNCH(gpu, write_scales, grid_for(gpu, to.outer * to.depth / units.block), to, from);
    return {to.codes, to.depth, units.format, SUM_OVER_COLS, (const float *)to.scales, mode};
}

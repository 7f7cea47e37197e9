// These kernels make the casts of numerics/operand_format.h, a tile at a time. They write codes and block
// scales if the GPU can multiply such blocks. Otherwise they write the values that the codes stand for.
#include "kernels/cuda/block_codes.h"
#include "kernels/cuda/operand_tile.cuh"
#include "kernels/cuda/tensor_scale.cuh"

static_assert(RUN == (int)HADAMARD_SIZE && RUN == (int)SMALLEST_BLOCK && TILE == (int)LARGEST_BLOCK,
              "a block is whole runs of one tile");

// Transposes the tile for a sum over rows, and applies the Hadamard transform if the format has one.
DEVICE void turn(Tile &tile, const OperandCast &op) {
    tile.transpose();
    if (!op.how.hadamard) return;
    EACH_HALF(a) EACH_HALF(b) if (tile.k(b) + RUN <= op.in.rows) hadamard_transform(tile.runs[a][b].v);
}

// Returns the amax of a run's finite values. It clears `all_finite` if the run has others.
DEVICE uint32_t run_amax(const Run &run, bool &all_finite) {
    uint32_t amax = 0;
    EACH_IN_RUN(i) amax = Max()(amax, magnitude_bits(run.v[i]));
    if (amax < F32_INFINITY) return amax;
    all_finite = false, amax = 0;
    EACH_IN_RUN(i) amax = Max()(amax, finite_magnitude(run.v[i]));
    return amax;
}

KERNEL(BLOCK, 2) measure_tiles(Amaxes amaxes, OperandCast op) {
    if (delayed_scale_ready(op.out.scale)) return;
    uint32_t amax = 0;
    bool all_finite;
    for (unsigned index = blockIdx.x; index < tile_count(op.in); index += gridDim.x) {
        Tile tile(op.in, index);
        if (op.how.hadamard && op.axis == SUM_OVER_ROWS) turn(tile, op);
        EACH_HALF(a) EACH_HALF(b) amax = Max()(amax, run_amax(tile.runs[a][b], all_finite));
    }
    store_amax(amaxes, amax);
}

// The scales' array gets each line's amax. Magnitudes are in the same order as their bits.
KERNEL(BLOCK, 1) measure_lines(OperandCast op) {
    const int64_t lines = op.axis == SUM_OVER_COLS ? op.in.rows : op.in.cols;
    bool all_finite;
    for (unsigned index = blockIdx.x; index < tile_count(op.in); index += gridDim.x) {
        Tile tile(op.in, index);
        if (op.axis == SUM_OVER_ROWS) turn(tile, op);
        EACH_HALF(a) {
            const uint32_t amax =
                Max()(run_amax(tile.runs[a][0], all_finite), run_amax(tile.runs[a][1], all_finite));
            if (tile.line(a) < lines) atomicMax((uint32_t *)op.scales + tile.line(a), amax);
        }
    }
}

KERNEL(BLOCK) choose_line_scales(OperandCast op, float largest, int64_t lines) {
    for (int64_t i = grid_index(); i < lines; i += grid_size())
        op.scales[i] = operand_block_scale(&op.how, largest, float_bits(op.scales[i]), 1).unit;
}

// Returns the maximum over the lanes whose numbers differ from this one's only in bits `first` up to `end`.
DEVICE uint32_t among_lanes(uint32_t amax, int first, int end) {
    for (int distance = first; distance < end; distance *= 2)
        amax = Max()(amax, __shfl_xor_sync(ALL_LANES, amax, distance));
    return amax;
}

// Turns the amaxes of blocks along each line into those of square blocks.
DEVICE void widen_to_squares(uint32_t (&amaxes)[2][2], int size) {
    enum { WARP_LINES = WARP / RUNS_ACROSS };
    __shared__ uint32_t of_warp[TILE / WARP_LINES][TILE / RUN];
    __syncthreads(); // the previous tile's amaxes have been read
    EACH_HALF(a) EACH_HALF(b) {
        const uint32_t amax = among_lanes(amaxes[a][b], RUNS_ACROSS, WARP);
        if (lane() < RUNS_ACROSS) of_warp[Tile::own_line(a) / WARP_LINES][Tile::own_k(b) / RUN] = amax;
    }
    __syncthreads();
    EACH_HALF(a) {
        const int first = (Tile::own_line(a) & -size) / WARP_LINES;
        for (int w = first; w < first + size / WARP_LINES; w++)
            EACH_HALF(b) amaxes[a][b] = Max()(amaxes[a][b], of_warp[w][Tile::own_k(b) / RUN]);
    }
}

// Finds the amax of the block of each of the thread's runs. Returns whether the thread's values are finite.
DEVICE bool find_amaxes(uint32_t (&amaxes)[2][2], const Tile &tile, const OperandFormat &how) {
    bool all_finite = true;
    EACH_HALF(a) {
        EACH_HALF(b) amaxes[a][b] = run_amax(tile.runs[a][b], all_finite);
        if (how.block == TILE)
            amaxes[a][0] = amaxes[a][1] = among_lanes(Max()(amaxes[a][0], amaxes[a][1]), 1, RUNS_ACROSS);
        else
            EACH_HALF(b) amaxes[a][b] = among_lanes(amaxes[a][b], 1, how.block / RUN);
    }
    if (how.square) widen_to_squares(amaxes, how.block);
    return all_finite;
}

// All the tiles of one cast share these values.
struct Rounding {
    const OperandCast &op;
    float largest, tensor_scale;
    uint64_t key;
};

// Counts a run's fp8 codes of magnitude `least` or more. An addition carries into the top bit of each.
DEVICE uint32_t codes_from(const uint32_t (&words)[RUN / 4], uint32_t least) {
    uint32_t carries = 0;
    UNROLLED for (const uint32_t word : words) carries =
        carries >> 1 | (((word & 0x7F7F7F7Fu) + (0x80 - least) * 0x01010101u) & 0x80808080u);
    return (uint32_t)__popc(carries);
}

// Every step counts these casts, so counting must be cheap.
// While a block is within the format's range, nearly all its counts can be read from its codes.
DEVICE void count_codes(Counter &counter, const Run &run, const uint32_t (&words)[RUN / 4], float factor,
                        uint32_t amax, bool all_finite) {
    if (!all_finite || float_bits(float_from_bits(amax) * factor) > counter.limits.finite) {
        EACH_IN_RUN(i) counter.add(run.v[i], factor);
        return;
    }
    const uint32_t kept = codes_from(words, 1);
    uint32_t nonzero = RUN;
    if (kept < RUN) EACH_IN_RUN(i) nonzero -= run.v[i] == 0;
    counter.nonzero += nonzero;
    counter.flushed += nonzero - kept;
    counter.subnormal += kept - codes_from(words, counter.smallest_normal_code);
    counter.amax = Max()(counter.amax, amax);
}

DEVICE void decode_run(Run &run, Format format, const uint32_t (&words)[RUN / 4], float unit) {
    UNROLLED for (int i = 0; i < RUN; i += 2) {
        const auto pair = (__nv_fp8x2_storage_t)(words[i / 4] >> i % 4 * 8);
        const __half2_raw wide = format == FORMAT_E4M3 ? __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3)
                                                       : __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E5M2);
        run.v[i] = unit * decode_half(FORMAT_FP16, wide.x, 0);
        run.v[i + 1] = unit * decode_half(FORMAT_FP16, wide.y, 0);
    }
}

// Rounds the run in place, or with CODED stores its codes at `codes`. `amax` is that of the run's block.
template <bool CODED>
DEVICE void round_in_hardware(Run &run, uint8_t *codes, const Rounding &r, uint32_t amax, bool all_finite,
                              BlockScale scale, Counter &counter) {
    const Format format = r.op.how.format;
    const uint2 low = encode_fp8(format, run.pack(0), scale.factor),
                high = encode_fp8(format, run.pack(1), scale.factor);
    const uint32_t words[] = {low.x, low.y, high.x, high.y};
    if (counter.counts) count_codes(counter, run, words, scale.factor, amax, all_finite);
    if constexpr (CODED)
        store_128(codes, {low.x, low.y, high.x, high.y});
    else
        decode_run(run, format, words, scale.unit);
}

// Returns the bits of the rounded fp32 value, or with CODED its code.
// It is not inlined, because a kernel could not hold a copy of it for each of a tile's values.
template <bool CODED>
OUTLINED uint32_t round_scaled(Format format, bool stochastic, float scaled, uint32_t random) {
    OperandFormat how = {};
    how.format = format, how.stochastic = stochastic;
    const float code = operand_round(&how, scaled, {1, 1}, random);
    return CODED ? format_encode(format, code, true) : float_bits(code);
}

// Rounds a run in software, for any format and rounding mode.
// For stochastic rounding, its values are elements `at`, `at + step` and so on of the tensor.
template <bool CODED>
DEVICE void round_by_rule(Run &run, uint8_t *codes, const Rounding &r, BlockScale scale, Counter &counter,
                          uint32_t at, uint32_t step) {
    const OperandFormat &how = r.op.how;
    EACH_HALF(h) counter.add(run.pack(h), PACK, scale.factor);
    uint32_t bytes[RUN / 4] = {}, nibbles[RUN / 8] = {};
    EACH_IN_RUN(i) {
        const uint32_t code = round_scaled<CODED>(how.format, how.stochastic, run.v[i] * scale.factor,
                                                  random_word(r.key, at + i * step));
        if constexpr (CODED)
            bytes[i / 4] |= code << i % 4 * 8, nibbles[i / 8] |= code << i % 8 * 4;
        else
            run.v[i] = operand_stored_unit(&how, scale.unit, r.tensor_scale) * float_from_bits(code);
    }
    if constexpr (CODED) {
        if (how.format == FORMAT_E2M1)
            *(uint2 *)codes = {nibbles[0], nibbles[1]};
        else
            store_128(codes, {bytes[0], bytes[1], bytes[2], bytes[3]});
    }
}

// E2M1 has no code for NaN, so the block's scale carries it to the product. Such a block is one run.
DEVICE float unit_or_nan(float unit, const Run &run) {
    EACH_IN_RUN(i) if (magnitude_bits(run.v[i]) > F32_INFINITY) unit = run.v[i];
    return unit;
}

// The tile's lines lie along `axis`. Without CODED, only the sizes in `to` are used.
template <bool HARDWARE, bool CODED>
DEVICE void round_tile(Tile &tile, const Rounding &r, SummedAxis axis, const BlockCodes &to,
                       Counter &counter) {
    OperandFormat how = r.op.how;
    if (HARDWARE) { // These lines make the kind of scale a compile-time constant.
        how.scaling = SCALING_BLOCK;
        how.scale_rounding = how.scale_rounding == SCALE_ROUND_FLOOR ? SCALE_ROUND_FLOOR : SCALE_ROUND_UP;
    }
    uint32_t amaxes[2][2] = {};
    const bool all_finite = how.block && find_amaxes(amaxes, tile, how);
    EACH_HALF(a) EACH_HALF(b) {
        const int64_t line = tile.line(a), k = tile.k(b);
        if (line >= to.lines || k >= to.depth) continue;
        const bool is_padding = line >= (axis == SUM_OVER_COLS ? r.op.in.rows : r.op.in.cols);
        const BlockScale scale = how.scaling == SCALING_ROW && !is_padding
                                     ? BlockScale{r.op.scales[line], 1 / r.op.scales[line]}
                                     : operand_block_scale(&how, r.largest, amaxes[a][b], r.tensor_scale);
        uint8_t *codes = CODED ? to.data + code_offset(&to, line, k) : nullptr;
        if (CODED && (Tile::own_k(b) & (how.block - 1)) == 0) {
            const bool lacks_nan = !HARDWARE && how.format == FORMAT_E2M1;
            store_unit(&to, line, k, lacks_nan ? unit_or_nan(scale.unit, tile.runs[a][b]) : scale.unit);
        }
        if constexpr (HARDWARE) {
            round_in_hardware<CODED>(tile.runs[a][b], codes, r, amaxes[a][b], all_finite, scale, counter);
        } else {
            const int64_t cols = r.op.in.cols, at = axis == SUM_OVER_COLS ? line * cols + k : k * cols + line;
            round_by_rule<CODED>(tile.runs[a][b], codes, r, scale, counter, (uint32_t)at,
                                 axis == SUM_OVER_COLS ? 1 : (uint32_t)cols);
        }
    }
}

// HARDWARE is for fp8, rounded to nearest, under block scales that are powers of two.
template <bool HARDWARE, bool CODED>
KERNEL(BLOCK, HARDWARE ? 2 : 1)
cast_tiles(OperandCast op, float largest, BlockCodes to, BlockCodes along_rows, Amaxes amaxes) {
    const Rounding rounding = {op, largest,
                               !HARDWARE && op.out.scale ? choose_scale(op.out.scale, amaxes) : 1,
                               op.how.stochastic ? random_key(op.key, (uint64_t)*op.counter) : 0};
    constexpr bool MAY_DO_BOTH = HARDWARE && CODED;
    // These casts need no histogram: a trace has that of the earlier cast that produced their input.
    Counter counter({op.how.format, op.out.cast.counts}, NO_HISTOGRAM),
        rows_counter({op.how.format, MAY_DO_BOTH ? op.along_rows.cast.counts : nullptr}, NO_HISTOGRAM);
    for (unsigned index = blockIdx.x; index < tile_count(op.in); index += gridDim.x) {
        Tile tile(op.in, index);
        if (op.axis == SUM_OVER_ROWS) turn(tile, op);
        round_tile<HARDWARE, CODED>(tile, rounding, op.axis, to, counter);
        if (MAY_DO_BOTH && along_rows.data) {
            turn(tile, op);
            round_tile<HARDWARE, CODED>(tile, rounding, SUM_OVER_ROWS, along_rows, rows_counter);
        }
        if constexpr (!CODED) {
            if (op.axis == SUM_OVER_ROWS) tile.transpose();
            tile.store(op.out);
        }
    }
    counter.flush();
    rows_counter.flush();
}

void gpu_cast_operand(Backend *backend, const OperandCast *op) {
    Gpu *gpu = as_gpu(backend);
    const int64_t tiles = tile_count(op->in), read = tensor_bytes(&op->in);
    const Amaxes amaxes = amaxes_for(gpu, tiles);
    if (op->out.scale) launch(gpu, {"block amax", read}, measure_tiles, {dim3(amaxes.count)}, amaxes, *op);

    if (op->how.scaling == SCALING_ROW) {
        const int64_t lines = op->axis == SUM_OVER_COLS ? op->in.rows : op->in.cols,
                      bytes = lines * (int64_t)sizeof(float);
        gpu_zero(backend, op->scales, bytes);
        launch(gpu, {"row amax", read}, measure_lines, {dim3(amaxes.count)}, *op);
        launch(gpu, {"row scales", 2 * bytes}, choose_line_scales, grid_for(gpu, lines), *op,
               format_largest(op->how.format), lines);
    }

    const BlockCodes to = block_codes_of(gpu, &op->out, op->axis),
                     along_rows = block_codes_of(gpu, &op->along_rows, SUM_OVER_ROWS);
    const bool coded = to.mode != SCALES_ONE,
               hardware = format_bytes(op->how.format) == 1 && !op->how.stochastic &&
                          op->how.scaling == SCALING_BLOCK && op->how.scale_rounding != SCALE_ROUND_NONE;
    const int64_t written = (coded ? block_codes_bytes(&to) : tensor_bytes(&op->out)) +
                            (along_rows.data ? block_codes_bytes(&along_rows) : 0);
    // Each thread block ends by reducing its counts, so the grid has no more blocks than can run at once.
    const Grid grid = {dim3((unsigned)min_i64(tiles, 2 * gpu->multiprocessors))};
    launch(gpu, {coded ? "block cast" : "block cast to values", read + written},
           hardware ? (coded ? cast_tiles<true, true> : cast_tiles<true, false>)
                    : (coded ? cast_tiles<false, true> : cast_tiles<false, false>),
           grid, *op, format_largest(op->how.format), to, along_rows, amaxes);
}

int64_t gpu_block_code_bytes(const Backend *backend, const OperandFormat *how, int64_t lines, int64_t depth) {
    const ScaleMode mode = blas_scale_mode((const Gpu *)backend, how->format, how->block, how->square,
                                           how->scaling == SCALING_TWO_LEVEL);
    if (mode == SCALES_ONE || (mode == SCALES_MX && how->scale_rounding == SCALE_ROUND_NONE)) return 0;
    if ((double)lines * (double)depth > 0x1p56) return INT64_MAX;
    const BlockCodes codes = block_codes(nullptr, how->format, mode, lines, depth);
    return block_codes_bytes(&codes);
}

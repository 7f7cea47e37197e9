// Casts of whole tensors. A scaled one is cast, amax, counters and transposed copy in one pass.
#include "kernels/cuda/tensor_scale.cuh"

enum { TILE = 64, RUN = 16 }; // a thread's 16 fp8 codes are one 128-bit store

// Any cast without a scale.
KERNEL(BLOCK) plain_cast(Tensor out, Tensor in) {
    const int64_t count = in.rows * in.cols;
    const Format to = out.cast.format, from = in.cast.format;
    Counter counter(out.cast);
    for (int64_t at = grid_index() * PACK; at < count; at += grid_size() * PACK) {
        const int n = pack_length(at, count);
        Pack pack;
        if (format_bytes(from) == 1)
            EACH_IN_PACK(i) pack.v[i] = i < n ? format_load(from, in.data, at + i) : 0;
        else
            pack = load_pack(in, at, n);
        counter.add(pack, n);
        if (format_bytes(to) == 1) { // the hardware's fp8 cast always saturates, and this one must not
            EACH_IN_PACK(i)
            if (i < n) format_store_code(to, out.data, at + i, format_encode(to, pack.v[i], false));
        } else {
            store_pack(out.data, to, at, n, pack);
        }
    }
    counter.flush();
}

// Part of every step, so that the host decides nothing, but idle once the scale has a history.
KERNEL(BLOCK) measure_amax(Amaxes amaxes, Tensor in, const DelayedScale *scale) {
    if (delayed_scale_ready(scale)) return;
    const int64_t count = in.rows * in.cols;
    uint32_t amax = 0;
    for (int64_t at = grid_index() * PACK; at < count; at += grid_size() * PACK) {
        const Pack pack = load_pack(in, at, pack_length(at, count));
        EACH_IN_PACK(i) amax = Max()(amax, finite_magnitude(pack.v[i]));
    }
    store_amax(amaxes, amax);
}

// Saturating.
template <Format F> DEVICE uint32_t encode_four(const float *v, float scale) {
    const __nv_fp8_interpretation_t kind = F == FORMAT_E4M3 ? __NV_E4M3 : __NV_E5M2;
    return __nv_cvt_float2_to_fp8x2({v[0] * scale, v[1] * scale}, __NV_SATFINITE, kind) |
           (uint32_t)__nv_cvt_float2_to_fp8x2({v[2] * scale, v[3] * scale}, __NV_SATFINITE, kind) << 16;
}

DEVICE void store_run(uint8_t *to, int64_t n, const uint32_t (&words)[RUN / 4]) {
    if (n >= RUN && is_aligned(to, 16))
        *(uint4 *)to = {words[0], words[1], words[2], words[3]};
    else
        UNROLLED for (int i = 0; i < RUN; i++) if (i < n) to[i] = (uint8_t)(words[i / 4] >> i % 4 * 8);
}

// A block takes 64x64 tiles. A thread has a run of one row, and then a run of one column.
template <Format F> KERNEL(BLOCK, 3) scaled_cast(Tensor out, Tensor in, Amaxes amaxes) {
    __shared__ uint32_t tile[TILE][TILE / 4 + 1];
    const float scale = choose_scale(out.scale, amaxes);
    const int64_t across = ceil_div(in.cols, TILE), tiles = across * ceil_div(in.rows, TILE);
    const int line = (int)threadIdx.x / (TILE / RUN), run = (int)threadIdx.x % (TILE / RUN) * RUN;
    Counter counter(out.cast);
    for (int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
        const int64_t top = index / across * TILE, left = index % across * TILE;
        const int64_t at = (top + line) * in.cols + left + run;
        const int64_t n = top + line < in.rows ? in.cols - left - run : 0;
        const Pack packs[] = {load_pack(in, at, pack_length(0, n)),
                              load_pack(in, at + PACK, pack_length(PACK, n))};
        uint32_t words[RUN / 4];
        UNROLLED for (int i = 0; i < RUN / 4; i++) words[i] =
            encode_four<F>(packs[i / 2].v + i % 2 * 4, scale);
        counter.add(packs[0], PACK, scale);
        counter.add(packs[1], PACK, scale);
        store_run((uint8_t *)out.data + at, n, words);
        if (!out.transposed) continue;

        __syncthreads(); // the previous tile has been read
        UNROLLED for (int i = 0; i < RUN / 4; i++) tile[line][run / 4 + i] = words[i];
        __syncthreads();
        uint32_t column[RUN / 4] = {};
        UNROLLED for (int i = 0; i < RUN; i++) {
            column[i / 4] |= (tile[run + i][line / 4] >> line % 4 * 8 & 0xFF) << i % 4 * 8;
        }
        const int64_t stride = padded_depth(in.rows);
        if (left + line < in.cols)
            store_run((uint8_t *)out.transposed + (left + line) * stride + top + run, stride - top - run,
                      column);
    }
    counter.flush();
}

// A scaled cast to a format that the hardware cannot saturate to.
KERNEL(BLOCK) scaled_cast_in_software(Tensor out, Tensor in, Amaxes amaxes) {
    const float scale = choose_scale(out.scale, amaxes);
    Counter counter(out.cast);
    for (int64_t at = grid_index(); at < in.rows * in.cols; at += grid_size()) {
        const float value = load_value(in.data, in.cast.format, at);
        if (counter.counts) counter.add(value, scale);
        format_store_code(out.cast.format, out.data, at, format_encode(out.cast.format, value * scale, true));
    }
    counter.flush();
}

void gpu_quantize(Backend *backend, const Tensor *out, const Tensor *in) {
    Gpu *gpu = as_gpu(backend);
    const int64_t count = in->rows * in->cols;
    if (!out->scale) return LAUNCH(gpu, plain_cast, grid_for(gpu, count, BLOCK * PACK), *out, *in);

    const Amaxes amaxes = amaxes_for(gpu, ceil_div(count, BLOCK * PACK));
    LAUNCH(gpu, measure_amax, {dim3(amaxes.count)}, amaxes, *in, out->scale);
    const Format f = out->cast.format;
    // Each block ends with a reduction of its counts, so it should have several tiles.
    const Grid grid =
        grid_for(gpu, ceil_div(in->rows, TILE) * ceil_div(in->cols, TILE), count > 1 << 22 ? 4 : 1);
    LAUNCH(gpu,
           f == FORMAT_E4M3   ? scaled_cast<FORMAT_E4M3>
           : f == FORMAT_E5M2 ? scaled_cast<FORMAT_E5M2>
                              : scaled_cast_in_software,
           grid, *out, *in, amaxes);
}

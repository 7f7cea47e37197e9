// A pack is eight neighbouring values of a tensor in any format. Kernels load, round, count and store packs.
// A whole pack at an aligned address moves in 128-bit accesses, and any other moves element by element.
#pragma once

#include "kernels/cuda/grid.cuh"

enum { PACK = 8 };
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
#define EACH_IN_PACK(i) EACH(i, PACK)

struct alignas(16) Pack {
    float v[PACK];
};

DEVICE Pack operator*(Pack a, const Pack &b) {
    EACH_IN_PACK(i) a.v[i] *= b.v[i];
    return a;
}

DEVICE Pack operator*(Pack a, float factor) {
    EACH_IN_PACK(i) a.v[i] *= factor;
    return a;
}

DEVICE float sum_of(const Pack &x) {
    return (x.v[0] + x.v[1] + (x.v[2] + x.v[3])) + (x.v[4] + x.v[5] + (x.v[6] + x.v[7]));
}

// Returns how many values of the pack that starts at `at` lie before `end`, which may be none.
DEVICE int pack_length(int64_t at, int64_t end) { return (int)max_i64(0, min_i64(PACK, end - at)); }

DEVICE bool is_aligned(const void *pointer, int bytes) { return (uintptr_t)pointer % bytes == 0; }

// Returns two 16-bit codes in one word, the first in its low half.
DEVICE uint32_t encode_pair(Format f, float first, float second) {
    uint32_t pair;
    if (f == FORMAT_FP16) {
        const __half2_raw raw = __floats2half2_rn(first, second);
        memcpy(&pair, &raw, sizeof pair);
    } else {
        const __nv_bfloat162_raw raw = __floats2bfloat162_rn(first, second);
        memcpy(&pair, &raw, sizeof pair);
    }
    return pair;
}

DEVICE float decode_half(Format f, uint32_t pair, int half) {
    if (f == FORMAT_BF16) return float_from_bits(half ? pair & 0xFFFF0000u : pair << 16);
    __half_raw raw;
    raw.x = (uint16_t)(pair >> 16 * half);
    return __half2float(raw);
}

// This rounding is rare, so it is not inlined into every kernel.
OUTLINED float round_in_software(Format f, float value) { return format_round(f, value, false); }

// The functions that round, load and store below take any format except the 8-bit E4M3 and E5M2.
DEVICE bool is_16_bit(Format f) { return f == FORMAT_FP16 || f == FORMAT_BF16; }

DEVICE float round_to(Format f, float value) {
    if (f == FORMAT_FP32) return value;
    return is_16_bit(f) ? decode_half(f, encode_pair(f, value, 0), 0) : round_in_software(f, value);
}

DEVICE float load_value(const void *array, Format f, int64_t at) {
    return is_16_bit(f) ? decode_half(f, ((const uint16_t *)array)[at], 0) : ((const float *)array)[at];
}

DEVICE void store_value(void *array, Format f, int64_t at, float value) {
    if (is_16_bit(f))
        ((uint16_t *)array)[at] = (uint16_t)encode_pair(f, value, 0);
    else
        ((float *)array)[at] = round_to(f, value);
}

DEVICE Pack decode_pack(Format f, uint4 codes) {
    const uint32_t pairs[] = {codes.x, codes.y, codes.z, codes.w};
    Pack pack;
    if (f == FORMAT_FP16)
        EACH_IN_PACK(i) pack.v[i] = decode_half(FORMAT_FP16, pairs[i / 2], i % 2);
    else
        EACH_IN_PACK(i) pack.v[i] = decode_half(FORMAT_BF16, pairs[i / 2], i % 2);
    return pack;
}

DEVICE uint4 encode_pack(Format f, const Pack &p) {
    const auto encode = [&p](Format known) -> uint4 {
        return {encode_pair(known, p.v[0], p.v[1]), encode_pair(known, p.v[2], p.v[3]),
                encode_pair(known, p.v[4], p.v[5]), encode_pair(known, p.v[6], p.v[7])};
    };
    return f == FORMAT_FP16 ? encode(FORMAT_FP16) : encode(FORMAT_BF16);
}

DEVICE Pack round_pack(Format f, Pack p) {
    if (is_16_bit(f)) return decode_pack(f, encode_pack(f, p));
    if (f != FORMAT_FP32) EACH_IN_PACK(i) p.v[i] = round_in_software(f, p.v[i]);
    return p;
}

// Returns the E4M3 or E5M2 codes of the pack times the scale. The hardware's cast saturates.
DEVICE uint2 encode_fp8(Format f, const Pack &p, float scale) {
    const auto encode = [&](__nv_fp8_interpretation_t kind) -> uint2 {
        uint32_t pairs[PACK / 2];
        UNROLLED for (int i = 0; i < PACK / 2; i++) pairs[i] =
            __nv_cvt_float2_to_fp8x2({p.v[2 * i] * scale, p.v[2 * i + 1] * scale}, __NV_SATFINITE, kind);
        return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    };
    return f == FORMAT_E4M3 ? encode(__NV_E4M3) : encode(__NV_E5M2);
}

// These two functions move a whole pack at an aligned address.
// They have no branch if the format is a constant, so several loads can be in flight at once.
DEVICE Pack load_whole_pack(const void *from, Format f) {
    if (is_16_bit(f)) return decode_pack(f, *(const uint4 *)from);
    const float4 a = ((const float4 *)from)[0], b = ((const float4 *)from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void store_whole_pack(void *to, Format f, Pack p) {
    if (is_16_bit(f)) return store_128(to, encode_pack(f, p));
    p = round_pack(f, p);
    EACH(half, 2) {
        const float *v = p.v + 4 * half;
        store_128((float *)to + 4 * half,
                  {float_bits(v[0]), float_bits(v[1]), float_bits(v[2]), float_bits(v[3])});
    }
}

DEVICE int stored_bytes(Format f) { return is_16_bit(f) ? 2 : 4; }

// Elements past the first `n` are 0.
DEVICE Pack load_pack(const void *array, Format f, int64_t at, int n) {
    const char *from = (const char *)array + at * stored_bytes(f);
    if (n == PACK && is_aligned(from, 16)) return load_whole_pack(from, f);
    if (!is_16_bit(f)) {
        Pack pack;
        EACH_IN_PACK(i) pack.v[i] = i < n ? ((const float *)from)[i] : 0;
        return pack;
    }
    uint32_t pairs[PACK / 2] = {};
    EACH_IN_PACK(i) pairs[i / 2] |= i < n ? (uint32_t)((const uint16_t *)from)[i] << i % 2 * 16 : 0;
    return decode_pack(f, {pairs[0], pairs[1], pairs[2], pairs[3]});
}

DEVICE void store_pack(void *array, Format f, int64_t at, int n, Pack p) {
    char *to = (char *)array + at * stored_bytes(f);
    if (n == PACK && is_aligned(to, 16)) return store_whole_pack(to, f, p);
    if (!is_16_bit(f)) {
        p = round_pack(f, p);
        EACH_IN_PACK(i) if (i < n)((float *)to)[i] = p.v[i];
        return;
    }
    const uint4 codes = encode_pack(f, p);
    const uint32_t pairs[] = {codes.x, codes.y, codes.z, codes.w};
    EACH_IN_PACK(i) if (i < n)((uint16_t *)to)[i] = (uint16_t)(pairs[i / 2] >> i % 2 * 16);
}

DEVICE Pack load_pack(const float *array, int64_t at, int n) { return load_pack(array, FORMAT_FP32, at, n); }
DEVICE Pack load_pack(const Tensor &t, int64_t at, int n) { return load_pack(t.data, t.cast.format, at, n); }
DEVICE void store_pack(float *array, int64_t at, int n, const Pack &p) {
    store_pack(array, FORMAT_FP32, at, n, p);
}

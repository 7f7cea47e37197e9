// Eight neighbouring values of a tensor in any format: the unit that kernels load, round, count and store.
// A whole pack at an aligned address moves in 128-bit accesses, and any other element by element.
#pragma once

#include "kernels/cuda/grid.cuh"

enum { PACK = 8 };
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument
#define EACH_IN_PACK(i) UNROLLED for (int i = 0; i < PACK; i++)

struct Pack {
    float v[PACK];
};

// How many of the pack that starts at `at` lie before `end`. It may be 0.
DEVICE int pack_length(int64_t at, int64_t end) { return (int)max_i64(0, min_i64(PACK, end - at)); }

DEVICE bool is_aligned(const void *pointer, int bytes) { return (uintptr_t)pointer % bytes == 0; }

// Two 16-bit codes in a word, the first in its low half.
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

// Rare enough that the kernels should not each carry copies of it.
OUTLINED float round_in_software(Format f, float value) { return format_round(f, value, false); }

// For any format but the packed 8-bit ones, as are the functions below.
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

// The E4M3 or E5M2 codes of the pack times the scale. The hardware's cast saturates.
DEVICE uint2 encode_fp8(Format f, const Pack &p, float scale) {
    const auto encode = [&](__nv_fp8_interpretation_t kind) -> uint2 {
        uint32_t pairs[PACK / 2];
        UNROLLED for (int i = 0; i < PACK / 2; i++) pairs[i] =
            __nv_cvt_float2_to_fp8x2({p.v[2 * i] * scale, p.v[2 * i + 1] * scale}, __NV_SATFINITE, kind);
        return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    };
    return f == FORMAT_E4M3 ? encode(__NV_E4M3) : encode(__NV_E5M2);
}

// Elements past the first `n` are 0. With WHOLE the caller knows that the pack is aligned, and whole or
// empty. That leaves no branch, so several such loads can be in flight at once.
template <bool WHOLE = false> DEVICE Pack load_pack(const void *array, Format f, int64_t at, int n) {
    if (!is_16_bit(f)) {
        const float *from = (const float *)array + at;
        if (WHOLE || (n == PACK && is_aligned(from, 16))) {
            float4 a = {}, b = {};
            if (n) a = ((const float4 *)from)[0], b = ((const float4 *)from)[1];
            return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        }
        Pack pack;
        EACH_IN_PACK(i) pack.v[i] = i < n ? from[i] : 0;
        return pack;
    }
    const uint16_t *from = (const uint16_t *)array + at;
    uint4 codes = {};
    if (WHOLE || (n == PACK && is_aligned(from, 16))) {
        if (n) codes = *(const uint4 *)from;
    } else {
        uint32_t pairs[PACK / 2] = {};
        EACH_IN_PACK(i) pairs[i / 2] |= i < n ? (uint32_t)from[i] << i % 2 * 16 : 0;
        codes = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    return decode_pack(f, codes);
}

DEVICE uint4 bits_of_four(const float *v) {
    return {float_bits(v[0]), float_bits(v[1]), float_bits(v[2]), float_bits(v[3])};
}

template <bool WHOLE = false> DEVICE void store_pack(void *array, Format f, int64_t at, int n, Pack p) {
    if (!is_16_bit(f)) {
        p = round_pack(f, p);
        float *to = (float *)array + at;
        if (WHOLE ? n != 0 : n == PACK && is_aligned(to, 16))
            store_128(to, bits_of_four(p.v)), store_128(to + 4, bits_of_four(p.v + 4));
        else if (!WHOLE)
            EACH_IN_PACK(i) if (i < n) to[i] = p.v[i];
        return;
    }
    uint16_t *to = (uint16_t *)array + at;
    const uint4 codes = encode_pack(f, p);
    const uint32_t pairs[] = {codes.x, codes.y, codes.z, codes.w};
    if (WHOLE ? n != 0 : n == PACK && is_aligned(to, 16))
        store_128(to, codes);
    else if (!WHOLE)
        EACH_IN_PACK(i) if (i < n) to[i] = (uint16_t)(pairs[i / 2] >> i % 2 * 16);
}

DEVICE Pack load_pack(const float *array, int64_t at, int n) { return load_pack(array, FORMAT_FP32, at, n); }
DEVICE Pack load_pack(const Tensor &t, int64_t at, int n) { return load_pack(t.data, t.cast.format, at, n); }
DEVICE void store_pack(float *array, int64_t at, int n, const Pack &p) {
    store_pack(array, FORMAT_FP32, at, n, p);
}

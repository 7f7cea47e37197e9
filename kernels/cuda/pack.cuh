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

// Elements past the first `n` are 0.
DEVICE Pack load_pack(const void *array, Format f, int64_t at, int n) {
    if (!is_16_bit(f)) {
        const float *from = (const float *)array + at;
        if (n == PACK && is_aligned(from, 16)) {
            const float4 a = ((const float4 *)from)[0], b = ((const float4 *)from)[1];
            return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        }
        Pack pack;
        EACH_IN_PACK(i) pack.v[i] = i < n ? from[i] : 0;
        return pack;
    }
    const uint16_t *from = (const uint16_t *)array + at;
    uint32_t pairs[PACK / 2] = {};
    if (n == PACK && is_aligned(from, 16)) {
        const uint4 a = *(const uint4 *)from;
        pairs[0] = a.x, pairs[1] = a.y, pairs[2] = a.z, pairs[3] = a.w;
    } else {
        EACH_IN_PACK(i) pairs[i / 2] |= i < n ? (uint32_t)from[i] << i % 2 * 16 : 0;
    }
    Pack pack;
    if (f == FORMAT_FP16)
        EACH_IN_PACK(i) pack.v[i] = decode_half(FORMAT_FP16, pairs[i / 2], i % 2);
    else
        EACH_IN_PACK(i) pack.v[i] = decode_half(FORMAT_BF16, pairs[i / 2], i % 2);
    return pack;
}

DEVICE void store_pack(void *array, Format f, int64_t at, int n, Pack p) {
    if (!is_16_bit(f)) {
        if (f != FORMAT_FP32) EACH_IN_PACK(i) p.v[i] = round_in_software(f, p.v[i]);
        float *to = (float *)array + at;
        if (n == PACK && is_aligned(to, 16)) {
            ((float4 *)to)[0] = {p.v[0], p.v[1], p.v[2], p.v[3]};
            ((float4 *)to)[1] = {p.v[4], p.v[5], p.v[6], p.v[7]};
        } else {
            EACH_IN_PACK(i) if (i < n) to[i] = p.v[i];
        }
        return;
    }
    uint16_t *to = (uint16_t *)array + at;
    uint32_t pairs[PACK / 2];
    if (f == FORMAT_FP16)
        UNROLLED for (int i = 0; i < PACK / 2; i++) pairs[i] =
            encode_pair(FORMAT_FP16, p.v[2 * i], p.v[2 * i + 1]);
    else
        UNROLLED for (int i = 0; i < PACK / 2; i++) pairs[i] =
            encode_pair(FORMAT_BF16, p.v[2 * i], p.v[2 * i + 1]);
    if (n == PACK && is_aligned(to, 16))
        *(uint4 *)to = {pairs[0], pairs[1], pairs[2], pairs[3]};
    else
        EACH_IN_PACK(i) if (i < n) to[i] = (uint16_t)(pairs[i / 2] >> i % 2 * 16);
}

DEVICE Pack load_pack(const float *array, int64_t at, int n) { return load_pack(array, FORMAT_FP32, at, n); }
DEVICE Pack load_pack(const Tensor &t, int64_t at, int n) { return load_pack(t.data, t.cast.format, at, n); }
DEVICE void store_pack(float *array, int64_t at, int n, const Pack &p) {
    store_pack(array, FORMAT_FP32, at, n, p);
}

// A thread's share of a cast's counts: numerics/counts.h, in 32 bits and without branches.
struct Counter {
    CastCounts *counts;
    CastLimits limits = {};
    bool traced = false;
    uint32_t nonzero = 0, flushed = 0, subnormal = 0, overflowed = 0, nonfinite = 0, amax = 0;

    MEMBER explicit Counter(Cast cast) : counts(cast.format == FORMAT_FP32 ? nullptr : cast.counts) {
        if (counts) limits = cast_limits(cast.format);
        traced = counts && counts->histogram;
    }

    // The caller checks `counts`, outside its loop.
    MEMBER void add(float value, float scale = 1) {
        const uint32_t input = magnitude_bits(value), scaled = magnitude_bits(value * scale);
        const bool finite = input < F32_INFINITY;
        nonzero += input != 0;
        nonfinite += !finite;
        flushed += input != 0 && scaled <= limits.zero;
        subnormal += scaled > limits.zero && scaled <= limits.subnormal;
        overflowed += finite && scaled > limits.finite;
        amax = finite && input > amax ? input : amax;
        if (traced && binade_takes(input)) {
            Binade *binade = counts->histogram + binade_of(input);
            atomicAdd((unsigned long long *)&binade->count, 1ull);
            atomicAdd((unsigned long long *)&binade->squares, (unsigned long long)binade_square(input));
        }
    }

    MEMBER void add(const Pack &pack, int n, float scale = 1) {
        if (counts) EACH_IN_PACK(i) add(i < n ? pack.v[i] : 0, scale);
    }

    // All THREADS of the block call it. Integer atomics give the same totals in any order.
    template <int THREADS = BLOCK> MEMBER void flush() {
        if (!counts) return;
        const uint32_t mine[] = {nonzero, flushed, subnormal, overflowed, nonfinite};
        uint64_t *totals[] = {&counts->nonzero, &counts->flushed, &counts->subnormal, &counts->overflowed,
                              &counts->nonfinite};
        UNROLLED for (int i = 0; i < 5; i++) {
            const uint32_t sum = reduce<THREADS>(mine[i], Sum());
            if (threadIdx.x == 0 && sum) atomicAdd((unsigned long long *)totals[i], (unsigned long long)sum);
        }
        const uint32_t largest = reduce<THREADS>(amax, Max());
        if (threadIdx.x == 0) atomicMax(&counts->amax_bits, largest);
    }
};

// Rounds by the tensor's own cast.
DEVICE void store_pack(const Tensor &t, int64_t at, int n, const Pack &p, Counter &counter) {
    counter.add(p, n);
    store_pack(t.data, t.cast.format, at, n, p);
}

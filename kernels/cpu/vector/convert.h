// These functions convert one vector between fp32 and a format.
// `f` must be a compile-time constant, so that all but a few instructions fold away.
#pragma once

#include "kernels/cpu/vector/simd.h"
#include "kernels/numerics/format.h"
#include "kernels/numerics/random.h"

// Calls `function(format, ...)` with the format as a constant. A format stored as fp32 becomes FORMAT_FP32.
#define WITH_FORMAT(format, function, ...)                                                                   \
    switch (format) {                                                                                        \
    default: function(FORMAT_FP32, __VA_ARGS__); break;                                                      \
    case FORMAT_FP16: function(FORMAT_FP16, __VA_ARGS__); break;                                             \
    case FORMAT_BF16: function(FORMAT_BF16, __VA_ARGS__); break;                                             \
    case FORMAT_E4M3: function(FORMAT_E4M3, __VA_ARGS__); break;                                             \
    case FORMAT_E5M2: function(FORMAT_E5M2, __VA_ARGS__); break;                                             \
    }

// Does what `vencode` does, for x >= 0 and fewer than 8 exponent bits.
INLINE vuint vencode_magnitude(const Format f, vfloat x) {
    // Adding a power of two whose fp32 ULP is the format's ULP at x makes the processor do the rounding.
    // The low bits of the sum are then the significand.
    const int dropped = F32_MANTISSA_BITS - format_mantissa_bits(f);
    const uint32_t min_normal = format_min_normal_bits(f);
    const vuint power_of_two =
        (vuint)vmax_int((vint)x & (int32_t)F32_INFINITY, vsplat_int((int32_t)min_normal));
    const vuint shifter = power_of_two + ((uint32_t)dropped << F32_MANTISSA_BITS);
    return (vuint)(x + (vfloat)shifter) - shifter + ((power_of_two - min_normal) >> dropped);
}

// Returns each lane's code. x must be finite, and must not round past the format's range.
INLINE vuint vencode(const Format f, vfloat x) {
    const int dropped = F32_MANTISSA_BITS - format_mantissa_bits(f);
    const vuint bits = (vuint)x;
    if (format_exponent_bits(f) == 8)
        return (bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
    return vencode_magnitude(f, (vfloat)vmagnitude(x)) + (bits >> 31 << (format_bits(f) - 1));
}

// Returns each lane's value. It takes any code, infinities and NaNs included.
INLINE vfloat vdecode(const Format f, vuint code) {
    const int shift = F32_MANTISSA_BITS - format_mantissa_bits(f);
    if (format_exponent_bits(f) == 8) return (vfloat)(code << shift);
#ifdef HARDWARE_FP16
    if (format_exponent_bits(f) == 5) return vfrom_fp16(vpack16(code << (16 - format_bits(f))));
#endif
    const int32_t min_normal = (int32_t)format_min_normal_bits(f), largest = (int32_t)format_largest_code(f);
    const vint magnitude = (vint)(code & format_nan_code(f));
    // Read as a normal number, a subnormal code gives (value + smallest normal) / 2.
    const vfloat as_normal = (vfloat)((magnitude << shift) + (min_normal - (1 << F32_MANTISSA_BITS)));
    vint bits = (vint)vmin(as_normal, vfma(as_normal, vsplat(2), -(vfloat)vsplat_int(min_normal)));
    // Filling the exponent makes infinity of an empty mantissa, and NaN of any other.
    bits |= (magnitude > largest) & (int32_t)F32_INFINITY;
    return (vfloat)((vuint)bits | code >> (format_bits(f) - 1) << 31);
}

// E5M2 is the high byte of fp16. E4M3 has one exponent bit less, and fits fp16 once divided by this.
#define E4M3_OVER_FP16 0x1p8f

INLINE vfloat vdecode_bytes(const Format f, vcode8 codes) {
#ifdef HARDWARE_FP16
    if (f == FORMAT_E5M2) return vfrom_fp16(vto_high_bytes(codes));
    // The shift copies the sign into the top bit of the exponent. Only a NaN's carry flips that bit, so the
    // two cancel in every other code.
    const vcode16 shifted = (vcode16)((vsigned16)vto_high_bytes(codes) >> 1);
    return vfrom_fp16(shifted ^ ((shifted + 0x80) & 0x4000)) * E4M3_OVER_FP16;
#else
    return vdecode(f, vexpand8(codes));
#endif
}

// Loads n <= LANES elements; the other lanes are 0.
INLINE vfloat vload_as(const Format f, const void *from, const int64_t n) {
    if (f == FORMAT_FP32) return vload_first(from, n);
    if (format_bytes(f) == 1) {
        vcode8 codes = {0};
        memcpy(&codes, from, (size_t)n);
        return vdecode_bytes(f, codes);
    }
    vcode16 codes = {0};
    memcpy(&codes, from, (size_t)n * 2);
#ifdef HARDWARE_FP16
    if (f == FORMAT_FP16) return vfrom_fp16(codes);
#endif
    return vdecode(f, vexpand16(codes));
}

// The code fills both halves of each lane, which takes only a load.
INLINE vfloat vsplat_bf16(uint16_t code) {
    typedef uint16_t vhalves __attribute__((vector_size(sizeof(vfloat))));
    return (vfloat)((vuint)(code + (vhalves){0}) << 16);
}

INLINE vfloat vload_int8(const void *from, const int64_t n) {
    vcode8 codes = {0};
    memcpy(&codes, from, (size_t)n);
    return __builtin_convertvector(vexpand8_signed(codes), vfloat);
}

INLINE void vstore_bytes(void *to, vcode8 codes, const int64_t n) {
    if (n == LANES)
        memcpy(to, &codes, sizeof codes);
    else
        STORE_LANES((uint8_t *)to, codes, n);
}

// Stores the first n <= LANES lanes. Here and in `vround`, x must be finite and in range, as for `vencode`.
INLINE void vstore_as(const Format f, void *to, vfloat x, const int64_t n) {
    if (format_bytes(f) == 1) {
        vstore_bytes(to, vpack8(vencode(f, x)), n);
        return;
    }
    vcode16 codes = vpack16(vencode(f, x));
#ifdef HARDWARE_FP16
    if (f == FORMAT_FP16) codes = vto_fp16(x);
#endif
    if (n == LANES)
        memcpy(to, &codes, sizeof codes);
    else
        STORE_LANES((uint16_t *)to, codes, n);
}

// Does the same, and also takes fp32. In an 8-bit format, x must already be exact, which makes it faster.
INLINE void vstore_exact(const Format f, void *to, vfloat x, const int64_t n) {
#ifdef HARDWARE_FP16
    if (format_bytes(f) == 1) {
        const vcode16 half = vto_fp16(f == FORMAT_E4M3 ? x * (1 / E4M3_OVER_FP16) : x);
        vstore_bytes(to, vfrom_high_bytes(f == FORMAT_E4M3 ? half + (half & 0x7FFF) : half), n);
        return;
    }
#endif
    if (f == FORMAT_FP32)
        vstore_first(to, x, n);
    else
        vstore_as(f, to, x, n);
}

INLINE vfloat vround(const Format f, vfloat x) {
#ifdef HARDWARE_FP16
    if (f == FORMAT_FP16) return vfrom_fp16(vto_fp16(x));
#endif
    return vdecode(f, vencode(f, x));
}

// The next three functions take any format, constant or not. x must be from 0 to the format's largest value.
// This one returns the bits of the largest power of two up to x, but at least those of the smallest normal.
INLINE vuint vpower_of_two(Format f, vfloat x) {
    return (vuint)vmax_int((vint)x & (int32_t)F32_INFINITY, vsplat_int((int32_t)format_min_normal_bits(f)));
}

INLINE vfloat vround_magnitude(Format f, vfloat x) {
    const uint32_t dropped = F32_MANTISSA_BITS - (uint32_t)format_mantissa_bits(f),
                   rest = (1u << dropped) - 1;
    if (format_exponent_bits(f) == 8)
        return (vfloat)(((vuint)x + (rest >> 1) + ((vuint)x >> dropped & 1 & rest)) & ~rest);
    const vfloat shifter = (vfloat)(vpower_of_two(f, x) + (dropped << F32_MANTISSA_BITS));
    const vfloat rounded = (x + shifter) - shifter;
    return dropped ? rounded : vselect(x < shifter, rounded, x); // with all 23 bits, only subnormals round
}

INLINE vfloat vround_magnitude_at_random(Format f, vfloat x, vuint random) {
    const uint32_t mantissa = (uint32_t)format_mantissa_bits(f),
                   rest = (1u << (F32_MANTISSA_BITS - mantissa)) - 1;
    if (format_exponent_bits(f) == 8) return (vfloat)(((vuint)x + (random & rest)) & ~rest);
    const vuint ulp = vpower_of_two(f, x) - (mantissa << F32_MANTISSA_BITS);
    const vfloat ulps = x * (vfloat)((2u * F32_BIAS << F32_MANTISSA_BITS) - ulp);
    const vint whole = __builtin_convertvector(ulps, vint);
    const vint up = ulps - __builtin_convertvector(whole, vfloat) >
                    __builtin_convertvector((vint)(random >> 8), vfloat) * 0x1p-24f;
    return __builtin_convertvector(whole - up, vfloat) * (vfloat)ulp;
}

// Returns the `random_word` of index `first` and of the indices after it.
INLINE vuint vrandom_words(uint64_t key, uint32_t first) {
    vuint x = (vuint)vlane_numbers() + first;
    RANDOM_WORD_MIX(x, key);
    return x;
}

// These are the floating-point formats, and the scalar rounding against which every faster cast is tested.
// A code is the bit pattern of a value in one of the formats.
//
//   fp16  s eeeee mmmmmmmmmm     e4m3  s eeee mmm   (OCP: no infinity, one NaN per sign, largest 448)
//   bf16  s eeeeeeee mmmmmmm     e5m2  s eeeee mm
#pragma once

#include "kernels/numerics/scalar.h"

typedef enum {
    SPECIALS_IEEE,     // the top exponent holds infinity and the NaNs
    SPECIALS_NAN_ONLY, // only the all-ones magnitude is special, and it is NaN
    SPECIALS_NONE,     // every code is a number, so casts saturate
} Specials;

// A Format encodes its own field widths, so its limits fold to constants wherever the format is a constant.
#define FORMAT_OF(exponent_bits, mantissa_bits, specials)                                                    \
    ((specials) << 16 | (exponent_bits) << 8 | (mantissa_bits))

typedef enum {
    FORMAT_FP32 = FORMAT_OF(8, 23, SPECIALS_IEEE),
    FORMAT_TF32 = FORMAT_OF(8, 10, SPECIALS_IEEE),
    FORMAT_FP16 = FORMAT_OF(5, 10, SPECIALS_IEEE),
    FORMAT_BF16 = FORMAT_OF(8, 7, SPECIALS_IEEE),
    FORMAT_E4M3 = FORMAT_OF(4, 3, SPECIALS_NAN_ONLY),
    FORMAT_E5M2 = FORMAT_OF(5, 2, SPECIALS_IEEE),
    FORMAT_E3M2 = FORMAT_OF(3, 2, SPECIALS_NONE),
    FORMAT_E2M3 = FORMAT_OF(2, 3, SPECIALS_NONE),
    FORMAT_E2M1 = FORMAT_OF(2, 1, SPECIALS_NONE),
    FORMAT_INT8 = FORMAT_OF(1, 6, SPECIALS_NONE), // With its own bias, this is the integers up to 127.
    // `format_in_fp32` sets this flag. Any FORMAT_OF(2 to 8, 1 to 23, SPECIALS_IEEE) is a valid Format too.
    FORMAT_IN_FP32_FLAG = 1 << 18,
    FORMAT_SHIFT_BITS = 31 << 19, // `format_for_fractions` sets these.
} Format;

// Tensors of these four formats hold codes. A tensor of any other format holds its rounded values as fp32.
NUMERIC bool format_is_packed(Format f) {
    return f == FORMAT_FP16 || f == FORMAT_BF16 || f == FORMAT_E4M3 || f == FORMAT_E5M2;
}
// Returns a format that rounds as `f` does, but whose tensors hold fp32.
NUMERIC Format format_in_fp32(Format f) { return (Format)((int)f | FORMAT_IN_FP32_FLAG); }

NUMERIC int format_mantissa_bits(Format f) { return (int)f & 0xFF; }
NUMERIC int format_exponent_bits(Format f) { return (int)f >> 8 & 0xFF; }
NUMERIC Specials format_specials(Format f) { return (Specials)((int)f >> 16 & 3); }
NUMERIC bool format_has_infinity(Format f) { return format_specials(f) == SPECIALS_IEEE; }
NUMERIC int format_bits(Format f) { return 1 + format_exponent_bits(f) + format_mantissa_bits(f); }
NUMERIC int64_t format_bytes(Format f) { return format_is_packed(f) ? format_bits(f) / 8 : 4; }
// A shifted format has the values of the plain one, divided by 2^shift.
NUMERIC int format_shift(Format f) { return ((int)f & FORMAT_SHIFT_BITS) >> 19; }
NUMERIC bool format_is_integer(Format f) { return format_exponent_bits(f) == 1; }
NUMERIC int format_bias(Format f) {
    return (format_is_integer(f) ? 1 - format_mantissa_bits(f) : (1 << (format_exponent_bits(f) - 1)) - 1) +
           format_shift(f);
}

// Returns the NaN that every cast produces: all ones with no sign, as NVIDIA's casts give.
// In a format without NaN, that code is the largest value. It also serves as the mask of a code's magnitude.
NUMERIC uint32_t format_nan_code(Format f) { return (1u << (format_bits(f) - 1)) - 1; }

// Returns the code of the largest finite value. The next code is infinity, or NaN in a format without one.
NUMERIC uint32_t format_largest_code(Format f) {
    return format_nan_code(f) -
           (format_has_infinity(f) ? 1u << format_mantissa_bits(f) : format_specials(f) == SPECIALS_NAN_ONLY);
}

// Returns the fp32 bits of the smallest normal value.
NUMERIC uint32_t format_min_normal_bits(Format f) {
    return (uint32_t)(F32_BIAS - format_bias(f) + 1) << F32_MANTISSA_BITS;
}

// Returns the exact value of a code.
NUMERIC float format_decode(Format f, uint32_t code) {
    const int shift = F32_MANTISSA_BITS - format_mantissa_bits(f);
    const uint32_t magnitude = code & format_nan_code(f);
    const uint32_t sign = code >> (format_bits(f) - 1) << 31;
    if (magnitude > format_largest_code(f)) {
        const bool infinite = format_has_infinity(f) && magnitude == format_largest_code(f) + 1;
        return float_from_bits(sign | (infinite ? F32_INFINITY : F32_MAGNITUDE));
    }
    const uint32_t min_normal = format_min_normal_bits(f);
    if (magnitude >> format_mantissa_bits(f) == 0) { // 0.m = 1.m - 1, in units of the smallest normal
        const float value = float_from_bits(min_normal + (magnitude << shift)) - float_from_bits(min_normal);
        return float_from_bits(sign | float_bits(value));
    }
    return float_from_bits(sign | (min_normal + (magnitude << shift) - (1u << F32_MANTISSA_BITS)));
}

NUMERIC float format_largest(Format f) { return format_decode(f, format_largest_code(f)); }

// Returns `f` under the fixed scale that takes 1 to its largest power of two, as FlashAttention-3 scales the
// probabilities. `f` has at most 5 exponent bits.
NUMERIC Format format_for_fractions(Format f) {
    const int shift = (int)(float_bits(format_largest(f)) >> F32_MANTISSA_BITS) - F32_BIAS;
    return (Format)((int)f | shift << 19);
}

// Returns the code nearest to the bits of a finite or infinite fp32 magnitude, with ties to even, as if the
// format's exponent had no upper limit.
NUMERIC uint32_t format_nearest_code(Format f, uint32_t magnitude) {
    const uint32_t implicit_one = 1u << F32_MANTISSA_BITS;
    const int exponent = (int)(magnitude >> F32_MANTISSA_BITS);
    const int min_exponent = (int)(format_min_normal_bits(f) >> F32_MANTISSA_BITS);
    const uint32_t significand = (magnitude & (implicit_one - 1)) | (exponent > 0 ? implicit_one : 0);
    const int exponents_up = (exponent > 0 ? exponent : 1) - min_exponent; // negative among the subnormals
    const int dropped = F32_MANTISSA_BITS - format_mantissa_bits(f) + (exponents_up < 0 ? -exponents_up : 0);
    if (dropped > F32_MANTISSA_BITS + 1) return 0;

    const uint32_t kept = significand >> dropped;
    const uint32_t rest = significand - (kept << dropped);
    const uint32_t half = 1u << dropped >> 1;
    const bool up = rest > half || (rest == half && half > 0 && (kept & 1));
    // The leading one in `kept` adds 1 to the exponent field, and a carry out of the mantissa adds another.
    return (exponents_up > 0 ? (uint32_t)exponents_up << format_mantissa_bits(f) : 0) + kept + up;
}

// Rounds to nearest, ties to even, with subnormals. With `saturate`, a value past the range (infinity too)
// becomes the largest finite value. Otherwise it becomes infinity, or NaN in a format without infinity.
NUMERIC uint32_t format_encode(Format f, float value, bool saturate) {
    const uint32_t magnitude = magnitude_bits(value);
    if (magnitude > F32_INFINITY) return format_nan_code(f);
    uint32_t code = format_nearest_code(f, magnitude);
    if (code > format_largest_code(f)) {
        saturate |= format_specials(f) == SPECIALS_NONE;
        if (!saturate && !format_has_infinity(f)) return format_nan_code(f);
        code = format_largest_code(f) + !saturate;
    }
    return float_bits(value) >> 31 << (format_bits(f) - 1) | code;
}

NUMERIC float format_round(Format f, float value, bool saturate) {
    return format_decode(f, format_encode(f, value, saturate));
}

// Rounds to one of the two neighbouring values, the nearer one more often, so that the mean is `value`.
// Past the largest finite value, it does what `format_round` does.
NUMERIC float format_round_stochastic(Format f, float value, uint32_t random, bool saturate) {
    const uint32_t magnitude = magnitude_bits(value), sign = float_bits(value) & F32_SIGN;
    if (magnitude > float_bits(format_largest(f))) return format_round(f, value, saturate);
    const uint32_t mantissa = (uint32_t)format_mantissa_bits(f),
                   rest = (1u << (F32_MANTISSA_BITS - mantissa)) - 1;
    if (format_exponent_bits(f) == 8) return float_from_bits(sign | ((magnitude + (random & rest)) & ~rest));
    const uint32_t power_of_two = (uint32_t)max_i64(magnitude & F32_INFINITY, format_min_normal_bits(f));
    const float ulp = float_from_bits(power_of_two - (mantissa << F32_MANTISSA_BITS));
    const float ulps = float_from_bits(magnitude) / ulp, whole = (float)(int32_t)ulps;
    return float_from_bits(
        sign | float_bits((whole + (float)(ulps - whole > (float)(random >> 8) * 0x1p-24f)) * ulp));
}

// Returns element `index` of an array that is stored in format `f`.
NUMERIC float format_load(Format f, const void *array, int64_t index) {
    if (format_bytes(f) == 4) return ((const float *)array)[index];
    if (format_bytes(f) == 2) return format_decode(f, ((const uint16_t *)array)[index]);
    return format_decode(f, ((const uint8_t *)array)[index]);
}

// Stores a code in an array. `f` must be a format of one or two bytes.
NUMERIC void format_store_code(Format f, void *array, int64_t index, uint32_t code) {
    if (format_bytes(f) == 2)
        ((uint16_t *)array)[index] = (uint16_t)code;
    else
        ((uint8_t *)array)[index] = (uint8_t)code;
}

// Rounds a value into element `index` of an array that is stored in format `f`.
NUMERIC void format_store(Format f, void *array, int64_t index, float value) {
    if (format_is_packed(f))
        format_store_code(f, array, index, format_encode(f, value, false));
    else
        ((float *)array)[index] = f == FORMAT_FP32 ? value : format_round(f, value, false);
}

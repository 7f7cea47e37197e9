#include "src/storage/stored_tensor.h"

static const FloatType FLOAT_TYPES[] = {
    {"F32", 32, FORMAT_FP32, ENCODING_FORMAT},      {"F16", 16, FORMAT_FP16, ENCODING_FORMAT},
    {"BF16", 16, FORMAT_BF16, ENCODING_FORMAT},     {"F64", 64, FORMAT_FP32, ENCODING_DOUBLE},
    {"F8_E4M3", 8, FORMAT_E4M3, ENCODING_FORMAT},   {"F8_E5M2", 8, FORMAT_E5M2, ENCODING_FORMAT},
    {"F8_E4M3FNUZ", 8, FORMAT_E4M3, ENCODING_FNUZ}, {"F8_E5M2FNUZ", 8, FORMAT_E5M2, ENCODING_FNUZ},
    {"F8_E8M0", 8, FORMAT_BF16, ENCODING_EXPONENT}, {"F4", 4, FORMAT_E2M1, ENCODING_NIBBLES},
};

const FloatType *float_type(const char *dtype) {
    for (size_t i = 0; i < sizeof FLOAT_TYPES / sizeof *FLOAT_TYPES; i++)
        if (strcmp(FLOAT_TYPES[i].name, dtype) == 0) return &FLOAT_TYPES[i];
    return NULL;
}

// An inexact value takes its odd neighbour. A later cast to a narrower format then rounds as the double
// would, and a value outside fp32's range stays finite and non-zero.
static float round_to_odd(double value) {
    const float nearest = (float)value;
    if (nearest == value || isnan(value)) return nearest;
    return float_from_bits((float_bits(nearest) - (fabsf(nearest) > fabs(value))) | 1);
}

static float decode_byte(const StoredTensor *t, uint32_t code) {
    if (t->encoding == ENCODING_FORMAT) return format_decode(t->format, code);
    if (t->encoding == ENCODING_EXPONENT) return code == 0xFF ? NAN : ldexpf(1, (int)code - F32_BIAS);
    const Format all_numbers =
        (Format)FORMAT_OF(format_exponent_bits(t->format), format_mantissa_bits(t->format), SPECIALS_NONE);
    return code == 0x80 ? NAN : format_decode(all_numbers, code) / 2;
}

// The format is a constant in each call, so that the decoding folds.
static inline void read_halves(const Format f, float *values, const char *data, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint16_t code;
        memcpy(&code, data + 2 * i, sizeof code);
        values[i] = f == FORMAT_BF16 ? float_from_bits((uint32_t)code << 16) : format_decode(f, code);
    }
}

void stored_tensor_read(float *values, const StoredTensor *t, int64_t first, int64_t count) {
    const unsigned char *bytes = (const unsigned char *)t->data;
    if (t->encoding == ENCODING_DOUBLE) {
        for (int64_t i = 0; i < count; i++) {
            double value;
            memcpy(&value, bytes + (first + i) * 8, sizeof value);
            values[i] = round_to_odd(value);
        }
    } else if (t->encoding == ENCODING_NIBBLES) {
        for (int64_t i = first; i < first + count; i++)
            values[i - first] = format_decode(FORMAT_E2M1, bytes[i / 2] >> (i % 2 * 4) & 0xF);
    } else if (t->encoding != ENCODING_FORMAT || format_bytes(t->format) == 1) {
        for (int64_t i = 0; i < count; i++) values[i] = decode_byte(t, bytes[first + i]);
    } else if (t->format == FORMAT_BF16) {
        read_halves(FORMAT_BF16, values, t->data + first * 2, count);
    } else if (t->format == FORMAT_FP16) {
        read_halves(FORMAT_FP16, values, t->data + first * 2, count);
    } else {
        memcpy(values, bytes + first * 4, (size_t)count * 4);
    }
}

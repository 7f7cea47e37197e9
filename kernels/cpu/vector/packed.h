// These helpers load packed weights into vectors, with one output in each lane.
#pragma once

#include "kernels/cpu/vector/convert.h"
#include "kernels/numerics/packed.h"

// Calls `function(kind, ...)` with the kind as a constant.
#define WITH_CODES(kind, function, ...)                                                                      \
    switch (kind) {                                                                                          \
    default: function(CODES_INT8, __VA_ARGS__); break;                                                       \
    case CODES_INT4: function(CODES_INT4, __VA_ARGS__); break;                                               \
    case CODES_E4M3: function(CODES_E4M3, __VA_ARGS__); break;                                               \
    case CODES_E2M1: function(CODES_E2M1, __VA_ARGS__); break;                                               \
    }

INLINE vuint vload_words(const uint32_t *from) {
    vuint words;
    memcpy(&words, from, sizeof words);
    return words;
}

// E2M1 is looked up as bytes, which hold 2 * (value + E2M1_ZERO). It is then read like an integer code.
enum { E2M1_ZERO = 6 };

// Returns the shift to the integer that stands for the code at `place` of a word.
INLINE int place_shift(const CodeKind kind, int place) {
    return kind == CODES_E2M1 ? place / 2 * 8 : place * code_bits(kind);
}

INLINE bool is_highest_place(const CodeKind kind, int place) {
    return place_shift(kind, place) == (kind == CODES_INT4 ? 28 : 24);
}

// An integer is masked in place, which saves a shift but leaves it too large by a power of two.
// This returns the factor that corrects it.
INLINE float place_factor(const CodeKind kind, int place) {
    const int shift = kind == CODES_E4M3 || is_highest_place(kind, place) ? 0 : place_shift(kind, place);
    return float_from_bits((uint32_t)(F32_BIAS - shift - (kind == CODES_E2M1)) << F32_MANTISSA_BITS);
}

// The code at `place` of each word has the value `vcode_at(...) * place_factor(...) - vload_zeros(...)`.
INLINE vfloat vcode_at(const CodeKind kind, vuint words, int place) {
    static const uint8_t OF_E2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const int shift = place_shift(kind, place);
    if (kind == CODES_E4M3) return vdecode(FORMAT_E4M3, words >> shift & 0xFF);
    if (kind == CODES_E2M1) words = vlookup_bytes(OF_E2M1, words >> place % 2 * 4 & 0x0F0F0F0F);
    const uint32_t mask = kind == CODES_INT4 ? 0xF : 0xFF;
    return __builtin_convertvector(
        (vint)(is_highest_place(kind, place) ? words >> shift : words & mask << shift), vfloat);
}

// `at` is a packed_level_index.
INLINE vfloat vload_scales(const PackedMatrix *m, int64_t at) {
    return vload_as(FORMAT_BF16, m->scales + at, LANES);
}

INLINE vint vload_zeros(const PackedMatrix *m, int64_t at) {
    if (!m->zeros) return vsplat_int(m->kind == CODES_E2M1 ? E2M1_ZERO : usual_zero(m->kind));
    vcode8 zeros;
    memcpy(&zeros, m->zeros + at, sizeof zeros);
    return (vint)vexpand8(zeros);
}

#define unpack_panels PER_ISA(unpack_panels)

// Does what `pack_panels` does, for packed weights. Many rows then share the unpacking, and use gemm.
void unpack_panels(float *panels, const PackedMatrix *, int64_t k, int64_t col, int64_t depth, int64_t cols);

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

// An integer code is masked in place, which saves a shift but leaves it too large by a power of two.
// This returns the factor that corrects it.
INLINE float place_factor(const CodeKind kind, int place) {
    const int shift =
        codes_are_integers(kind) && place < codes_per_word(kind) - 1 ? place * code_bits(kind) : 0;
    return float_from_bits((uint32_t)(F32_BIAS - shift) << F32_MANTISSA_BITS);
}

// Returns the value of the code at `place` of each word, divided by that place's `place_factor`.
INLINE vfloat vcode_at(const CodeKind kind, vuint words, int place) {
    const int shift = place * code_bits(kind);
    const uint32_t mask = (1u << code_bits(kind)) - 1;
    if (kind == CODES_E4M3) return vdecode(FORMAT_E4M3, words >> shift & mask);
    if (kind == CODES_E2M1) {
#ifdef HARDWARE_LOOKUP
        static const float VALUES[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                         -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
        return vlookup16(VALUES, words >> shift);
#else
        return vdecode(FORMAT_E2M1, words >> shift & mask);
#endif
    }
    return __builtin_convertvector(
        (vint)(place < codes_per_word(kind) - 1 ? words & mask << shift : words >> shift), vfloat);
}

// `at` is a packed_level_index.
INLINE vfloat vload_scales(const PackedMatrix *m, int64_t at) {
    return vload_as(FORMAT_BF16, m->scales + at, LANES);
}

INLINE vint vload_zeros(const PackedMatrix *m, int64_t at) {
    if (!m->zeros) return vsplat_int(usual_zero(m->kind));
    vcode8 zeros;
    memcpy(&zeros, m->zeros + at, sizeof zeros);
    return (vint)vexpand8(zeros);
}

#define unpack_panels PER_ISA(unpack_panels)

// Does what `pack_panels` does, for packed weights. Many rows then share the unpacking, and use gemm.
void unpack_panels(float *panels, const PackedMatrix *, int64_t k, int64_t col, int64_t depth, int64_t cols);

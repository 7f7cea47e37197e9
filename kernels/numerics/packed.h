// This file defines how weights are quantized to 4 or 8 bits for inference, and how they are laid out in
// memory and in files. With g as the group of input k, the weight from input k to output n is
//
//    weight[k, n] = scale[g, n] * (value of its code - zero[g, n]) * input_scale[k]
//
// A 32-bit word holds the codes of neighbouring inputs of one output, the first in its lowest bits. The
// words of PANEL neighbouring outputs lie side by side. So an output maps to a SIMD lane, and a panel is
// read as one contiguous stream.
#pragma once

#include "kernels/numerics/format.h"

typedef enum { CODES_NONE, CODES_INT8, CODES_INT4, CODES_E4M3, CODES_E2M1, CODE_KINDS } CodeKind;

typedef struct {
    CodeKind kind;
    int64_t group;   // the number of inputs that share a scale; 0 for all of them
    bool zero_point; // whether integer codes span the group's own range, which need not be symmetric
} Packing;

NUMERIC int code_bits(CodeKind kind) { return kind == CODES_INT4 || kind == CODES_E2M1 ? 4 : 8; }
NUMERIC int codes_per_word(CodeKind kind) { return 32 / code_bits(kind); }
NUMERIC bool codes_are_integers(CodeKind kind) { return kind == CODES_INT8 || kind == CODES_INT4; }
NUMERIC int64_t usual_group(CodeKind kind) { return code_bits(kind) == 4 ? 128 : 0; }
// Integer codes are unsigned. Returns the code that stands for 0 in a group without its own zero point.
NUMERIC int32_t usual_zero(CodeKind kind) { return kind == CODES_INT8 ? 128 : kind == CODES_INT4 ? 8 : 0; }

NUMERIC float code_value(CodeKind kind, uint32_t code) {
    return codes_are_integers(kind) ? (float)code
           : kind == CODES_E4M3     ? format_decode(FORMAT_E4M3, code)
                                    : format_decode(FORMAT_E2M1, code);
}

// A group's levels are the values that its weights can take.
// The scale is exact in bf16, which has enough range for any weight.
typedef struct {
    float scale;
    int32_t zero;
} Levels;

// Rounds to the nearest integer within the bounds, with ties to even. A NaN gives `low`.
NUMERIC float round_within(float x, float low, float high) {
    return ((x > low ? x < high ? x : high : low) + 0x1.8p23f) - 0x1.8p23f;
}

// Chooses the levels for weights from `low` <= 0 to `high` >= 0. INT4 has one more level below zero than
// above, so the scale's sign turns that side toward the weight of the largest magnitude.
NUMERIC Levels levels_for(const Packing *p, float low, float high) {
    const float top = (float)((1 << code_bits(p->kind)) - 1), amax = high > -low ? high : -low;
    const float wanted = p->zero_point           ? high / top - low / top
                         : p->kind == CODES_INT4 ? (high > -low ? high : low) / -8
                         : p->kind == CODES_INT8 ? amax / 127
                         : p->kind == CODES_E4M3 ? amax / 448
                                                 : amax / 6;
    Levels levels = {format_round(FORMAT_BF16, wanted, true), usual_zero(p->kind)};
    if (p->zero_point)
        levels.zero = (int32_t)round_within(levels.scale > 0 ? -low / levels.scale : 0, 0, top);
    return levels;
}

NUMERIC uint32_t nearest_code(CodeKind kind, Levels levels, float weight) {
    const float steps = levels.scale != 0 ? weight / levels.scale : 0, zero = (float)levels.zero;
    if (kind == CODES_E4M3) return format_encode(FORMAT_E4M3, steps, true);
    if (kind == CODES_E2M1) return format_encode(FORMAT_E2M1, steps, true);
    return (uint32_t)(round_within(steps, -zero, (float)((1 << code_bits(kind)) - 1) - zero) + zero);
}

NUMERIC float level_value(CodeKind kind, Levels levels, uint32_t code) {
    return levels.scale * (code_value(kind, code) - (float)levels.zero);
}

// Replaces one group of `count` weights, `stride` apart, by their nearest levels.
// A weight that is not finite stays as it is, so that the fault shows.
NUMERIC void round_group(float *out, const float *in, int64_t count, int64_t stride, const Packing *p) {
    float low = 0, high = 0;
    for (int64_t i = 0; i < count * stride; i += stride) {
        low = in[i] < low ? in[i] : low;
        high = in[i] > high ? in[i] : high;
    }
    const Levels levels = levels_for(p, low, high);
    for (int64_t i = 0; i < count * stride; i += stride)
        out[i] = magnitude_bits(in[i]) < F32_INFINITY
                     ? level_value(p->kind, levels, nearest_code(p->kind, levels, in[i]))
                     : in[i];
}

// MOST_INTEGER_INPUTS keeps the sum of an INT8 product within 32 bits.
enum { PANEL = 32, SMALLEST_GROUP = 8, MOST_INTEGER_INPUTS = 1 << 16 };

// Every group, even a short last one, takes the same number of whole words.
// The outputs are padded to a whole number of panels.
typedef struct {
    uint32_t *words;     // [panels, groups, words per group, PANEL]; NULL if the matrix is absent
    uint16_t *scales;    // [panels, groups, PANEL], bf16
    uint8_t *zeros;      // [panels, groups, PANEL], or NULL without zero points
    float *input_scales; // [inputs]
    int64_t inputs, outputs, group;
    CodeKind kind;
    bool integer_inputs; // whether a product with INT8 codes rounds its inputs to INT8 and sums integers
} PackedMatrix;

NUMERIC int64_t packed_groups(const PackedMatrix *m) { return ceil_div(m->inputs, m->group); }
NUMERIC int64_t packed_group_words(const PackedMatrix *m) {
    return ceil_div(m->group, codes_per_word(m->kind));
}
NUMERIC int64_t packed_level_count(const PackedMatrix *m) {
    return round_up(m->outputs, PANEL) * packed_groups(m);
}
NUMERIC int64_t packed_word_count(const PackedMatrix *m) {
    return packed_level_count(m) * packed_group_words(m);
}

NUMERIC int64_t packed_level_index(const PackedMatrix *m, int64_t group, int64_t output) {
    return (output / PANEL * packed_groups(m) + group) * PANEL + output % PANEL;
}

// Returns the index of the group's first word. Its other words follow, PANEL apart.
NUMERIC int64_t packed_word_index(const PackedMatrix *m, int64_t group, int64_t output) {
    return (output / PANEL * packed_groups(m) + group) * packed_group_words(m) * PANEL + output % PANEL;
}

NUMERIC Levels packed_levels(const PackedMatrix *m, int64_t group, int64_t output) {
    const int64_t at = packed_level_index(m, group, output);
    const Levels levels = {float_from_bits((uint32_t)m->scales[at] << 16),
                           m->zeros ? m->zeros[at] : usual_zero(m->kind)};
    return levels;
}

NUMERIC uint32_t code_in_word(CodeKind kind, uint32_t word, int place) {
    return word >> place * code_bits(kind) & ((1u << code_bits(kind)) - 1);
}

NUMERIC float packed_weight(const PackedMatrix *m, int64_t input, int64_t output) {
    const int64_t group = input / m->group;
    const int within = (int)(input - group * m->group), per_word = codes_per_word(m->kind);
    const uint32_t word = m->words[packed_word_index(m, group, output) + within / per_word * PANEL];
    return level_value(m->kind, packed_levels(m, group, output),
                       code_in_word(m->kind, word, within % per_word)) *
           m->input_scales[input];
}

// An integer product rounds each row of inputs, times their input scales, to INT8 under this one scale.
// A non-finite amax gives a non-finite scale.
NUMERIC float token_scale(uint32_t amax_bits) { return float_from_bits(amax_bits) / 127; }
NUMERIC int32_t token_code(float value, float scale) {
    return (int32_t)round_within(scale > 0 ? value / scale : 0, -127, 127);
}

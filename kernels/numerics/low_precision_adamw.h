// This is AdamW with its weights, moments or arithmetic in low precision.
#pragma once

#include "kernels/numerics/adamw.h"
#include "kernels/numerics/format.h"
#include "kernels/numerics/random.h"

typedef enum {
    UPDATE_NEAREST,    // an update below half a ULP of the weight is lost
    UPDATE_STOCHASTIC, // a small update is applied on average
    UPDATE_KAHAN,      // Kahan compensation keeps the rounding error, and adds it to the next update
} UpdateRounding;

// Each of the three formats is fp32, fp16 or bf16.
typedef struct {
    Format weights, moments, arithmetic;
    UpdateRounding rounding;
    bool coded_moments; // whether the moments are 8-bit MomentBlocks, whatever `moments` says
} OptimizerKind;

NUMERIC bool optimizer_is_plain(const OptimizerKind *k) {
    return k->weights == FORMAT_FP32 && k->moments == FORMAT_FP32 && k->arithmetic == FORMAT_FP32 &&
           !k->coded_moments;
}

// With a constant format in each branch, a rounding is a few instructions.
NUMERIC float round_to_storage(Format f, float value) {
    if (f == FORMAT_FP32) return value;
#ifdef AMPC_HARDWARE // a GPU's conversions give the same values
    return f == FORMAT_BF16 ? __bfloat162float(__float2bfloat16_rn(value))
                            : __half2float(__float2half_rn(value));
#else
    return f == FORMAT_BF16 ? format_round(FORMAT_BF16, value, false)
                            : format_round(FORMAT_FP16, value, false);
#endif
}

typedef struct {
    float weight, m, v, compensation;
} AdamElement;

// Decays the weight and takes `change` off it. The new weight is exact in its format.
NUMERIC void move_weight(AdamElement *e, float decay, float change, const OptimizerKind *k, uint32_t random) {
    const float decayed = round_to_storage(k->arithmetic, e->weight * decay);
    if (k->rounding == UPDATE_KAHAN) {
        const float wanted = (decayed - e->weight) - change + e->compensation, before = e->weight;
        e->weight = round_to_storage(k->weights, before + wanted);
        e->compensation = wanted - (e->weight - before);
    } else if (k->rounding == UPDATE_STOCHASTIC) {
        e->weight = format_round_stochastic(k->weights, decayed - change, random, false);
    } else {
        e->weight = round_to_storage(k->weights, decayed - change);
    }
}

// Low-precision arithmetic rounds after each operation of PyTorch's AdamW, as it does on such tensors.
// The caller rounds the moments when it stores them.
NUMERIC void low_precision_adam_update(AdamElement *e, float gradient, AdamStep step, const OptimizerKind *k,
                                       uint32_t random) {
    const Format f = k->arithmetic;
    const float g = round_to_storage(f, gradient * step.unscale * step.clip);
    e->m = round_to_storage(f, e->m + (g - e->m) * step.new_m);
    e->v = round_to_storage(f, round_to_storage(f, e->v * step.beta2) + g * step.new_v * g);
    const float root = round_to_storage(f, round_to_storage(f, sqrtf(e->v)) * step.v_correction);
    move_weight(e, step.decay, step.step_size * e->m / round_to_storage(f, root + step.epsilon), k, random);
}

// An 8-bit moment (Dettmers et al., arXiv 2110.02861) is a share of its block's amax, in a dynamic tree code.
// A code's leading one picks one of seven decades, and the bits below it pick a step within that decade.
// The first moment spends a bit on its sign, so the second moment has twice as many steps.
enum { MOMENT_BLOCK = 128, MOMENT_DECADES = 7 };

typedef struct {
    uint8_t codes[MOMENT_BLOCK];
    float amax;
} MomentBlock;

// Returns 10^(decade - 6). It avoids a table, which a GPU would keep in each thread's local memory.
NUMERIC float moment_decade_top(int decade) {
    if (decade < 3) return decade == 0 ? 1e-6f : decade == 1 ? 1e-5f : 1e-4f;
    return decade == 3 ? 1e-3f : decade == 4 ? 1e-2f : decade == 5 ? 1e-1f : 1;
}

NUMERIC float moment_decode(uint8_t code, float amax, bool is_signed) {
    // The second moment's code 1 is level 0, which stands for 1e-7 of the amax.
    const int level = is_signed ? code & 0x7F : code - 1;
    if (level <= 0) return level == 0 && !is_signed ? 1e-7f * amax : 0;
    const int finer = !is_signed;
    int decade = 0;
    while (decade < MOMENT_DECADES - 1 && level > ((2 << decade) - 1) << finer) decade++;
    const int steps = 1 << (decade + finer), below_top = (((2 << decade) - 1) << finer) - level;
    const float share = moment_decade_top(decade) * (1 - 0.9f * (float)below_top / (float)steps);
    return (is_signed && code >> 7 ? -share : share) * amax;
}

// A step changes a moment by less than the gap between most codes. Rounded to nearest, it would keep its
// code for ever, and a weight without a gradient would never stop. So an update rounds it stochastically.
// This returns the dither for that, which is uniform in (0, 1). `key` is also that of the weights' rounding.
NUMERIC float moment_dither(uint64_t key, uint32_t index, bool is_signed) {
    const uint32_t word = random_word(~key, index);
    return ((float)(is_signed ? word >> 16 : word & 0xFFFF) + 0.5f) * 0x1p-16f;
}
#define DITHER_TO_NEAREST 0.5f

// A non-zero second moment never rounds to zero, or the update would divide by epsilon alone.
NUMERIC uint8_t moment_encode(float value, float amax, bool is_signed, float dither) {
    const float share = fabsf(value) / amax;
    if (value == 0 || !(share <= 1)) return 0;
    const int finer = !is_signed;
    int decade = MOMENT_DECADES - 1;
    while (decade > 0 && share <= moment_decade_top(decade - 1)) decade--;
    const int steps = 1 << (decade + finer);
    const int below_top = (int)((1 - share / moment_decade_top(decade)) * (float)steps / 0.9f + dither);
    const int level = (int)max_i64(0, (((2 << decade) - 1) << finer) - below_top);
    return (uint8_t)(is_signed ? level | (level && value < 0) << 7 : level + 1);
}

NUMERIC float moment_amax(const float *values, int count) {
    uint32_t amax = 0;
    for (int i = 0; i < count; i++)
        amax = magnitude_bits(values[i]) > amax ? magnitude_bits(values[i]) : amax;
    return float_from_bits(amax);
}

// Encodes at most MOMENT_BLOCK values to nearest, which gives those of a checkpoint their own codes back.
NUMERIC void moment_block_encode(MomentBlock *block, const float *values, int count, bool is_signed) {
    block->amax = moment_amax(values, count);
    for (int i = 0; i < count; i++)
        block->codes[i] = moment_encode(values[i], block->amax, is_signed, DITHER_TO_NEAREST);
}

// Encodes the values after an update. The first of them is element `first` of its array.
NUMERIC void moment_block_update(MomentBlock *block, const float *values, int count, bool is_signed,
                                 uint64_t key, uint32_t first) {
    block->amax = moment_amax(values, count);
    for (int i = 0; i < count; i++)
        block->codes[i] = moment_encode(values[i], block->amax, is_signed,
                                        moment_dither(key, first + (uint32_t)i, is_signed));
}

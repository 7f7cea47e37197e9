// This is PyTorch's AdamW (Loshchilov and Hutter, arXiv 1711.05101), one element at a time.
#pragma once

#include "kernels/numerics/scalar.h"

#define MUON_MOMENTUM 0.95
#define SMALLEST_EPSILON 1e-37

typedef struct {
    double beta1, beta2, epsilon, weight_decay;
} AdamRule;

// All elements of one update share these constants.
typedef struct {
    float unscale, clip; // factors on the gradient: 1 / loss scale, and the clipping factor
    float decay;         // 1 - lr * weight decay
    float new_m, new_v;  // 1 - beta1 and 1 - beta2
    float beta2;
    float step_size;    // lr / (1 - beta1^t)
    float v_correction; // 1 / sqrt(1 - beta2^t)
    float epsilon;
} AdamStep;

NUMERIC AdamStep adam_step(const AdamRule *rule, int64_t update, double lr) {
    AdamStep step;
    step.unscale = step.clip = 1;
    step.decay = (float)(1 - lr * rule->weight_decay);
    step.new_m = (float)(1 - rule->beta1);
    step.new_v = (float)(1 - rule->beta2);
    step.beta2 = (float)rule->beta2;
    step.step_size = (float)(lr / (1 - pow(rule->beta1, (double)update)));
    step.v_correction = (float)(1 / sqrt(1 - pow(rule->beta2, (double)update)));
    step.epsilon = (float)rule->epsilon;
    return step;
}

// These are PyTorch's parameter groups. Each mask has a bit per weight, or is NULL.
typedef struct {
    const uint8_t *no_decay;
    const uint8_t *muon; // AdamW only keeps the moments of these weights, and numerics/muon.h moves them.
} ParameterGroups;

NUMERIC bool mask_has(const uint8_t *mask, int64_t i) { return mask && mask[i >> 3] >> (i & 7) & 1; }

// Returns the constants for element `i`.
NUMERIC AdamStep adam_step_of(AdamStep step, ParameterGroups groups, int64_t i) {
    if (mask_has(groups.no_decay, i)) step.decay = 1;
    if (mask_has(groups.muon, i)) {
        step.new_m = (float)(1 - MUON_MOMENTUM);
        step.decay = 1;
        step.step_size = 0;
    }
    return step;
}

NUMERIC void adam_update(float *weight, float *m, float *v, float gradient, AdamStep step) {
    const float g = gradient * step.unscale * step.clip;
    *m += (g - *m) * step.new_m;
    *v = *v * step.beta2 + g * step.new_v * g;
    *weight = *weight * step.decay - step.step_size * *m / (sqrtf(*v) * step.v_correction + step.epsilon);
}

// This is PyTorch's AdamW (Loshchilov and Hutter, arXiv 1711.05101), one element at a time.
#pragma once

#include "kernels/numerics/scalar.h"

#define ADAM_BETA1 0.9
#define ADAM_BETA2 0.999

// All elements of one update share these constants.
typedef struct {
    float unscale, clip; // factors on the gradient: 1 / loss scale, and the clipping factor
    float decay;         // 1 - lr * weight decay
    float step_size;     // lr / (1 - beta1^t)
    float v_correction;  // 1 / sqrt(1 - beta2^t)
    float epsilon;
} AdamStep;

NUMERIC AdamStep adam_step(int64_t update, double lr, double weight_decay, double epsilon) {
    AdamStep step;
    step.unscale = step.clip = 1;
    step.decay = (float)(1 - lr * weight_decay);
    step.step_size = (float)(lr / (1 - pow(ADAM_BETA1, (double)update)));
    step.v_correction = (float)(1 / sqrt(1 - pow(ADAM_BETA2, (double)update)));
    step.epsilon = (float)epsilon;
    return step;
}

// Returns the constants for element `i`, which has no weight decay if its bit is set. The mask may be NULL.
NUMERIC AdamStep adam_step_of(AdamStep step, const uint8_t *no_decay_mask, int64_t i) {
    if (no_decay_mask && no_decay_mask[i >> 3] >> (i & 7) & 1) step.decay = 1;
    return step;
}

NUMERIC void adam_update(float *weight, float *m, float *v, float gradient, AdamStep step) {
    const float g = gradient * step.unscale * step.clip;
    *m += (g - *m) * (float)(1 - ADAM_BETA1);
    *v = *v * (float)ADAM_BETA2 + g * (float)(1 - ADAM_BETA2) * g;
    *weight = *weight * step.decay - step.step_size * *m / (sqrtf(*v) * step.v_correction + step.epsilon);
}

// This is the control loop of PyTorch's GradScaler, with a floor and a ceiling on the scale.
#pragma once

#include "kernels/numerics/scalar.h"

#define LOSS_SCALE_MIN 0x1p-14f
#define LOSS_SCALE_MAX 0x1p40f

typedef struct {
    bool dynamic; // whether the scale ever changes
    float growth_factor, backoff_factor;
    int64_t growth_interval;
} ScalerRule;

typedef struct {
    float scale;
    int64_t clean_steps; // steps without overflow since the scale last changed
} LossScaler;

NUMERIC void loss_scaler_update(LossScaler *scaler, const ScalerRule *rule, bool overflowed) {
    if (!rule->dynamic) return;
    if (overflowed) {
        scaler->scale = fmaxf(scaler->scale * rule->backoff_factor, LOSS_SCALE_MIN);
        scaler->clean_steps = 0;
    } else if (++scaler->clean_steps >= rule->growth_interval) {
        scaler->scale = fminf(scaler->scale * rule->growth_factor, LOSS_SCALE_MAX);
        scaler->clean_steps = 0;
    }
}

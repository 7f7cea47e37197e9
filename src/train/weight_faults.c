// Changes weights on purpose, before the first step or between two, to provoke a failure.
#include <stdlib.h>

#include "src/ranks/ranks.h"
#include "src/train/injection.h"
#include "src/train/trainer.h"

#define SPIKE_FACTOR (-16.0f)
#define RANGE_FACTOR 16.0f

static bool hits(const Trainer *t, InjectionKind kind, int64_t step) {
    return step > t->progress.rewound_from && injection_hits(t->options->inject, kind, step, ANY_RANK);
}

bool trainer_injects_weight_fault(const Trainer *t, int64_t step) {
    return hits(t, INJECT_SPIKE, step) || hits(t, INJECT_RANGE, step);
}

// Multiplies the first `cols` columns of a parameter's master weights.
static bool multiply_columns(Trainer *t, Parameter p, int64_t cols, float factor, Error *error) {
    const int64_t count = parameter_size(&p);
    float *weights = allocate((size_t)count, sizeof *weights);
    const bool read =
        trainer_wait(t, error) && parameter_array_read(&t->optimizer.master, p.offset, weights, count, error);
    ranks_share(weights, count * (int64_t)sizeof *weights, 0);
    for (int64_t i = 0; i < count; i++) weights[i] *= i % p.cols < cols ? factor : 1;
    parameter_array_write(&t->optimizer.master, p.offset, weights, count);
    free(weights);
    return read;
}

// It does nothing if the model has no such parameter.
static bool multiply(Trainer *t, Module module, Role role, float factor, Error *error) {
    if (!parameter_exists(&t->model.config, module.id, role)) return true;
    const Parameter p = parameter_of(&t->model.config, module, role);
    return multiply_columns(t, p, p.cols, factor, error);
}

bool trainer_apply_qk_gain(Trainer *t, Error *error) {
    const ModelConfig *c = &t->model.config;
    const float gain = (float)t->options->qk_init_gain;
    for (int layer = 0; gain != 1 && layer < c->layers; layer++) {
        // Qwen3's norms would undo a gain on the projections, so there it goes on their weights.
        const ModuleId first = module_exists(MODULE_Q_NORM, c) ? MODULE_Q_NORM : MODULE_Q;
        const bool multiplied =
            config_is_llama(c)
                ? multiply(t, (Module){first, layer}, ROLE_WEIGHT, gain, error) &&
                      multiply(t, (Module){first + 1, layer}, ROLE_WEIGHT, gain, error)
                : multiply_columns(t, parameter_of(c, (Module){MODULE_QKV, layer}, ROLE_WEIGHT), 2 * c->width,
                                   gain, error);
        if (!multiplied) return false;
    }
    return true;
}

// Moves a factor from the MLP's norm into the matrices that read it.
// In exact arithmetic, the model computes what it did.
static bool shift_range(Trainer *t, int layer, Error *error) {
    const Module norm = {MODULE_MLP_NORM, layer};
    return multiply(t, norm, ROLE_WEIGHT, 1 / RANGE_FACTOR, error) &&
           multiply(t, norm, ROLE_BIAS, 1 / RANGE_FACTOR, error) &&
           multiply(t, (Module){MODULE_FC, layer}, ROLE_WEIGHT, RANGE_FACTOR, error) &&
           multiply(t, (Module){MODULE_GATE, layer}, ROLE_WEIGHT, RANGE_FACTOR, error) &&
           multiply(t, (Module){MODULE_UP, layer}, ROLE_WEIGHT, RANGE_FACTOR, error);
}

bool trainer_inject_weight_fault(Trainer *t, int64_t step, Error *error) {
    // A spike wrecks the last norm, as one very bad update might.
    if (hits(t, INJECT_SPIKE, step) &&
        !multiply(t, top_module(MODULE_FINAL_NORM), ROLE_WEIGHT, SPIKE_FACTOR, error))
        return false;
    for (int layer = 0; hits(t, INJECT_RANGE, step) && layer < t->model.config.layers; layer++)
        if (!shift_range(t, layer, error)) return false;
    return trainer_refresh_weights(t, error);
}

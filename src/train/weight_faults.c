// The faults on purpose that change weights, before the first step or between two.
#include <stdlib.h>

#include "src/ranks/ranks.h"
#include "src/train/injection.h"
#include "src/train/trainer.h"

#define SPIKE_FACTOR (-16.0f)
#define RANGE_FACTOR 16.0f

static bool hits(const Trainer *t, InjectionKind kind, int64_t step) {
    return step > t->progress.rewound_from && injection_hits(t->settings->inject, kind, step, ANY_RANK);
}

bool trainer_injects_weight_fault(const Trainer *t, int64_t step) {
    return hits(t, INJECT_SPIKE, step) || hits(t, INJECT_RANGE, step);
}

// Rows of `stride` parameters whose gradients start at `gradients`: the first `cols` of each.
static bool multiply_columns(Trainer *t, const float *gradients, int64_t rows, int64_t cols, int64_t stride,
                             float factor, Error *error) {
    const int64_t first = gradients - t->model.gradients, count = rows * stride;
    float *weights = allocate((size_t)count, sizeof *weights);
    const bool read =
        trainer_wait(t, error) && parameter_array_read(&t->master, first, weights, count, error);
    ranks_share(weights, count * (int64_t)sizeof *weights, 0);
    for (int64_t i = 0; i < count; i++) weights[i] *= i % stride < cols ? factor : 1;
    parameter_array_write(&t->master, first, weights, count);
    free(weights);
    return read;
}

static bool multiply(Trainer *t, const float *gradients, int64_t count, float factor, Error *error) {
    return multiply_columns(t, gradients, 1, count, count, factor, error);
}

bool trainer_apply_qk_gain(Trainer *t, Error *error) {
    const Model *m = &t->model;
    const int64_t D = m->config.width;
    const float gain = (float)t->settings->qk_init_gain;
    for (const Layer *l = m->layers; l < m->layers + m->config.layers && gain != 1; l++)
        if (!multiply_columns(t, l->qkv.dweight, D, 2 * D, 3 * D, gain, error)) return false;
    return true;
}

// A spike wrecks the last norm, as one very bad update might. A jump of the range moves a factor from each
// MLP's norm into its first matrix, so that in exact arithmetic the model computes what it did.
bool trainer_inject_weight_fault(Trainer *t, int64_t step, Error *error) {
    const Model *m = &t->model;
    const int64_t D = m->config.width;
    if (hits(t, INJECT_SPIKE, step) && !multiply(t, m->ln_f.dweight, D, SPIKE_FACTOR, error)) return false;
    for (const Layer *l = m->layers; l < m->layers + m->config.layers && hits(t, INJECT_RANGE, step); l++)
        if (!multiply(t, l->ln_2.dweight, 2 * D, 1 / RANGE_FACTOR, error) ||
            !multiply(t, l->fc.dweight, 4 * D * D, RANGE_FACTOR, error))
            return false;
    return trainer_refresh_weights(t, error);
}

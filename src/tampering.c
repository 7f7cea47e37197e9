// The injected faults that change weights between two steps.
#include <stdlib.h>

#include "src/injection.h"
#include "src/ranks.h"
#include "src/trainer.h"

#define SPIKE_FACTOR (-16.0f)
#define RANGE_FACTOR 16.0f

static bool hits(const Trainer *t, InjectionKind kind, int64_t step) {
    return step > t->course.rewound_from && injection_hits(t->settings->inject, kind, step, ANY_RANK);
}

bool trainer_tampers(const Trainer *t, int64_t step) {
    return hits(t, INJECT_SPIKE, step) || hits(t, INJECT_RANGE, step);
}

// The `count` parameters whose gradients start at `gradients`.
static bool multiply(Trainer *t, const float *gradients, int64_t count, float factor, Error *error) {
    const int64_t first = gradients - t->model.gradients;
    float *weights = allocate((size_t)count, sizeof *weights);
    const bool read =
        trainer_wait(t, error) && parameter_array_read(&t->master, first, weights, count, error);
    ranks_share(weights, count * (int64_t)sizeof *weights, 0);
    for (int64_t i = 0; i < count; i++) weights[i] *= factor;
    parameter_array_write(&t->master, first, weights, count);
    free(weights);
    return read;
}

// A spike wrecks the last norm, as one very bad update might. A jump of the range moves a factor from each
// MLP's norm into its first matrix, so that in exact arithmetic the model computes what it did.
bool trainer_tamper(Trainer *t, int64_t step, Error *error) {
    const Model *m = &t->model;
    const int64_t D = m->config.width;
    if (hits(t, INJECT_SPIKE, step) && !multiply(t, m->ln_f.dweight, D, SPIKE_FACTOR, error)) return false;
    for (const Layer *l = m->layers; l < m->layers + m->config.layers && hits(t, INJECT_RANGE, step); l++)
        if (!multiply(t, l->ln_2.dweight, 2 * D, 1 / RANGE_FACTOR, error) ||
            !multiply(t, l->fc.dweight, 4 * D * D, RANGE_FACTOR, error))
            return false;
    return trainer_refresh_weights(t, error);
}

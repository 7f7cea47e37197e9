// The learning rate warms up linearly, and then stays constant or follows a cosine.
#pragma once

#include "kernels/numerics/scalar.h"

typedef struct {
    double lr, min_lr;
    int64_t warmup, decay_steps;
    bool cosine;
} Schedule;

// `update` counts from 1, and skipped steps do not count.
NUMERIC double schedule_lr(const Schedule *s, int64_t update) {
    if (update <= s->warmup) return s->lr * (double)update / (double)s->warmup;
    if (!s->cosine) return s->lr;
    if (update >= s->decay_steps) return s->min_lr;
    const double progress = (double)(update - s->warmup) / (double)(s->decay_steps - s->warmup);
    return s->min_lr + (s->lr - s->min_lr) * (1 + cos(PI * progress)) / 2;
}

// The learning rate warms up linearly, and then stays constant or falls to `min_lr` at update `decay_steps`.
#pragma once

#include "kernels/numerics/scalar.h"

typedef enum {
    SCHEDULE_CONSTANT,
    SCHEDULE_COSINE,
    SCHEDULE_LINEAR,
    SCHEDULE_WSD, // warm-up, stable, decay: it falls in a line over the last `cooldown` updates
} ScheduleKind;

typedef struct {
    ScheduleKind kind;
    double lr, min_lr;
    int64_t warmup, decay_steps, cooldown;
} Schedule;

// `update` counts from 1, and skipped steps do not count.
NUMERIC double schedule_lr(const Schedule *s, int64_t update) {
    if (update <= s->warmup) return s->lr * (double)update / (double)s->warmup;
    const int64_t last_at_peak =
        s->kind == SCHEDULE_WSD ? max_i64(s->warmup, s->decay_steps - s->cooldown) : s->warmup;
    if (s->kind == SCHEDULE_CONSTANT || update <= last_at_peak) return s->lr;
    if (update >= s->decay_steps) return s->min_lr;
    const double progress = (double)(update - last_at_peak) / (double)(s->decay_steps - last_at_peak);
    if (s->kind == SCHEDULE_COSINE) return s->min_lr + (s->lr - s->min_lr) * (1 + cos(PI * progress)) / 2;
    return s->min_lr + (s->lr - s->min_lr) * (1 - progress);
}

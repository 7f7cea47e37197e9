// The mean of a few seeds' figures, and its 95% interval.
#pragma once

#include <math.h>

// This is Welford's running mean and variance.
typedef struct {
    int count;
    double mean, squares;
} Moments;

static inline void moments_add(Moments *m, double value) {
    const double before = m->mean;
    m->mean += (value - before) / ++m->count;
    m->squares += (value - before) * (value - m->mean);
}

static inline double moments_deviation(const Moments *m) {
    return m->count > 1 ? sqrt(m->squares / (m->count - 1)) : NAN;
}

// Returns half of the interval's width, or NaN for fewer than two figures.
static inline double moments_reach(const Moments *m) {
    // These are the 97.5th percentiles of Student's t. Past the table, the series is within 0.1%.
    static const double SMALL[] = {12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306};
    if (m->count < 2) return NAN;
    const double f = m->count - 1;
    const double t = f <= 8 ? SMALL[m->count - 2] : 1.95996 + (2.3723 + (2.8225 + 2.556 / f) / f) / f;
    return t * moments_deviation(m) / sqrt(m->count);
}

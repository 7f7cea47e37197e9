// Several tests need a norm in double.
#pragma once

#include "test/unit.h"

// Computes y = (x - mean) * rstd, and dx from dy. Without `centred`, it is the RMS norm.
static inline void reference_norm(double *y, double *dx, const double *x, const double *dy, int64_t n,
                                  bool centred, double epsilon) {
    double mean = 0, variance = 0, mean_dy = 0, mean_dy_y = 0;
    for (int64_t i = 0; centred && i < n; i++) {
        mean += x[i] / (double)n;
        mean_dy += dy[i] / (double)n;
    }
    for (int64_t i = 0; i < n; i++) variance += (x[i] - mean) * (x[i] - mean) / (double)n;
    const double rstd = 1 / sqrt(variance + epsilon);
    for (int64_t i = 0; i < n; i++) y[i] = (x[i] - mean) * rstd;
    for (int64_t i = 0; i < n; i++) mean_dy_y += dy[i] * y[i] / (double)n;
    for (int64_t i = 0; i < n; i++) dx[i] = rstd * (dy[i] - mean_dy - y[i] * mean_dy_y);
}

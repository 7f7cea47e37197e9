// Judges how one recipe fares over a sweep of the learning rate (Wortsman et al., arXiv 2309.14322).
#pragma once

#include "src/report/summary.h"

enum { MAX_RATES = 32 };
#define SAFE_EXCESS 0.1 // A rate is safe if its loss is at most this far above the best.

// Each run has its `run_counted_loss`.
typedef struct {
    const RunSummary *first;   // It tells the recipe, the shrink and the point.
    int seeds, rate_count;     // Only the seeds count that have ended at every rate.
    double rates[MAX_RATES];   // ascending
    double losses[MAX_RATES];  // the means over those seeds
    bool diverged[MAX_RATES];  // with any of them
    int best, largest_safe;    // These index the rates. None is safe, or -1, if even the best has diverged.
    double sensitivity, reach; // the mean excess over the best loss, and half of its 95% interval
} LrSweep;

// The run of a rate and a seed is `runs[rate * rate_stride + seed * seed_stride]`.
typedef struct {
    const RunSummary *runs;
    int rates, seeds;
    int64_t rate_stride, seed_stride;
} RunGrid;

LrSweep lr_sweep_judge(RunGrid);
cJSON *lr_sweep_to_json(const LrSweep *);
void lr_sweeps_print(const LrSweep *, int count);

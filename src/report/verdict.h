// Judges how the runs of a comparison fared against the baseline. docs/comparing.md states the rule.
#pragma once

#include "src/report/summary.h"

typedef enum { VERDICT_OK, VERDICT_WORSE, VERDICT_DIVERGED, VERDICT_UNCLEAR } Verdict;

// These describe one recipe, shrink and point over its seeds. A figure is NaN if the seeds are too few for
// it.
typedef struct {
    int seeds; // the seeds that have a gap
    double mean_gap;
    double low, high; // its 95% interval
    double spread;    // the standard deviation of the baseline's final loss
    bool needs_seeds; // The one seed is too chaotic for a verdict.
    Verdict verdict;
} SeedStatistics;

typedef struct {
    double gap; // NaN without a finished run of the baseline
    Verdict verdict;
    SeedStatistics all;
} Judgement;

// Judges the runs of one recipe, shrink and point, which lie `stride` apart, as do their judgements and the
// baseline runs of the same seeds. `baselines` has `baseline_count` of those, which may be fewer, or none.
void judge_seeds(Judgement *, const RunSummary *runs, int count, const RunSummary *baselines,
                 int baseline_count, int64_t stride);
bool run_was_cut_short(const RunSummary *);
bool run_diverged(const RunSummary *);
// Returns the loss that stands for the run in a sweep. It is never above that of an untrained model.
double run_counted_loss(const RunSummary *);
const char *verdict_name(Verdict);

// How a run of a comparison fared against fp32. docs/recipes.md states the rule.
#pragma once

#include "src/telemetry.h"

typedef enum { VERDICT_OK, VERDICT_WORSE, VERDICT_DIVERGED, VERDICT_UNCLEAR } Verdict;

// In nats: about twice the spread of the default model's final loss between seeds.
#define VERDICT_MARGIN 0.05

typedef struct {
    double gap; // NaN without a finished fp32 run
    Verdict verdict;
} Judgement;

// `baseline` is the fp32 run of the same shrink and seed, or NULL.
Judgement judge(const RunSummary *run, const RunSummary *baseline);
const char *verdict_name(Verdict);

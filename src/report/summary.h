// A step as the log shows it, and a run as its summary does.
#pragma once

#include "kernels/numerics/step.h"
#include "src/diagnose/alarm.h"

typedef struct {
    int64_t step;
    StepRecord record;
    double loss, zero_grad_fraction;
    int64_t tokens, bytes_sent;
    double seconds;
    bool counted; // all casts were, and not only the scaled ones
    bool evaluated;
    double val_loss;
} StepReport;

StepReport step_report(int64_t step, const StepRecord *, int64_t tokens, int64_t parameters, double seconds);
cJSON *step_report_to_json(const StepReport *);
// As much of it as a summary needs. Its step is -1 if the line has none.
StepReport step_report_from_json(const cJSON *);

enum { SUMMARY_WINDOW = 50 };

// A figure that a run has not produced is NaN, and null in JSON.
typedef struct {
    const char *recipe;
    double loss_shrink;
    int64_t seed;
    Path dir;
    Status status; // how the run ended

    int64_t steps, skipped_steps;
    uint64_t nan_count;
    double first_loss, val_loss, loss_scale;
    double tokens, seconds;
    double recent_losses[SUMMARY_WINDOW], recent_zero_fractions[SUMMARY_WINDOW];
    Alarms alarms;
} RunSummary;

RunSummary summary_begin(const char *recipe, double loss_shrink, int64_t seed);
// Forgets the steps, and keeps which run it is.
void summary_clear(RunSummary *);
void summary_add(RunSummary *, const StepReport *);
double summary_final_loss(const RunSummary *);
double summary_zero_fraction(const RunSummary *);
double summary_tokens_per_s(const RunSummary *);
cJSON *summary_to_json(const RunSummary *);

// A status as run.json and summary.json name it.
const char *ending_name(Status);

// From a clock that only goes forward.
double seconds_now(void);

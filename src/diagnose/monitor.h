// The monitor decides when a run is failing. A healthy step costs a few comparisons on its record, and only a
// suspicious one is probed. A few steps in a run get a trial against fp32. Every rank has a monitor, and all
// come to the same alarms.
#pragma once

#include "src/diagnose/finding.h"

typedef struct {
    Trainer *trainer;
    bool enabled;
    Alarms alarms;            // These include the ones from before a resume.
    int64_t first_step, step; // the first step that it saw, and the one that it is judging

    int64_t next_trial_step, next_suspect_step;
    int64_t skips, next_probe; // A probe that finds nothing doubles the skips until the next.
    double peak_scale;         // the largest loss scale since the scale was last at rest
    int64_t clean_steps;
    double usual_loss, last_loss, loss_noise;
    double loss_sum, loss_sum_before; // of this stretch of steps so far, and of the whole one before
    double entropy;                   // of the tokens' frequencies; 0 until it is needed
    double *parameter_sizes;          // each parameter's RMS at the last inspection
} Monitor;

// Collective. End the monitor even if this fails.
bool monitor_begin(Monitor *, Trainer *, bool enabled, const Alarms *earlier, Error *);
void monitor_end(Monitor *);
// The caller deletes the result.
cJSON *monitor_to_json(const Monitor *);
void monitor_restore(Monitor *, const cJSON *);

// Whether the next step must not be queued yet,
// because this one is inspected or decides whether it is counted.
bool monitor_holds_next_step(const Monitor *, int64_t step);
// Collective. Judges a finished step, and adds to the alarms.
bool monitor_step(Monitor *, const StepReport *, Error *);

// The rest is for the monitor's own files.

// A run raises each kind of alarm only once.
static inline bool monitor_has_raised(const Monitor *m, Cause cause) {
    return alarms_have(&m->alarms, cause_alarm_kind(cause));
}
void monitor_raise(Monitor *, Finding);

// Returns the power of two that leaves the step's largest gradient a factor of `room` below its format's top.
double loss_scale_with_room(const StepRecord *, double room);

bool monitor_is_spike(bool *spike, Monitor *, double loss, Error *);
void monitor_follow_loss(Monitor *, double loss);
bool monitor_trial_is_due(const Monitor *, int64_t step);
bool monitor_harm(Monitor *, const StepReport *, Error *);
bool monitor_overflows(Monitor *, const StepReport *, Error *);

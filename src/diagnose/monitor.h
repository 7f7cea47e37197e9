// Decides when a run is failing. A healthy step costs a few comparisons on its record; only a suspicious one
// is probed. Every rank has a watch, and all come to the same alarms.
#pragma once

#include "src/diagnose/alarm.h"
#include "src/report/summary.h"
#include "src/train/trainer.h"

typedef struct {
    Trainer *trainer;
    Alarms alarms;            // also those from before a resume
    int64_t first_step, step; // the first that it sees, and the one that is being judged

    int64_t next_tail_step;
    int64_t skips, next_probe; // a probe that finds nothing doubles the skips until the next
    float peak_scale;          // since the scale was last at rest
    int64_t clean_steps;
    double usual_loss, last_loss, loss_noise;
    double *parameter_sizes; // at the last inspection
} Monitor;

// Collective. End the watch even if this fails.
bool monitor_begin(Monitor *, Trainer *, const Alarms *earlier, Error *);
void monitor_end(Monitor *);

// Whether the next step must not be queued yet: that one is inspected, or decides whether the next is
// counted.
bool monitor_holds_next_step(const Monitor *, int64_t step);
// Collective. Adds to the alarms.
bool monitor_step(Monitor *, const StepReport *, Error *);

// For the rules' own files.

// A new alarm of this step, whose message and remedy are still to be written.
Alarm *monitor_raise(Monitor *, AlarmKind, const char *tensor, double value);
#define ALARM_WRITE(text, ...) snprintf(text, sizeof(text), __VA_ARGS__)

// The power of two that leaves the fullest gradient of that step a factor of `room` below its format's top.
double loss_scale_with_room(const StepRecord *, double room);

// monitor_underflow.c and monitor_overflow.c
bool monitor_underflow(Monitor *, const StepReport *, Error *);
bool monitor_overflows(Monitor *, const StepReport *, Error *);

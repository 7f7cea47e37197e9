// A finding says what is wrong with a run, in figures. The monitor computes findings from counts, and
// wording.c turns each into an alarm's message and remedy. docs/diagnosis.md has the rules.
#pragma once

#include "src/architecture/modules.h"
#include "src/diagnose/alarm.h"
#include "src/train/trainer.h"

// The comments say what a finding's `value` is, and what its `other` figure is.
typedef enum {
    CAUSE_GRADIENTS_UNDERFLOW, // the share that the site flushed; that of the whole backward pass
    CAUSE_TAIL_UNDERFLOWS,     // the share that the site flushed; the gradient's relative error
    CAUSE_FORWARD_OVERFLOW,    // the count of values that are not finite
    CAUSE_BACKWARD_OVERFLOW,   // the same
    CAUSE_SCALE_COLLAPSE,      // the loss scale; the one that it has fallen from
    CAUSE_SATURATION,          // the share that the site clipped
    CAUSE_ZERO_MOMENTS,        // the share of weights whose second moment is zero
    CAUSE_UPDATES_ROUND_AWAY,  // the share of updates that are lost
    CAUSE_EPSILON_SWAMPS,      // the share of weights that stall
    CAUSE_MOMENTS_OVERFLOW,    // the same
    CAUSE_LOSS_SPIKE,          // the loss; the usual loss
    CAUSES,
} Cause;

typedef struct {
    Cause cause;
    TensorId tensor; // the site or the parameter that is most to blame
    double value, other;

    const Site *site;    // This is set if the tensor is a site whose counts show the cause.
    CastCounts counts;   // For an overflow, these are that site's.
    float loss_scale;    // The step used this scale.
    double better_scale; // This one would cure the run. It is 0 if none would.
    double growth; // For a spike, the parameter has grown by this factor. It is 0 if none has grown much.
} Finding;

static inline Finding finding_at(Cause cause, const Site *site, double value) {
    return (Finding){.cause = cause, .tensor = site->id, .value = value, .site = site};
}

// wording.c

AlarmKind cause_alarm_kind(Cause);
// The remedy depends on what the run already does, and on the alarms that it has raised.
Alarm finding_to_alarm(const Finding *, int64_t step, const Trainer *, const Alarms *earlier);

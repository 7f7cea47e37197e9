// A finding says what is wrong with a run, in figures. The monitor computes findings from counts, and
// wording.c turns each into an alarm's message and remedy. docs/diagnosis.md has the rules.
#pragma once

#include "src/architecture/modules.h"
#include "src/diagnose/alarm.h"
#include "src/diagnose/harm.h"

// The comments say what a finding's `value` is, and what its `other` figure is.
typedef enum {
    CAUSE_GRADIENTS_UNDERFLOW, // the share that the site flushed; that of the whole backward pass
    CAUSE_TAIL_UNDERFLOWS,     // the share that the site flushed
    CAUSE_FORWARD_OVERFLOW,    // the count of values that are not finite
    CAUSE_BACKWARD_OVERFLOW,   // the same
    CAUSE_SCALE_COLLAPSE,      // the loss scale; the one that it has fallen from
    CAUSE_SATURATION,          // the share that the site clipped
    CAUSE_ZERO_MOMENTS,        // the share of weights whose second moment is zero
    CAUSE_UPDATES_ROUND_AWAY,  // the share of updates that are lost
    CAUSE_EPSILON_SWAMPS,      // the share of the updates' size that is lost
    CAUSE_MOMENTS_OVERFLOW,    // the same
    CAUSE_LOSS_SPIKE,          // the loss; the usual loss
    CAUSE_LOSS_PLATEAU,        // the loss; the entropy of the tokens' frequencies
    CAUSE_UPDATE_ERROR,        // the error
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
    double growth; // A spike's parameter, or a stale scale's amax, has grown by this factor. It may be 0.
    Harm harm;     // This is what trials have found, if any ran.
} Finding;

static inline Finding finding_at(Cause cause, const Site *site, double value) {
    return (Finding){.cause = cause, .tensor = site->id, .value = value, .site = site};
}

// Wide layers need lower rates, and this one is safe for most.
static inline double safe_learning_rate(const ModelConfig *c) { return 1 / (double)c->width; }

// wording.c

AlarmKind cause_alarm_kind(Cause);
// The remedy depends on what the run already does, and on the alarms that it has raised.
Alarm finding_to_alarm(const Finding *, int64_t step, const Trainer *, const Alarms *earlier);

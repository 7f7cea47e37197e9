// Where a run stands, on the host's side: all that the next step depends on besides the back end's memory.
#pragma once

#include "src/settings/settings.h"

typedef struct {
    int64_t step; // the last one finished
    int64_t updates, skips_in_a_row;
    int64_t rewinds;      // each gives another data order
    int64_t rewound_from; // the latest step that was undone; no spike is injected again up to it
    double usual_loss;    // a moving mean of the losses that were not bad; NaN before the first
    int64_t bad_losses;   // in a row, up to `step`: spikes, or not finite
} TrainingProgress;

TrainingProgress progress_begin(void);
bool loss_is_spike(const Settings *, double loss, double usual_loss);
void progress_advance(TrainingProgress *, const Settings *, double loss, bool skipped);

// A spike calls for a rewind at once. A loss that is not finite changes no weight, so it gets a few tries.
bool progress_needs_rewind(const TrainingProgress *, double loss);

// The latest step whose weights have since given a loss that was not bad.
int64_t progress_last_good_step(const TrainingProgress *);

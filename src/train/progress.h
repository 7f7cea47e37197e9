// This is where a run stands on the host.
// With the back end's memory, it is all that the next step depends on.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t step; // the last one finished
    int64_t updates, skips_in_a_row;
    int64_t rewinds;      // Each gives another data order.
    int64_t rewound_from; // This is the latest step that was undone. No spike is injected again up to it.
    double usual_loss;    // a moving mean of the losses that were not bad; NaN before the first
    int64_t bad_losses;   // So many losses in a row, up to `step`, were spikes or not finite.
} TrainingProgress;

typedef struct {
    double factor; // A spike is a loss of about this many times the usual one.
    bool rewind;   // The run goes back to a checkpoint after a spike.
} SpikeOptions;

TrainingProgress progress_begin(void);
bool loss_is_spike(const SpikeOptions *, double loss, double usual_loss);
void progress_advance(TrainingProgress *, const SpikeOptions *, double loss, bool skipped);

// A spike calls for a rewind at once. A loss that is not finite changes no weight, so it gets a few tries.
bool progress_needs_rewind(const TrainingProgress *, double loss);

// Returns the latest step whose weights have since given a loss that was not bad.
int64_t progress_last_good_step(const TrainingProgress *);

// A step's forward and backward passes, run once more for the sake of what their casts count. A probe leaves
// the gradients in the model, and no trace in the training.
#pragma once

#include "src/train/trainer.h"

typedef struct {
    int64_t step;     // whose batch it takes
    float loss_scale; // 0 for the current one
    bool wide;        // also watch the sites that are fp32
    bool histograms;  // the trainer must have been opened with --trace-every
} ProbeOptions;

// The arrays have an element per site, with the counts of all ranks.
typedef struct {
    const Model *model;
    SiteState *sites;
    float *scales; // of the tensor; 1 without
    HistogramBin (*histograms)[HISTOGRAM_BINS];
    float loss_scale;
    double loss;
} Probe;

// Collective. Free the probe even if this fails.
bool probe_run(Probe *, Trainer *, ProbeOptions, Error *);
void probe_free(Probe *);

// The first site, in the order of the passes, whose values are not all finite; or -1.
int64_t probe_first_overflow(const Probe *);
// What a step with these counts would report of its casts.
StepRecord probe_record(const Probe *);

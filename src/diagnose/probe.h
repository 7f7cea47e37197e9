// A probe runs a step's forward and backward passes once more, in order to read what every cast counts.
// It leaves its gradients in the model, and no trace in the training.
#pragma once

#include "src/train/trainer.h"

typedef struct {
    int64_t step;         // The probe takes this step's batch.
    float loss_scale;     // 0 for the current one
    bool with_fp32_sites; // The sites that are not rounded count too.
    bool histograms;      // This needs a trainer that was opened for tracing.
} ProbeOptions;

// The arrays have an element per site, with the counts of all ranks.
typedef struct {
    const Model *model;
    SiteState *sites;
    float *scales; // the tensor scales, or 1
    HistogramBin (*histograms)[HISTOGRAM_BINS];
    float loss_scale;
    double loss;
} Probe;

// Collective. Free the probe even if this fails.
bool probe_run(Probe *, Trainer *, ProbeOptions, Error *);
void probe_free(Probe *);

// Returns the first site, in the order of the passes, whose values are not all finite, or else -1.
int64_t probe_first_overflow(const Probe *);
// Returns what a step with these counts would report of its casts.
StepRecord probe_record(const Probe *);

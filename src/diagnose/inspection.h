// An inspection estimates what the optimizer does to the weights, from a few elements of every parameter.
#pragma once

#include "src/train/optimizer.h"

typedef struct {
    double share;   // over the whole model
    TensorId worst; // the parameter that adds most to it
} Estimate;

typedef struct {
    Estimate lost_updates; // the share of the wanted updates that leave their weight as it was
    Estimate zero_moments; // the share of the weights with a gradient whose second moment is 0
    Estimate stalled;      // the share of their updates' size that epsilon or an infinite moment takes
    bool infinite_moments;
    double growth; // the largest factor on any parameter's RMS since the inspection before
    TensorId grown;
} Inspection;

// Collective. `sizes` has each parameter's RMS, or 0, and is brought up to date.
bool inspect_optimizer(Inspection *, double *sizes, const Optimizer *, int64_t updates, double lr, Error *);

// What the optimizer does to the weights, judged on the host from a few elements of every parameter.
#pragma once

#include "src/train/trainer.h"

// A share of the whole model, and the parameter that adds most to it.
typedef struct {
    double share;
    char parameter[64];
} Finding;

typedef struct {
    Finding lost_updates; // of those that Adam asks for, the ones that leave their weight as it was
    Finding zero_moments; // of the weights that have had a gradient, those whose second moment is 0
    Finding stalled;      // of the same, those that no gradient of their usual size would move
    bool infinite_moments;
    double growth; // the largest factor on a parameter's RMS since the inspection before
    char grown[64];
} Inspection;

// Collective. `sizes` has each parameter's RMS, or 0, and is brought up to date.
bool inspect_optimizer(Inspection *, double *sizes, Trainer *, double lr, Error *);

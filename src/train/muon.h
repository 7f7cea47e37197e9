// Muon (Jordan et al., 2024) moves a matrix along its momentum, with all singular values set to about 1.
// This is torch.optim.Muon with its defaults and adjust_lr_fn="match_rms_adamw".
#pragma once

#include "kernels/backend.h"
#include "src/architecture/parameters.h"

#define ADAMW_RMS 0.2 // the usual RMS of AdamW's update, in units of the learning rate

// All matrices share this memory, one after the other.
typedef struct {
    Format format; // The iteration's matrices are stored in it.
    float *wide;   // an fp32 product
    void *x, *gram, *polynomial;
    GradientStats *norm;
} Muon;

Muon muon_plan(Arena *, const ModelConfig *, Format);
// Updates one matrix. `arrays` has the optimizer's arrays and the step, and this fills in the rest.
void muon_update(const Muon *, Backend *, const Parameter *, MuonMatrix arrays);

// A pass is one trip of some sequences through the model: forward only, or forward and backward.
// R is its number of rows, which is sequences times context. D is the width, F the MLP's, and V the
// vocabulary size. Attention has H query heads and G key-value heads, of S values each.
#pragma once

#include "src/ranks/exchange.h"

typedef struct Model Model;

// This says which casts count what they lose. Counting never changes a value.
typedef enum {
    COUNT_NOTHING,
    COUNT_NEEDED,     // Only the casts count whose scales or whose skip decision depend on it.
    COUNT_ROUNDINGS,  // Every cast counts.
    COUNT_EVERYTHING, // The sites that are fp32 count too, through a cast that changes no value.
} Counting;

typedef struct {
    Backend *backend;
    const Model *model;
    const int32_t *inputs, *targets; // [R]
    int64_t rows;
    int64_t position; // With a key-value cache, the rows are one sequence's tokens from this position on.
    double *loss_sum; // The tokens' losses are added to it.

    // The rest is for a pass that goes on backward.
    bool training;
    Counting counting;
    const int32_t *order;      // [R] row indices, stably sorted by their inputs
    bool overwrites;           // The pass is a step's first, so it replaces the gradients that it finds.
    float gradient_factor;     // This multiplies each token's loss, as the loss scale does.
    float z_loss;              // What is differentiated has so much of the squared logsumexp added.
    uint64_t salt;             // This gives each pass of a step its own stochastic roundings.
    bool scales_are_ready;     // No delayed scale has to measure its tensor.
    bool histories_are_empty;  // Every delayed scale has to measure its tensor.
    const Exchange *amaxes_to; // If set, a measured amax is the largest of all ranks.
    Exchange *gradients_to;    // If set, it is told of each layer whose gradients are complete.
} Pass;

// Returns the cast as this pass makes it, which is with its counters or without.
static inline Cast pass_cast(const Pass *pass, Cast cast) {
    // A format without an infinity hides an overflow, so only its counts can skip the step.
    const Counting needed = format_specials(cast.format) == SPECIALS_NONE ? COUNT_NEEDED : COUNT_ROUNDINGS;
    if (pass->counting < needed) cast.counts = NULL;
    if (pass->counting == COUNT_EVERYTHING && cast.counts && cast.format == FORMAT_FP32)
        cast.format = format_in_fp32(FORMAT_FP32);
    return cast;
}

// Returns the part of an activation that this pass uses.
static inline Tensor pass_tensor(const Pass *pass, Tensor t) {
    t.rows = pass->rows;
    t.cast = pass_cast(pass, t.cast);
    return t;
}

// This file has the state that steps share, and the decisions that end a step: whether to skip the update,
// and what the next scales are. The state lives in the back end's memory and holds no pointer, so a step
// never waits for the host to decide.
#pragma once

#include <float.h>

#include "kernels/numerics/adamw.h"
#include "kernels/numerics/counts.h"
#include "kernels/numerics/loss_scaler.h"
#include "kernels/numerics/scaling.h"
#include "kernels/numerics/schedule.h"
#include "kernels/numerics/suspects.h"

// These rules are fixed for a whole run.
typedef struct {
    Schedule schedule;
    ScalerRule scaler;
    AdamRule adam;
    double clip_norm; // 0 for no clipping
} StepRules;

// These statistics describe the parameter gradients, while they are still multiplied by the loss scale.
typedef struct {
    uint64_t zeros, nans, infinities;
    double sum_squares;
} GradientStats;

NUMERIC void gradient_stats_add(GradientStats *sum, const GradientStats *part) {
    sum->zeros += part->zeros;
    sum->nans += part->nans;
    sum->infinities += part->infinities;
    sum->sum_squares += part->sum_squares;
}

// A site is one place in the model where a cast is made and counted.
typedef struct {
    CastCounts counts;   // the counts of the step in progress
    bool of_gradient;    // whether the site casts a gradient
    bool of_parameter;   // whether it casts a parameter, in which case every rank makes the same cast
    bool saturates;      // whether its overflows are clipped and reported as saturations
    int32_t scale_index; // the index of its DelayedScale, or -1 for an unscaled cast
    Format format;
    bool has_blocks; // whether it has block scales, in which case its amax says nothing about harm
} SiteState;

// A finished step reports this record to the host.
typedef struct {
    double loss_sum; // the sum of the losses of the step's tokens
    GradientStats gradients;
    uint64_t gradient_casts, gradient_flushes; // non-zero gradient values cast, and those that became zero
    uint64_t saturations;                      // values that scaled casts clipped
    Suspects suspects;
    double grad_norm, lr;
    float loss_scale;
    bool skipped;
    bool measured; // whether some cast had to measure its tensor, because its delayed scale was not ready
} StepRecord;

typedef struct {
    LossScaler scaler;
    double lr_factor;        // a factor on the scheduled learning rate: 1, until a rewind lowers it
    int64_t updates;         // Adam's step count
    double loss_sum;         // the sum of losses of the step in progress
    GradientStats gradients; // the gradient statistics of the step in progress
    AdamStep adam;
    StepRecord record;
} StepState;

// These are copies of every rank's StepState and sites, this rank's included. A single rank has `count` 0.
typedef struct {
    const char *states;
    int64_t stride, sites_offset; // bytes from one rank's copy to the next, and from its start to its sites
    int count;
} Peers;

// This function and the next replace a rank's own statistics with the totals of all, added in rank order.
NUMERIC void step_merge_state(StepState *state, Peers peers) {
    if (peers.count == 0) return;
    state->loss_sum = 0;
    memset(&state->gradients, 0, sizeof state->gradients);
    for (int r = 0; r < peers.count; r++) {
        const StepState *theirs = (const StepState *)(peers.states + r * peers.stride);
        state->loss_sum += theirs->loss_sum;
        gradient_stats_add(&state->gradients, &theirs->gradients);
    }
}

NUMERIC void step_merge_site(SiteState *site, int64_t index, Peers peers) {
    if (peers.count == 0 || site->of_parameter) return;
    memset(&site->counts, 0, sizeof site->counts);
    for (int r = 0; r < peers.count; r++)
        cast_counts_add(
            &site->counts,
            &((const SiteState *)(peers.states + r * peers.stride + peers.sites_offset))[index].counts);
}

NUMERIC float step_site_scale(const SiteState *site, const DelayedScale *scales) {
    return site->scale_index >= 0 ? 1 / scales[site->scale_index].inverse_scale : 1;
}

NUMERIC bool step_site_measures(const SiteState *site, const DelayedScale *scales) {
    return site->scale_index >= 0 && scales[site->scale_index].length > 0 &&
           !delayed_scale_ready(&scales[site->scale_index]);
}

NUMERIC void step_judge_site(Suspects *s, const SiteState *site, int64_t index, float scale) {
    const CastCounts *c = &site->counts;
    if (c->nonzero == 0 || site->has_blocks) return;
    if (site->saturates)
        s->saturation =
            suspect_worse(s->saturation, suspect_of(harmful_clips(c, site->format, scale), index));
    if (!site->of_gradient) return;
    s->underflow = suspect_worse(s->underflow, suspect_of(harmful_flushes(c, site->format, scale), index));
    if (site->scale_index < 0)
        s->fullest = suspect_worse(
            s->fullest, suspect_of(float_from_bits(c->amax_bits) / format_largest(site->format), index));
}

// Adds a site to the step's record. `scale` is what its cast multiplied by.
NUMERIC void step_record_site(StepRecord *record, const SiteState *site, int64_t index, float scale) {
    step_judge_site(&record->suspects, site, index, scale);
    if (site->of_gradient) {
        record->gradient_casts += site->counts.nonzero;
        record->gradient_flushes += site->counts.flushed;
    }
    if (site->saturates) {
        record->saturations += site->counts.overflowed;
        record->skipped |= site->counts.nonfinite > 0; // saturation hides an infinity from the gradients
    }
}

// Completes a record that holds the sites' totals, and prepares the update.
NUMERIC void step_decide(StepState *state, StepRecord record, const StepRules *rules) {
    record.loss_sum = state->loss_sum;
    record.gradients = state->gradients;
    record.loss_scale = state->scaler.scale;
    record.grad_norm = sqrt(state->gradients.sum_squares) / record.loss_scale;
    record.lr = schedule_lr(&rules->schedule, state->updates + 1) * state->lr_factor;
    // A step is skipped if its gradient norm is infinite or NaN, or overflows fp32 once it is unscaled.
    record.skipped |= !(record.grad_norm <= FLT_MAX);
    if (!record.skipped) {
        state->adam = adam_step(&rules->adam, ++state->updates, record.lr);
        state->adam.unscale = 1 / record.loss_scale;
        if (rules->clip_norm > 0)
            state->adam.clip = (float)fmin(1.0, rules->clip_norm / (record.grad_norm + 1e-6));
    }
    loss_scaler_update(&state->scaler, &rules->scaler, record.skipped);
    state->record = record;
    state->loss_sum = 0;
    memset(&state->gradients, 0, sizeof state->gradients);
}

// Readies a site for the next step. A skipped step's amaxes are dropped: downstream of a saturated infinity
// they are finite but huge, and one of them would spoil a scale for the length of its history.
NUMERIC void step_reset_site(SiteState *site, DelayedScale *scales, bool skipped) {
    if (site->scale_index >= 0) scales[site->scale_index].peer_amax = 0;
    if (site->scale_index >= 0 && !skipped)
        delayed_scale_record(&scales[site->scale_index], site->counts.amax_bits);
    memset(&site->counts, 0, sizeof site->counts);
}

// Underflow. The counts show a tensor that has sunk as a whole. Whether the loss of a mere tail does harm
// depends on the weights, so that is measured: GPT-2's embeddings share a large component, which drops out of
// the backward pass only as long as each token's logit gradients sum to zero.
#include <stdlib.h>

#include "src/base/format_names.h"
#include "src/diagnose/monitor.h"
#include "src/diagnose/probe.h"
#include "src/ranks/ranks.h"

enum { UNDERFLOW_STEPS = 3, ROOM = 64 };
enum { FIRST_TAIL_STEP = 8, TAIL_EVERY = 1024 };
#define SUSPICIOUS_TAIL 0.1 // of all non-zero gradients; the default model flushes 5%

static void advise_on_underflow(Alarm *a, const Recipe *recipe, const Site *site, const StepRecord *r) {
    const double scale = loss_scale_with_room(r, ROOM);
    if (site->scaling != SCALING_NONE || scale <= r->loss_scale || scale >= LOSS_SCALE_MAX)
        ALARM_WRITE(a->remedy,
                    "give %s block scales or a format with more range in a recipe file, or train with "
                    "--recipe bf16",
                    site->name);
    else if (recipe->features & RECIPE_LOSS_SCALER)
        ALARM_WRITE(a->remedy,
                    "start with --loss-scale %.15g, or let the scale grow sooner with a lower "
                    "--growth-interval",
                    scale);
    else if (recipe->from_file || format_exponent_bits(site->format) == 8)
        ALARM_WRITE(a->remedy,
                    "put \"loss_scaling\": \"dynamic\" into a recipe file, and start with "
                    "--loss-scale %.15g",
                    scale);
    else
        ALARM_WRITE(a->remedy,
                    "train with --recipe fp16_scaler --loss-scale %.15g, or with --recipe bf16, which "
                    "needs no scale",
                    scale);
}

// A resumed run may know of an alarm that it has yet to reach. It then counts the steps that led there again.
static bool raised_earlier(const Monitor *w) {
    for (int i = 0; i < w->alarms.count; i++)
        if (w->alarms.items[i].kind == ALARM_UNDERFLOW) return w->alarms.items[i].step < w->step;
    return false;
}

static void monitor_sunk_tensors(Monitor *w, const StepRecord *r) {
    int64_t *in_a_row = &w->trainer->underflowing_steps;
    *in_a_row = r->suspects.underflow && !raised_earlier(w) ? *in_a_row + 1 : 0;
    if (*in_a_row < UNDERFLOW_STEPS) return;
    *in_a_row = 0;
    if (alarms_have(&w->alarms, ALARM_UNDERFLOW)) return;
    const Model *m = &w->trainer->model;
    const Site *site = &m->sites[suspect_site(r->suspects.underflow)];
    Alarm *a = monitor_raise(w, ALARM_UNDERFLOW, site->name, suspect_figure(r->suspects.underflow));
    ALARM_WRITE(
        a->message,
        "%.0f%% of the non-zero gradients in %s are too small for %s and become zero, as do %.0f%% in the "
        "whole backward pass",
        100 * a->value, site->name, format_name(site->format).text,
        100 * (double)r->gradient_flushes / (double)r->gradient_casts);
    advise_on_underflow(a, m->recipe, site, r);
}

// Delayed scales would not follow a probe's loss scale.
static bool loss_scale_could_help(const Model *m) {
    bool narrow = false;
    for (int64_t i = 0; i < m->state.site_count; i++) {
        const Site *site = &m->sites[i];
        if (strncmp(site_role(site), "grad_", 5) != 0) continue;
        if (site->scaling == SCALING_DELAYED) return false;
        narrow |= site->scaling == SCALING_NONE && format_exponent_bits(site->format) < 8;
    }
    return narrow;
}

// The gradients of the biases and norms, one after the other. They are few, and lie all along the pass.
static bool read_vectors(float *values, const Trainer *t, Error *error) {
    for (Parameter p = {0}; parameter_next(&p, &t->model.config);) {
        if (p.rank != 1) continue;
        if (!t->backend->download(t->backend, values, t->model.gradients + p.offset,
                                  p.cols * (int64_t)sizeof *values, error))
            return ranks_abort(error);
        values += p.cols;
    }
    return true;
}

// Repeats the step's batch at its own loss scale, which fills `own`, and at one with room for the tail.
static bool measure_tail(double *relative_error, Probe *own, Monitor *w, const StepRecord *r, Error *error) {
    Trainer *t = w->trainer;
    int64_t count = 0;
    for (Parameter p = {0}; parameter_next(&p, &t->model.config);) count += p.rank == 1 ? p.cols : 0;
    float *low = allocate(2 * (size_t)count, sizeof *low), *high = low + count;
    const double scale = loss_scale_with_room(r, ROOM);
    Probe roomy = {0};
    const bool read =
        probe_run(own, t, (ProbeOptions){.step = w->step, .loss_scale = r->loss_scale}, error) &&
        read_vectors(low, t, error) &&
        probe_run(&roomy, t, (ProbeOptions){.step = w->step, .loss_scale = (float)scale}, error) &&
        read_vectors(high, t, error);
    double errors = 0, squares = 0;
    for (int64_t i = 0; i < count; i++) {
        const double right = high[i] / scale, wrong = low[i] / (double)r->loss_scale;
        errors += (wrong - right) * (wrong - right), squares += right * right;
    }
    probe_free(&roomy);
    free(low);
    if (!read) return false;
    errors = ranks_sum(errors);
    *relative_error = sqrt(errors / ranks_sum(squares));
    return true;
}

static void raise_tail(Monitor *w, const Probe *p, const StepRecord *r, double relative_error) {
    int64_t worst = 0;
    uint64_t most = 0;
    for (int64_t i = 0; i < p->model->state.site_count; i++)
        if (p->sites[i].of_gradient && !p->sites[i].has_blocks && p->sites[i].counts.flushed > most)
            worst = i, most = p->sites[i].counts.flushed;
    if (most == 0) return;
    const Site *site = &p->model->sites[worst];
    Alarm *a =
        monitor_raise(w, ALARM_UNDERFLOW, site->name, (double)most / (double)p->sites[worst].counts.nonzero);
    ALARM_WRITE(a->message,
                "%.0f%% of the non-zero gradients in %s are too small for %s and become zero, and a larger "
                "loss scale changes the gradient by %.0f%%",
                100 * a->value, site->name, format_name(site->format).text, 100 * relative_error);
    advise_on_underflow(a, p->model->recipe, site, r);
}

static bool monitor_tails(Monitor *w, const StepRecord *r, bool holds_next_step, Error *error) {
    // Measuring needs the weights as this step has left them, with no other queued behind it.
    if (w->step < max_i64(FIRST_TAIL_STEP, w->next_tail_step) || !holds_next_step) return true;
    w->next_tail_step = w->step + TAIL_EVERY;
    if ((double)r->gradient_flushes <= SUSPICIOUS_TAIL * (double)r->gradient_casts ||
        loss_scale_with_room(r, ROOM) <= r->loss_scale || !loss_scale_could_help(&w->trainer->model))
        return true;
    Probe probe = {0};
    double relative_error = 0;
    const bool measured = measure_tail(&relative_error, &probe, w, r, error);
    if (measured && relative_error > UNDERFLOW_ERROR) raise_tail(w, &probe, r, relative_error);
    probe_free(&probe);
    return measured;
}

bool monitor_underflow(Monitor *w, const StepReport *report, Error *error) {
    if (!report->counted) return true;
    const bool holds_next_step = monitor_holds_next_step(w, w->step); // before the counting changes
    monitor_sunk_tensors(w, &report->record);
    return alarms_have(&w->alarms, ALARM_UNDERFLOW) ||
           monitor_tails(w, &report->record, holds_next_step, error);
}

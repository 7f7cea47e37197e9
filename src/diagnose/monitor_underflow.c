// Finds gradients that underflow. The counts show a tensor that has sunk as a whole.
// Whether the loss of only its smallest values, its tail, does harm depends on the weights,
// so that is measured. GPT-2's embeddings, for example, share a large component,
// which only cancels as long as each token's logit gradients sum to zero.
#include <stdlib.h>

#include "src/diagnose/monitor.h"
#include "src/diagnose/probe.h"
#include "src/ranks/ranks.h"

enum { UNDERFLOW_STEPS = 3, ROOM = 64 };
enum { FIRST_TAIL_STEP = 8, TAIL_EVERY = 1024 };
#define SUSPICIOUS_TAIL 0.1 // This is a share of all non-zero gradients. The default model flushes 5%.

static void raise_underflow(Monitor *m, Finding f, const StepRecord *r) {
    const double scale = loss_scale_with_room(r, ROOM);
    const bool scale_helps =
        f.site->scaling == SCALING_NONE && scale > r->loss_scale && scale < LOSS_SCALE_MAX;
    f.better_scale = scale_helps ? scale : 0;
    monitor_raise(m, f);
}

// A resumed run may know of an alarm that it has yet to reach. It then counts the steps that led there again.
static bool raised_before_this_step(const Monitor *m) {
    for (const Alarm *a = m->alarms.items; a < m->alarms.items + m->alarms.count; a++)
        if (a->kind == ALARM_UNDERFLOW) return a->step < m->step;
    return false;
}

static void find_sunk_tensor(Monitor *m, const StepRecord *r) {
    int64_t *in_a_row = &m->trainer->underflowing_steps;
    *in_a_row = r->suspects.underflow && !raised_before_this_step(m) ? *in_a_row + 1 : 0;
    if (*in_a_row < UNDERFLOW_STEPS) return;
    *in_a_row = 0;
    const Site *site = &m->trainer->model.sites[suspect_site(r->suspects.underflow)];
    Finding f = finding_at(CAUSE_GRADIENTS_UNDERFLOW, site, suspect_figure(r->suspects.underflow));
    f.other = (double)r->gradient_flushes / (double)r->gradient_casts;
    raise_underflow(m, f, r);
}

static bool loss_scale_could_help(const Model *model) {
    bool lacks_range = false;
    for (const Site *site = model->sites; site < model->sites + model->state.site_count; site++) {
        if (!ROLES[site->id.role].is_gradient) continue;
        if (site->scaling == SCALING_DELAYED)
            return false; // Its scale would not follow a probe's loss scale.
        lacks_range |= site->scaling == SCALING_NONE && format_exponent_bits(site->format) < 8;
    }
    return lacks_range;
}

// Probes the step's batch, and reads the gradients of the biases and norms.
// They are few, and lie all along the pass.
static bool probe_vectors(Probe *probe, float *values, const Monitor *m, float loss_scale, Error *error) {
    Trainer *t = m->trainer;
    if (!probe_run(probe, t, (ProbeOptions){.step = m->step, .loss_scale = loss_scale}, error)) return false;
    for (Parameter p = {0}; parameter_next(&p, &t->model.config);) {
        if (p.rank != 1) continue;
        if (!t->backend->download(t->backend, values, t->model.gradients + p.offset,
                                  p.cols * (int64_t)sizeof *values, error))
            return ranks_abort(error);
        values += p.cols;
    }
    return true;
}

// Compares the gradients at the step's own loss scale,
// whose probe fills `own`, with those at a much larger one.
static bool measure_tail(double *relative_error, Probe *own, const Monitor *m, const StepRecord *r,
                         Error *error) {
    int64_t count = 0;
    for (Parameter p = {0}; parameter_next(&p, &m->trainer->model.config);) count += p.rank == 1 ? p.cols : 0;
    float *low = allocate(2 * (size_t)count, sizeof *low), *high = low + count;
    const double scale = loss_scale_with_room(r, ROOM);
    Probe larger = {0};
    const bool read = probe_vectors(own, low, m, r->loss_scale, error) &&
                      probe_vectors(&larger, high, m, (float)scale, error);
    double errors = 0, squares = 0;
    for (int64_t i = 0; i < count; i++) {
        const double right = high[i] / scale, wrong = low[i] / (double)r->loss_scale;
        errors += (wrong - right) * (wrong - right);
        squares += right * right;
    }
    probe_free(&larger);
    free(low);
    if (!read) return false;
    errors = ranks_sum(errors);
    *relative_error = sqrt(errors / ranks_sum(squares));
    return true;
}

static void raise_tail(Monitor *m, const Probe *p, const StepRecord *r, double relative_error) {
    const SiteState *worst = NULL;
    for (const SiteState *s = p->sites; s < p->sites + p->model->state.site_count; s++)
        if (s->of_gradient && !s->has_blocks && s->counts.flushed > (worst ? worst->counts.flushed : 0))
            worst = s;
    if (!worst) return;
    Finding f = finding_at(CAUSE_TAIL_UNDERFLOWS, &p->model->sites[worst - p->sites],
                           (double)worst->counts.flushed / (double)worst->counts.nonzero);
    f.other = relative_error;
    raise_underflow(m, f, r);
}

static bool find_lost_tail(Monitor *m, const StepRecord *r, Error *error) {
    m->next_tail_step = m->step + TAIL_EVERY;
    if ((double)r->gradient_flushes <= SUSPICIOUS_TAIL * (double)r->gradient_casts ||
        loss_scale_with_room(r, ROOM) <= r->loss_scale || !loss_scale_could_help(&m->trainer->model))
        return true;
    Probe probe = {0};
    double relative_error = 0;
    const bool measured = measure_tail(&relative_error, &probe, m, r, error);
    if (measured && relative_error > UNDERFLOW_ERROR) raise_tail(m, &probe, r, relative_error);
    probe_free(&probe);
    return measured;
}

bool monitor_underflow(Monitor *m, const StepReport *report, Error *error) {
    if (!report->counted) return true;
    // A probe needs the weights as this step has left them, with no other step queued behind it.
    const bool may_probe = monitor_holds_next_step(m, m->step);
    find_sunk_tensor(m, &report->record);
    const bool tail_is_due = m->step >= max_i64(FIRST_TAIL_STEP, m->next_tail_step);
    if (!may_probe || !tail_is_due || monitor_has_raised(m, CAUSE_TAIL_UNDERFLOWS)) return true;
    return find_lost_tail(m, &report->record, error);
}

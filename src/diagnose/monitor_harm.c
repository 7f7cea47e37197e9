// Finds roundings that harm the update. Trials measure that early and at growing intervals, and also when a
// step's counts point at a site. The counts then give the harm its kind.
#include "src/diagnose/monitor.h"
#include "src/diagnose/probe.h"
#include "src/ranks/ranks.h"

enum { UNDERFLOW_STEPS = 3, ROOM = 64 };
#define WHOLE_TENSOR 0.99
enum { FIRST_TRIAL_STEP = 8, TRIAL_GROWTH = 3 };

static const Site *site_of(const Monitor *m, Suspect suspect) {
    return &m->trainer->model.sites[suspect_site(suspect)];
}

static bool examine(Finding *f, Monitor *m, const StepRecord *r, bool certain, Error *error) {
    const double scale = loss_scale_with_room(r, ROOM);
    const Evidence evidence = {
        .loss_scale = r->loss_scale, .larger_scale = scale, .suspect = f->site, .certain = certain};
    f->loss_scale = r->loss_scale;
    // The trials leave a cluster's messages out, so there the counts have to do.
    const bool is_message = f->site && ROLES[f->tensor.role].format_flag;
    if (!is_message && !harm_measure(&f->harm, m->trainer, evidence, error)) return false;
    f->better_scale = f->harm.better_scale;
    if (f->harm.measured || !f->site) return true;
    f->harm.harmful = true;
    const bool scale_helps =
        f->site->scaling == SCALING_NONE && scale > r->loss_scale && scale < LOSS_SCALE_MAX;
    f->better_scale = scale_helps ? scale : 0;
    return true;
}

// Counts that a trial has found harmless are looked at again once the run is twice as old.
static bool follow_suspect(Monitor *m, Finding f, const StepRecord *r, bool certain, Error *error) {
    if (!certain && m->step < m->next_suspect_step) return true;
    if (!examine(&f, m, r, certain, error)) return false;
    if (f.harm.harmful)
        monitor_raise(m, f);
    else
        m->next_suspect_step = 2 * m->step;
    return true;
}

// A resumed run may know of an alarm that it has yet to reach. It then counts the steps that led there again.
static bool raised_before_this_step(const Monitor *m) {
    for (const Alarm *a = m->alarms.items; a < m->alarms.items + m->alarms.count; a++)
        if (a->kind == ALARM_UNDERFLOW) return a->step < m->step;
    return false;
}

// A tensor that has sunk as a whole is harm. If it keeps its largest values, those may be enough.
static bool find_underflow(Monitor *m, const StepRecord *r, Error *error) {
    int64_t *in_a_row = &m->trainer->underflowing_steps;
    *in_a_row = r->suspects.underflow && !raised_before_this_step(m) ? *in_a_row + 1 : 0;
    if (*in_a_row < UNDERFLOW_STEPS) return true;
    *in_a_row = 0;
    Finding f = finding_at(CAUSE_GRADIENTS_UNDERFLOW, site_of(m, r->suspects.underflow),
                           suspect_figure(r->suspects.underflow));
    f.other = (double)r->gradient_flushes / (double)r->gradient_casts;
    return follow_suspect(m, f, r, f.site->scaling == SCALING_NONE && f.value >= WHOLE_TENSOR, error);
}

// The history now holds the amax that was clipped, and its other entries show what the scale had expected.
static bool find_margin(Finding *f, const Monitor *m, Error *error) {
    const Trainer *t = m->trainer;
    SiteState state;
    DelayedScale scale;
    if (!t->backend->download(t->backend, &state, &t->model.state.sites[f->site - t->model.sites],
                              sizeof state, error) ||
        !t->backend->download(t->backend, &scale, &t->model.state.scales[state.scale_index], sizeof scale,
                              error))
        return ranks_abort(error);
    const float amax = float_from_bits(scale.largest);
    float expected = 0;
    for (const uint32_t *entry = scale.history; entry < scale.history + scale.length; entry++)
        if (float_from_bits(*entry) <= amax / SATURATION_OVERSHOOT)
            expected = fmaxf(expected, float_from_bits(*entry));
    f->growth = expected > 0 ? amax / expected : SATURATION_OVERSHOOT;
    return true;
}

// A stale scale is gone by the next step, so no trial could see it.
static bool find_saturation(Monitor *m, const StepRecord *r, Error *error) {
    if (!r->suspects.saturation || monitor_has_raised(m, CAUSE_SATURATION)) return true;
    Finding f = finding_at(CAUSE_SATURATION, site_of(m, r->suspects.saturation),
                           suspect_figure(r->suspects.saturation));
    if (f.site->scaling != SCALING_DELAYED) return follow_suspect(m, f, r, false, error);
    if (!find_margin(&f, m, error)) return false;
    monitor_raise(m, f);
    return true;
}

// If a larger loss scale is the cure, a cast has flushed a tail that matters. GPT-2's embeddings, for
// example, share a large component, which only cancels as long as each token's logit gradients sum to zero.
static bool name_the_tail(Finding *f, Monitor *m, Error *error) {
    Probe p;
    const bool probed =
        probe_run(&p, m->trainer, (ProbeOptions){.step = m->step, .loss_scale = f->loss_scale}, error);
    const SiteState *worst = NULL;
    for (const SiteState *s = p.sites; probed && s < p.sites + p.model->state.site_count; s++)
        if (s->of_gradient && !s->has_blocks && (!worst || s->counts.flushed > worst->counts.flushed))
            worst = s;
    if (worst) {
        f->cause = CAUSE_TAIL_UNDERFLOWS;
        f->site = &p.model->sites[worst - p.sites];
        f->tensor = f->site->id;
        f->value = (double)worst->counts.flushed / fmax(1, (double)worst->counts.nonzero);
    }
    probe_free(&p);
    return probed;
}

bool monitor_trial_is_due(const Monitor *m, int64_t step) {
    const Trainer *t = m->trainer;
    const bool is_known =
        monitor_has_raised(m, CAUSE_UPDATE_ERROR) || monitor_has_raised(m, CAUSE_TAIL_UNDERFLOWS);
    return !is_known && !recipe_rounds_nothing(t->model.recipe) && trainer_counts(t, step) &&
           step >= max_i64(t->options->branched_after + FIRST_TRIAL_STEP, m->next_trial_step);
}

static bool find_update_error(Monitor *m, const StepRecord *r, Error *error) {
    const int64_t start = m->trainer->options->branched_after;
    m->next_trial_step = start + TRIAL_GROWTH * (m->step - start);
    Finding f = {.cause = CAUSE_UPDATE_ERROR};
    if (!examine(&f, m, r, false, error)) return false;
    // A model that has blown up is sensitive even to bf16, which is then not the cause.
    const bool is_wide = format_exponent_bits(f.harm.format) == 8 && format_bits(f.harm.format) >= 16;
    const bool blew_up = monitor_has_raised(m, CAUSE_LOSS_SPIKE) || monitor_has_raised(m, CAUSE_LOSS_PLATEAU);
    // Updates that epsilon alone divides blow it up far more, until 8 bits in blocks are too few as well.
    const bool is_sound = f.harm.has_blocks && format_bits(f.harm.format) >= 8;
    if (!f.harm.harmful || (is_wide && blew_up) || (is_sound && monitor_has_raised(m, CAUSE_ZERO_MOMENTS)))
        return true;
    f.tensor = f.harm.site;
    f.value = f.harm.error;
    if (f.better_scale > 0 && !name_the_tail(&f, m, error)) return false;
    monitor_raise(m, f);
    return true;
}

bool monitor_harm(Monitor *m, const StepReport *report, Error *error) {
    const StepRecord *r = &report->record;
    if (report->counted && !find_underflow(m, r, error)) return false;
    if (!find_saturation(m, r, error)) return false;
    return !report->counted || !monitor_trial_is_due(m, m->step) || find_update_error(m, r, error);
}

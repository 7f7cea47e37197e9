// Chooses what to look at after each step, and finds saturation, spikes and the optimizer's faults.
#include "src/diagnose/monitor.h"

#include <stdlib.h>

#include "src/diagnose/inspection.h"

enum { INSPECT_EVERY = 256 };
#define STAGNATION_SHARE 0.5
#define STALLED_SHARE 0.9
#define ZERO_MOMENT_SHARE 0.1
#define SPIKE_NOISES 6.0 // A spike is also this many times the usual change from one step to the next.
#define NEW_NOISE_WEIGHT 0.1
#define BLAMED_GROWTH 2.0

static bool inspect(Inspection *seen, Monitor *m, double lr, Error *error) {
    return inspect_optimizer(seen, m->parameter_sizes, &m->trainer->optimizer, m->trainer->progress.updates,
                             lr, error);
}

bool monitor_begin(Monitor *m, Trainer *t, bool enabled, const Alarms *earlier, Error *error) {
    *m = (Monitor){.trainer = t,
                   .enabled = enabled,
                   .alarms = *earlier,
                   .first_step = t->progress.step + 1,
                   .usual_loss = t->progress.usual_loss,
                   .last_loss = NAN,
                   .parameter_sizes = allocate((size_t)parameter_tensors(&t->model.config), sizeof(double))};
    Inspection only_for_the_sizes;
    if (enabled) return inspect(&only_for_the_sizes, m, 0, error);
    t->underflowing_steps = 0; // No alarm is left to decide.
    return true;
}

void monitor_end(Monitor *m) { free(m->parameter_sizes); }

void monitor_raise(Monitor *m, Finding finding) {
    const Alarm alarm = finding_to_alarm(&finding, m->step, m->trainer, &m->alarms);
    alarms_add(&m->alarms, &alarm);
}

double loss_scale_with_room(const StepRecord *r, double room) {
    const double scale = exp2(floor(log2(r->loss_scale / room / suspect_figure(r->suspects.fullest))));
    return fmin(fmax(scale, LOSS_SCALE_MIN), LOSS_SCALE_MAX);
}

static void find_saturation(Monitor *m, const StepRecord *r) {
    if (!r->suspects.saturation || monitor_has_raised(m, CAUSE_SATURATION)) return;
    const Site *site = &m->trainer->model.sites[suspect_site(r->suspects.saturation)];
    Finding f = finding_at(CAUSE_SATURATION, site, suspect_figure(r->suspects.saturation));
    f.loss_scale = r->loss_scale;
    monitor_raise(m, f);
}

static Finding finding_of(Cause cause, Estimate estimate) {
    return (Finding){.cause = cause, .tensor = estimate.worst, .value = estimate.share};
}

static void find_optimizer_faults(Monitor *m, const Inspection *seen, double lr) {
    const Trainer *t = m->trainer;
    if (seen->zero_moments.share >= ZERO_MOMENT_SHARE || optimizer_loses_epsilon(&t->optimizer))
        monitor_raise(m, finding_of(CAUSE_ZERO_MOMENTS, seen->zero_moments));

    // While the schedule itself holds the learning rate down, small updates are intended.
    const Schedule *o = &t->options->optimizer.schedule;
    if (seen->lost_updates.share >= STAGNATION_SHARE && t->progress.updates >= o->warmup && lr >= o->lr / 5)
        monitor_raise(m, finding_of(CAUSE_UPDATES_ROUND_AWAY, seen->lost_updates));

    if (seen->stalled.share >= STALLED_SHARE && !monitor_has_raised(m, CAUSE_ZERO_MOMENTS))
        monitor_raise(m, finding_of(seen->infinite_moments ? CAUSE_MOMENTS_OVERFLOW : CAUSE_EPSILON_SWAMPS,
                                    seen->stalled));
}

static bool is_spike(const Monitor *m, double loss) {
    return isfinite(loss) && loss_is_spike(&m->trainer->options->spikes, loss, m->usual_loss) &&
           loss - m->usual_loss > SPIKE_NOISES * m->loss_noise && !monitor_has_raised(m, CAUSE_LOSS_SPIKE);
}

static Finding spike_finding(const Monitor *m, const Inspection *seen, double loss) {
    const bool blamed = seen->growth >= BLAMED_GROWTH;
    return (Finding){.cause = CAUSE_LOSS_SPIKE,
                     .tensor = blamed ? seen->grown : (TensorId){top_module(MODULE_HEAD), ROLE_OUTPUT},
                     .value = loss,
                     .other = m->usual_loss,
                     .growth = blamed ? seen->growth : 0};
}

static void follow_loss(Monitor *m, double loss) {
    const double change = fabs(loss - m->last_loss);
    if (isfinite(change))
        m->loss_noise += (m->loss_noise > 0 ? NEW_NOISE_WEIGHT : 1) * (change - m->loss_noise);
    m->last_loss = loss;
    m->usual_loss = m->trainer->progress.usual_loss;
}

// Whether the monitor will read the optimizer's state as that step leaves it.
static bool inspects(const Monitor *m, int64_t step) {
    const TrainOptions *o = m->trainer->options;
    const bool is_power_of_two = (step & (step - 1)) == 0;
    return step == m->first_step || is_power_of_two || step % INSPECT_EVERY == 0 ||
           step == o->optimizer.schedule.warmup || step == o->steps;
}

bool monitor_holds_next_step(const Monitor *m, int64_t step) {
    const Trainer *t = m->trainer;
    return m->enabled &&
           (inspects(m, step) || (trainer_counts(t, step) && !trainer_always_counts(t, step + 1)));
}

bool monitor_step(Monitor *m, const StepReport *report, Error *error) {
    if (!m->enabled) return true;
    m->step = report->step;
    const bool spike = is_spike(m, report->loss);
    if (spike || inspects(m, m->step)) {
        Inspection seen;
        if (!inspect(&seen, m, report->record.lr, error)) return false;
        find_optimizer_faults(m, &seen, report->record.lr);
        if (spike) monitor_raise(m, spike_finding(m, &seen, report->loss));
    }
    follow_loss(m, report->loss);
    if (!report->record.skipped) { // A skipped step's counts only describe what followed an infinity.
        if (!monitor_underflow(m, report, error)) return false;
        find_saturation(m, &report->record);
    }
    return monitor_overflows(m, report, error);
}

// Chooses what to look at after each step, and finds the optimizer's faults.
#include "src/diagnose/monitor.h"

#include <stdlib.h>

#include "src/diagnose/inspection.h"

enum { INSPECT_EVERY = 256 };
#define STALLED_SHARE 0.45 // The loss of a small model suffers by 0.02 at a share of 0.2, and by 0.13 at 0.6.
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
                   .loss_sum = t->progress.step > 0 ? NAN : 0,
                   .loss_sum_before = NAN,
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

static Finding finding_of(Cause cause, Estimate estimate) {
    return (Finding){.cause = cause, .tensor = estimate.worst, .value = estimate.share};
}

static void find_optimizer_faults(Monitor *m, const Inspection *seen, double lr) {
    const Trainer *t = m->trainer;
    if (seen->zero_moments.share >= ZERO_MOMENT_SHARE || optimizer_loses_epsilon(&t->optimizer))
        monitor_raise(m, finding_of(CAUSE_ZERO_MOMENTS, seen->zero_moments));

    // Updates that epsilon has shrunk also round away, so this cause comes first.
    if (seen->stalled.share >= STALLED_SHARE && !monitor_has_raised(m, CAUSE_ZERO_MOMENTS))
        monitor_raise(m, finding_of(seen->infinite_moments ? CAUSE_MOMENTS_OVERFLOW : CAUSE_EPSILON_SWAMPS,
                                    seen->stalled));

    // While the schedule itself holds the learning rate down, small updates are intended.
    const Schedule *o = &t->options->optimizer.schedule;
    if (seen->lost_updates.share >= STAGNATION_SHARE && t->progress.updates >= o->warmup && lr >= o->lr / 5)
        monitor_raise(m, finding_of(CAUSE_UPDATES_ROUND_AWAY, seen->lost_updates));
}

static Finding spike_finding(const Monitor *m, const Inspection *seen, double loss) {
    const bool blamed = seen->growth >= BLAMED_GROWTH;
    return (Finding){.cause = CAUSE_LOSS_SPIKE,
                     .tensor = blamed ? seen->grown : (TensorId){top_module(MODULE_HEAD), ROLE_OUTPUT},
                     .value = loss,
                     .other = m->usual_loss,
                     .growth = blamed ? seen->growth : 0};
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
    return m->enabled && (inspects(m, step) || monitor_trial_is_due(m, step) ||
                          (trainer_counts(t, step) && !trainer_always_counts(t, step + 1)));
}

bool monitor_step(Monitor *m, const StepReport *report, Error *error) {
    if (!m->enabled) return true;
    m->step = report->step;
    bool spike;
    if (!monitor_is_spike(&spike, m, report->loss, error)) return false;
    if (spike || inspects(m, m->step)) {
        Inspection seen;
        if (!inspect(&seen, m, report->record.lr, error)) return false;
        find_optimizer_faults(m, &seen, report->record.lr);
        if (spike) monitor_raise(m, spike_finding(m, &seen, report->loss));
    }
    monitor_follow_loss(m, report->loss);
    // A skipped step's counts only describe what followed an infinity.
    if (!report->record.skipped && !monitor_harm(m, report, error)) return false;
    return monitor_overflows(m, report, error);
}

// The alarms of runs that go on and learn less.
#include "src/diagnose/monitor.h"

#include <stdlib.h>

#include "src/base/format_names.h"
#include "src/train/inspection.h"

enum { INSPECT_EVERY = 256 };
#define STAGNATION_SHARE 0.5
#define STALLED_SHARE 0.9
#define ZERO_MOMENT_SHARE 0.1
#define SPIKE_NOISES 6.0 // a jump is also this many times the usual change from a step to the next
#define NEW_NOISE_WEIGHT 0.1
#define BLAMED_GROWTH 2.0

bool monitor_begin(Monitor *w, Trainer *t, const Alarms *earlier, Error *error) {
    *w = (Monitor){.trainer = t,
                   .alarms = *earlier,
                   .first_step = t->progress.step + 1,
                   .usual_loss = t->progress.usual_loss,
                   .last_loss = NAN,
                   .parameter_sizes = allocate((size_t)parameter_tensors(&t->model.config), sizeof(double))};
    Inspection for_the_sizes;
    return !t->settings->alarms || inspect_optimizer(&for_the_sizes, w->parameter_sizes, t, 0, error);
}

void monitor_end(Monitor *w) { free(w->parameter_sizes); }

Alarm *monitor_raise(Monitor *w, AlarmKind kind, const char *tensor, double value) {
    Alarm *alarm = &w->alarms.items[w->alarms.count++];
    *alarm = (Alarm){.kind = kind, .step = w->step, .value = value};
    ALARM_WRITE(alarm->tensor, "%s", tensor);
    return alarm;
}

double loss_scale_with_room(const StepRecord *r, double room) {
    const double scale = exp2(floor(log2(r->loss_scale / room / suspect_figure(r->suspects.fullest))));
    return fmin(fmax(scale, LOSS_SCALE_MIN), LOSS_SCALE_MAX);
}

static void monitor_saturation(Monitor *w, const StepRecord *r) {
    if (!r->suspects.saturation || alarms_have(&w->alarms, ALARM_SATURATION)) return;
    const Model *m = &w->trainer->model;
    const Site *site = &m->sites[suspect_site(r->suspects.saturation)];
    Alarm *a = monitor_raise(w, ALARM_SATURATION, site->name, suspect_figure(r->suspects.saturation));
    ALARM_WRITE(a->message, "%.1f%% of %s is clipped: its values are over %g times what %s holds%s",
                100 * a->value, site->name, SATURATION_OVERSHOOT, format_name(site->format).text,
                site->scaling == SCALING_DELAYED ? " under the scale from earlier steps" : "");
    ALARM_WRITE(a->remedy, "%s",
                site->scaling == SCALING_NONE && strncmp(site_role(site), "grad_", 5) == 0 &&
                        r->loss_scale > 1
                    ? "lower --loss-scale, or give that site \"scaling\": \"current\" in the recipe file"
                : site->scaling != SCALING_DELAYED || m->recipe->from_file
                    ? "give that site \"scaling\": \"current\" in the recipe file"
                    : "train with --recipe fp8_current, which measures each tensor, or leave room with "
                      "--amax-margin");
}

static void monitor_moments(Monitor *w, const Finding *zeros) {
    const Trainer *t = w->trainer;
    const OptimizerKind *kind = &t->model.recipe->optimizer;
    const bool no_epsilon = round_to_storage(kind->arithmetic, (float)t->settings->adam_eps) == 0;
    if (alarms_have(&w->alarms, ALARM_OPTIMIZER_UNDERFLOW) ||
        (!no_epsilon && zeros->share < ZERO_MOMENT_SHARE))
        return;
    Alarm *a = monitor_raise(w, ALARM_OPTIMIZER_UNDERFLOW, zeros->parameter, zeros->share);
    char epsilon[96] = "epsilon alone divides those updates";
    if (no_epsilon)
        ALARM_WRITE(epsilon, "its epsilon of %g is 0 in %s, so those updates divide by zero",
                    t->settings->adam_eps, format_name(kind->arithmetic).text);
    ALARM_WRITE(a->message,
                "Adam's second moment is zero for %.0f%% of the weights that have a gradient, most of "
                "them in %s; %s",
                100 * a->value, zeros->parameter, epsilon);
    ALARM_WRITE(
        a->remedy, "%s",
        kind->moments == FORMAT_FP16 || kind->arithmetic == FORMAT_FP16
            ? "keep Adam in fp32, as --recipe fp16_scaler does; a larger --adam-eps only puts the failure off"
            : "the squares of these gradients are below even fp32's range; raise --loss-shrink");
}

// While the schedule itself holds the rate down, small updates are intended.
static void monitor_updates(Monitor *w, const Finding *lost, double lr) {
    const Trainer *t = w->trainer;
    if (alarms_have(&w->alarms, ALARM_STAGNATION) || lost->share < STAGNATION_SHARE ||
        t->progress.updates < t->settings->warmup || lr < t->settings->lr / 5)
        return;
    const Format format = t->model.recipe->optimizer.weights;
    Alarm *a = monitor_raise(w, ALARM_STAGNATION, lost->parameter, lost->share);
    ALARM_WRITE(a->message,
                "%.0f%% of the updates are below half a gap of their %s weights and round away, most of "
                "them in %s",
                100 * a->value, format_name(format).text, lost->parameter);
    ALARM_WRITE(a->remedy, "%s",
                format == FORMAT_FP32
                    ? "raise --lr"
                    : "train with --recipe bf16_kahan or --recipe bf16_sr, which keep small updates "
                      "in narrow weights, or with fp32 master weights");
}

static void monitor_stalls(Monitor *w, const Inspection *seen) {
    if (alarms_have(&w->alarms, ALARM_STAGNATION) || alarms_have(&w->alarms, ALARM_OPTIMIZER_UNDERFLOW) ||
        seen->stalled.share < STALLED_SHARE)
        return;
    Alarm *a = monitor_raise(w, ALARM_STAGNATION, seen->stalled.parameter, seen->stalled.share);
    ALARM_WRITE(a->message,
                "%.0f%% of the updates are below a thousandth of the learning rate, most of them in %s: %s",
                100 * a->value, seen->stalled.parameter,
                seen->infinite_moments ? "Adam's second moment has overflowed"
                                       : "Adam's epsilon swamps their gradients");
    if (seen->infinite_moments)
        ALARM_WRITE(a->remedy, "add --grad-clip 1, or lower the loss shrink");
    else
        ALARM_WRITE(a->remedy, "lower epsilon with --adam-eps %g",
                    fmax(1e-37, w->trainer->settings->adam_eps * 1e-8));
}

static void raise_spike(Monitor *w, const Inspection *seen, double loss) {
    const bool blamed = seen->growth >= BLAMED_GROWTH;
    Alarm *a = monitor_raise(w, ALARM_SPIKE, blamed ? seen->grown : "lm_head.output", loss);
    char cause[128] = "no parameter has grown much, so look at the learning rate and at this batch";
    if (blamed) ALARM_WRITE(cause, "%s has lately grown %.3g times", seen->grown, seen->growth);
    ALARM_WRITE(a->message, "the loss jumped to %.4g from about %.4g; %s", loss, w->usual_loss, cause);
    ALARM_WRITE(a->remedy, "lower --lr, or add --warmup 100 or --grad-clip 1%s",
                w->trainer->settings->rewind_on_spike ? "" : "; --rewind-on-spike goes back by itself");
}

static bool is_spike(const Monitor *w, double loss) {
    return isfinite(loss) && loss_is_spike(w->trainer->settings, loss, w->usual_loss) &&
           loss - w->usual_loss > SPIKE_NOISES * w->loss_noise && !alarms_have(&w->alarms, ALARM_SPIKE);
}

static void follow_loss(Monitor *w, double loss) {
    const double change = fabs(loss - w->last_loss);
    if (isfinite(change))
        w->loss_noise += (w->loss_noise > 0 ? NEW_NOISE_WEIGHT : 1) * (change - w->loss_noise);
    w->last_loss = loss;
    w->usual_loss = w->trainer->progress.usual_loss;
}

// Whether it will read the optimizer's state as that step leaves it.
static bool inspects(const Monitor *w, int64_t step) {
    const Settings *s = w->trainer->settings;
    return s->alarms && (step == w->first_step || (step & (step - 1)) == 0 || step % INSPECT_EVERY == 0 ||
                         step == s->warmup || step == s->steps);
}

bool monitor_holds_next_step(const Monitor *w, int64_t step) {
    const Trainer *t = w->trainer;
    return inspects(w, step) ||
           (t->settings->alarms && trainer_counts(t, step) && !trainer_always_counts(t, step + 1));
}

static bool monitor_optimizer(Monitor *w, const StepReport *report, bool spike, Error *error) {
    Inspection seen;
    if (!inspect_optimizer(&seen, w->parameter_sizes, w->trainer, report->record.lr, error)) return false;
    monitor_moments(w, &seen.zero_moments);
    monitor_updates(w, &seen.lost_updates, report->record.lr);
    monitor_stalls(w, &seen);
    if (spike) raise_spike(w, &seen, report->loss);
    return true;
}

bool monitor_step(Monitor *w, const StepReport *report, Error *error) {
    if (!w->trainer->settings->alarms) return true;
    w->step = report->step;
    const bool spike = is_spike(w, report->loss);
    if ((spike || inspects(w, w->step)) && !monitor_optimizer(w, report, spike, error)) return false;
    follow_loss(w, report->loss);
    if (!report->record.skipped) { // the counts of a skipped step are of what followed an infinity
        if (!monitor_underflow(w, report, error)) return false;
        monitor_saturation(w, &report->record);
    }
    return monitor_overflows(w, report, error);
}

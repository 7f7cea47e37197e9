// The alarms of skipped steps. Such a step leaves the weights as they were, so a probe can repeat it with
// every site watched, and find where the first infinity or NaN arose.
#include <inttypes.h>

#include "src/base/format_names.h"
#include "src/diagnose/monitor.h"
#include "src/diagnose/probe.h"

#define COLLAPSE_FALL 256.0f
enum { RESTING_STEPS = 100, SCALE_TRIES = 4 };

typedef struct {
    const Site *site; // NULL if all was finite
    SiteState state;
    StepRecord record;
} Culprit;

static bool find_culprit(Culprit *c, Monitor *w, float loss_scale, Error *error) {
    Probe probe;
    const bool probed =
        probe_run(&probe, w->trainer, (ProbeOptions){w->step, loss_scale, .wide = true}, error);
    const int64_t index = probed ? probe_first_overflow(&probe) : -1;
    *c = (Culprit){.site = index >= 0 ? &probe.model->sites[index] : NULL, .record = probe_record(&probe)};
    if (c->site) c->state = probe.sites[index];
    probe_free(&probe);
    return probed;
}

static Alarm *raise_overflow(Monitor *w, AlarmKind kind, const Culprit *c, const char *outlook) {
    const CastCounts *counts = &c->state.counts;
    const Format format = c->site->format;
    Alarm *a = monitor_raise(w, kind, c->site->name, (double)(counts->overflowed + counts->nonfinite));
    char place[32] = "", what[96] = "that are infinite or NaN";
    if (site_layer(c->site) >= 0) ALARM_WRITE(place, " in layer %d", site_layer(c->site));
    if (counts->overflowed)
        ALARM_WRITE(what, "of up to %.3g, past %s's largest of %.6g", float_from_bits(counts->amax_bits),
                    format_name(format).text, format_largest(format));
    ALARM_WRITE(a->message, "%s%s is the first to overflow: %s has %.0f values %s; %s",
                site_operation(c->site), place, c->site->name, a->value, what, outlook);
    return a;
}

static const char *forward_remedy(const Monitor *w, const Culprit *c) {
    const bool narrow = c->state.counts.overflowed && format_exponent_bits(c->site->format) < 8;
    if (!narrow && alarms_have(&w->alarms, ALARM_OPTIMIZER_UNDERFLOW))
        return "the optimizer has spoiled the weights; see the optimizer_underflow alarm";
    if (!narrow) return "the weights or activations have blown up; lower --lr, or add --grad-clip 1";
    return strcmp(site_role(c->site), "scores") == 0 && !w->trainer->model.config.qk_norm
               ? "add --qk-norm, which bounds the scores, or train with --recipe bf16"
               : "train with --recipe bf16, which has fp32's range, or lower --lr";
}

// Goes down in long strides to a scale that is clean, where the amaxes tell how far up it could go.
static bool raise_backward(Monitor *w, const Culprit *c, Error *error) {
    Culprit lower = *c;
    for (int i = 0; i < SCALE_TRIES && lower.site; i++)
        if (!find_culprit(&lower, w, fmaxf(lower.record.loss_scale * 0x1p-12f, LOSS_SCALE_MIN), error))
            return false;
    const Recipe *recipe = w->trainer->model.recipe;
    Alarm *a =
        raise_overflow(w, ALARM_OVERFLOW_BACKWARD, c,
                       lower.site ? "even the smallest loss scale is too large" : "a lower loss scale helps");
    const double scale = fmin(loss_scale_with_room(&lower.record, 8), c->record.loss_scale / 2);
    if (lower.site)
        ALARM_WRITE(a->remedy, "lower --loss-shrink or --lr, or train with --recipe bf16");
    else if (recipe->features & RECIPE_LOSS_SCALE)
        ALARM_WRITE(a->remedy, "lower the scale with --loss-scale %.15g, or let --recipe fp16_scaler find it",
                    scale);
    else if (recipe->from_file || format_exponent_bits(c->site->format) == 8)
        ALARM_WRITE(a->remedy,
                    "put \"loss_scaling\": \"dynamic\" into a recipe file, and start with --loss-scale %.15g",
                    scale);
    else
        ALARM_WRITE(a->remedy, "train with --recipe fp16_scaler --loss-scale %.15g, or with --recipe bf16",
                    scale);
    return true;
}

static void raise_collapse(Monitor *w, const Culprit *c, float scale) {
    const bool forward = c->site && !c->state.of_gradient;
    Alarm *a = monitor_raise(w, ALARM_SCALE_COLLAPSE, c->site ? c->site->name : "lm_head.grad_output", scale);
    char cause[160] = "both passes are finite, so the infinity gets into the gradients after them";
    if (c->site)
        ALARM_WRITE(cause, "%s %s", c->site->name,
                    forward ? "overflows in the forward pass, which the scale never reaches"
                            : "still overflows");
    ALARM_WRITE(a->message, "the loss scale has fallen from %.10g to %.10g and steps are still skipped: %s",
                w->peak_scale, scale, cause);
    ALARM_WRITE(a->remedy, "%s",
                forward ? forward_remedy(w, c)
                : c->site && w->trainer->progress.updates == 0
                    ? "the first gradients are too large even with no scale; lower --loss-shrink, or train "
                      "with --recipe bf16"
                : c->site
                    ? "the gradients are exploding; lower --lr or --loss-shrink, or train with --recipe bf16"
                    : "leave out --inject, if it is on; else suspect the hardware or the network");
}

// The fall that finds the first usable scale is the scaler's ordinary work, and does not count later.
static void follow_scale(Monitor *w, const StepRecord *r) {
    const int64_t earlier_skips = w->trainer->progress.skips_in_a_row - r->skipped;
    if (w->step == w->first_step) // a resumed run may be in the middle of a fall
        w->peak_scale = (float)fmin(LOSS_SCALE_MAX, r->loss_scale / pow(w->trainer->settings->backoff_factor,
                                                                        (double)max_i64(0, earlier_skips)));
    w->clean_steps = r->skipped ? 0 : w->clean_steps + 1;
    const bool at_rest =
        !r->skipped && (w->trainer->progress.updates == 1 || w->clean_steps >= RESTING_STEPS);
    w->peak_scale = at_rest ? r->loss_scale : fmaxf(w->peak_scale, r->loss_scale);
}

bool monitor_overflows(Monitor *w, const StepReport *report, Error *error) {
    const StepRecord *r = &report->record;
    follow_scale(w, r);
    if (!r->skipped) return true;
    const bool dynamic = w->trainer->rules.scaler.dynamic;
    const bool fallen = dynamic && !alarms_have(&w->alarms, ALARM_SCALE_COLLAPSE) &&
                        r->loss_scale <= fmaxf(w->peak_scale / COLLAPSE_FALL, LOSS_SCALE_MIN);
    const bool unexplained = isfinite(report->loss)
                                 ? !dynamic && !alarms_have(&w->alarms, ALARM_OVERFLOW_BACKWARD)
                                 : !alarms_have(&w->alarms, ALARM_OVERFLOW_FORWARD);
    if ((!fallen && !unexplained) || ++w->skips < w->next_probe) return true;

    Culprit c;
    if (!find_culprit(&c, w, r->loss_scale, error)) return false;
    const int before = w->alarms.count;
    const bool backward = c.site && c.state.of_gradient;
    if (c.site && !backward && !alarms_have(&w->alarms, ALARM_OVERFLOW_FORWARD)) {
        Alarm *a = raise_overflow(w, ALARM_OVERFLOW_FORWARD, &c,
                                  "that is the forward pass, so no loss scale can help");
        ALARM_WRITE(a->remedy, "%s", forward_remedy(w, &c));
    }
    if (backward && !dynamic && !alarms_have(&w->alarms, ALARM_OVERFLOW_BACKWARD) &&
        !raise_backward(w, &c, error))
        return false;
    const bool searching = backward && w->trainer->progress.updates == 0 && r->loss_scale >= 1;
    if (fallen && !searching) raise_collapse(w, &c, r->loss_scale);
    if (w->alarms.count == before) w->next_probe = 2 * w->skips;
    return true;
}

// Every sentence of every alarm is here. A remedy is written so that it can be pasted into the command.
#include "src/base/format_names.h"
#include "src/diagnose/finding.h"

typedef struct {
    Alarm alarm;
    const Finding *finding;
    const Trainer *trainer;
    const Recipe *recipe;
    const Alarms *earlier;
} Draft;

#define WRITE(text, ...) snprintf(text, sizeof(text), __VA_ARGS__)
#define MESSAGE(d, ...) WRITE((d)->alarm.message, __VA_ARGS__)
#define REMEDY(d, ...) WRITE((d)->alarm.remedy, __VA_ARGS__)

#define USUAL_EPSILON 1e-8
#define EPSILON_FALL 1e-4 // A remedy lowers epsilon by at least this factor.

// A loss shrink has the same effect on Adam as an epsilon that is larger by its inverse.
static double better_epsilon(const Draft *d) {
    const TrainOptions *o = d->trainer->options;
    return fmax(SMALLEST_EPSILON,
                fmin(EPSILON_FALL * o->optimizer.adam.epsilon, USUAL_EPSILON * o->loss_shrink));
}

// Too large an epsilon only shows once the gradients stop underflowing, so a remedy for that mends it too.
static Flag epsilon_flag(const Draft *d) {
    const TrainOptions *o = d->trainer->options;
    Flag flag = {""};
    if (o->loss_shrink < 1 && EPSILON_FALL * o->optimizer.adam.epsilon > USUAL_EPSILON * o->loss_shrink)
        WRITE(flag.text, " --adam-eps %g", better_epsilon(d));
    return flag;
}

static Flag lower_rate(const Draft *d) {
    const Schedule *s = &d->trainer->options->optimizer.schedule;
    const double lr = fmin(s->lr / 3, safe_learning_rate(&d->trainer->model.config));
    Flag flag;
    if (s->kind == SCHEDULE_CONSTANT || s->min_lr == 0)
        WRITE(flag.text, "--lr %.1g", lr);
    else
        WRITE(flag.text, "--lr %.1g --min-lr %.1g", lr, lr * s->min_lr / s->lr);
    return flag;
}

// This is for a recipe that has no dynamic loss scale.
static void recommend_a_scaler(Draft *d, const char *about_bf16) {
    const double scale = d->finding->better_scale;
    if (d->recipe->from_file || format_exponent_bits(d->finding->site->format) == 8)
        REMEDY(d, "add --amend '{\"loss_scaling\": \"dynamic\"}' --loss-scale %.15g%s", scale,
               epsilon_flag(d).text);
    else
        REMEDY(d, "train with --recipe fp16_scaler --loss-scale %.15g%s, or with --recipe bf16%.24s%s", scale,
               epsilon_flag(d).text, epsilon_flag(d).text, about_bf16);
}

static void recommend_a_rule(Draft *d) {
    if (*d->finding->harm.rule)
        REMEDY(d, "add --amend '%s'%s; that rule cured a trial batch", d->finding->harm.rule,
               epsilon_flag(d).text);
    else
        REMEDY(d, "train with --recipe bf16%s", epsilon_flag(d).text);
}

static void word_underflow(Draft *d) {
    const Finding *f = d->finding;
    char extent[80];
    if (f->cause == CAUSE_TAIL_UNDERFLOWS)
        WRITE(extent, "which gives the update an error of %.2f", f->harm.error);
    else
        WRITE(extent, "as do %.0f%% in the whole backward pass", 100 * f->other);
    MESSAGE(d, "%.0f%% of the non-zero gradients in %s are too small for %s and become zero, %s",
            100 * f->value, d->alarm.tensor, format_name(f->site->format).text, extent);
    if (f->better_scale == 0)
        recommend_a_rule(d);
    else if (d->recipe->features & RECIPE_LOSS_SCALER)
        REMEDY(d,
               "start with --loss-scale %.15g%s, or let the scale grow sooner with a lower --growth-interval",
               f->better_scale, epsilon_flag(d).text);
    else
        recommend_a_scaler(d, ", which needs no scale");
}

static void word_update_error(Draft *d) {
    const Harm *h = &d->finding->harm;
    char bias[64] = "", others[48] = "";
    if (h->bias > 0)
        WRITE(bias, ", and %.2f of it is a bias that will not average out", fmin(h->bias, h->error));
    if (h->sites > 1) WRITE(others, ", among %d sites", (int)h->sites);
    MESSAGE(d,
            "the update has an error of %.2f against fp32's, where 1 is an unrelated direction%s; the cause "
            "is the rounding of %s to %s%s",
            h->error, bias, d->alarm.tensor, format_name(h->format).text, others);
    recommend_a_rule(d);
}

static void describe_overflow(Draft *d, const char *outlook) {
    const Finding *f = d->finding;
    char place[32] = "", what[96] = "that are infinite or NaN";
    if (f->tensor.module.layer != NO_LAYER) WRITE(place, " in layer %d", f->tensor.module.layer);
    if (f->counts.overflowed)
        WRITE(what, "of up to %.3g, past %s's largest of %.6g", float_from_bits(f->counts.amax_bits),
              format_name(f->site->format).text, format_largest(f->site->format));
    MESSAGE(d, "%s%s is the first to overflow: %s has %.0f values %s; %s",
            tensor_operation(f->tensor, &d->trainer->model.config), place, d->alarm.tensor, f->value, what,
            outlook);
}

static void recommend_for_forward_overflow(Draft *d) {
    const Finding *f = d->finding;
    const bool lacks_range = f->counts.overflowed && format_exponent_bits(f->site->format) < 8;
    const ModelConfig *c = &d->trainer->model.config;
    if (alarms_have(d->earlier, ALARM_OPTIMIZER_UNDERFLOW) && !lacks_range)
        REMEDY(d, "the optimizer has spoiled the weights; see the optimizer_underflow alarm");
    else if (lacks_range && f->tensor.role == ROLE_SCORES && !c->qk_norm && c->arch != ARCH_QWEN3)
        REMEDY(d, "add --qk-norm, which bounds the scores, or train with --recipe bf16");
    else if (lacks_range)
        REMEDY(d, "train with --recipe bf16%s, which has fp32's range, or with %s", epsilon_flag(d).text,
               lower_rate(d).text);
    else
        REMEDY(d, "the weights or activations have blown up; train with %s --grad-clip 1",
               lower_rate(d).text);
}

static void word_forward_overflow(Draft *d) {
    describe_overflow(d, "that is the forward pass, so no loss scale can help");
    recommend_for_forward_overflow(d);
}

static void word_backward_overflow(Draft *d) {
    const double scale = d->finding->better_scale;
    describe_overflow(d,
                      scale > 0 ? "a lower loss scale helps" : "even the smallest loss scale is too large");
    if (scale == 0)
        REMEDY(d, "train with --recipe bf16, since no loss scale fits these gradients");
    else if (d->recipe->features & RECIPE_LOSS_SCALE)
        REMEDY(d, "lower the scale with --loss-scale %.15g, or let --recipe fp16_scaler find it", scale);
    else
        recommend_a_scaler(d, "");
}

static void word_collapse(Draft *d) {
    const Finding *f = d->finding;
    char cause[160];
    if (!f->site) {
        WRITE(cause, "both passes are finite, so the infinity gets into the gradients after them");
        REMEDY(d, "leave out --inject, if it is on; else suspect the hardware or the network");
    } else if (!ROLES[f->tensor.role].is_gradient) {
        WRITE(cause, "%s overflows in the forward pass, which the scale never reaches", d->alarm.tensor);
        recommend_for_forward_overflow(d);
    } else {
        WRITE(cause, "%s still overflows", d->alarm.tensor);
        if (d->trainer->progress.updates == 0)
            REMEDY(d, "the first gradients are too large even with no scale; train with --recipe bf16");
        else
            REMEDY(d, "the gradients are exploding; train with %s, or with --recipe bf16",
                   lower_rate(d).text);
    }
    MESSAGE(d, "the loss scale has fallen from %.10g to %.10g and steps are still skipped: %s", f->other,
            f->value, cause);
}

static void word_saturation(Draft *d) {
    const Finding *f = d->finding;
    const bool delayed = f->site->scaling == SCALING_DELAYED;
    MESSAGE(d, "%.1f%% of %s is clipped: its values are over %g times what %s holds%s", 100 * f->value,
            d->alarm.tensor, SATURATION_OVERSHOOT, format_name(f->site->format).text,
            delayed ? " under the scale from earlier steps" : "");
    const double margin =
        fmin(MOST_MARGIN, (double)d->trainer->options->model.amax_margin + ceil(log2(f->growth)));
    if (!delayed)
        recommend_a_rule(d);
    else if (d->recipe->from_file)
        REMEDY(d, "leave room with --amax-margin %.0f, or give the recipe's casts \"scaling\": \"current\"",
               margin);
    else
        REMEDY(d,
               "train with --recipe fp8_current, which measures each tensor, or leave room with "
               "--amax-margin %.0f",
               margin);
}

static void word_zero_moments(Draft *d) {
    const OptimizerKind *kind = &d->recipe->optimizer;
    char epsilon[96] = "epsilon alone divides those updates";
    if (optimizer_loses_epsilon(&d->trainer->optimizer))
        WRITE(epsilon, "its epsilon of %g is 0 in %s, so those updates divide by zero",
              d->trainer->options->optimizer.adam.epsilon, format_name(kind->arithmetic).text);
    MESSAGE(
        d,
        "Adam's second moment is zero for %.0f%% of the weights that have a gradient, most of them in %s; %s",
        100 * d->finding->value, d->alarm.tensor, epsilon);
    const double shrink = d->trainer->options->loss_shrink;
    char scale[48] = "";
    if (shrink < 1) WRITE(scale, " --loss-scale %.15g", fmin(LOSS_SCALE_MAX, exp2(floor(16 - log2(shrink)))));
    const bool in_fp16 = kind->moments == FORMAT_FP16 || kind->arithmetic == FORMAT_FP16;
    if (in_fp16 && kind->weights != FORMAT_FP16)
        REMEDY(d, "add --amend '{\"optimizer\": {\"moments\": \"fp32\", \"arithmetic\": \"fp32\"}}'");
    else if (in_fp16)
        REMEDY(d,
               "train with --recipe fp16_scaler%s%s, which keeps Adam in fp32; a larger epsilon only puts "
               "the failure off",
               scale, epsilon_flag(d).text);
    else
        REMEDY(d, "the squares of these gradients are below even fp32's range; train with --loss-shrink 1");
}

static void word_lost_updates(Draft *d) {
    const Format format = d->recipe->optimizer.weights;
    MESSAGE(
        d,
        "%.0f%% of the updates are below half a ULP of their %s weights and round away, most of them in %s",
        100 * d->finding->value, format_name(format).text, d->alarm.tensor);
    if (format == FORMAT_FP32)
        REMEDY(d, "train with --lr %.1g", safe_learning_rate(&d->trainer->model.config) / 4);
    else if (d->recipe->from_file)
        REMEDY(d, "add --amend '{\"optimizer\": {\"rounding\": \"kahan\"}}', which keeps small updates in "
                  "16-bit weights");
    else
        REMEDY(d, "train with --recipe bf16_kahan or --recipe bf16_sr, which keep small updates in 16-bit "
                  "weights, or with fp32 master weights");
}

static void word_stall(Draft *d) {
    const bool overflowed = d->finding->cause == CAUSE_MOMENTS_OVERFLOW;
    MESSAGE(d, "the updates lose %.0f%% of their size, most of it in %s: %s", 100 * d->finding->value,
            d->alarm.tensor,
            overflowed ? "Adam's second moment has overflowed" : "Adam's epsilon dominates their gradients");
    if (overflowed)
        REMEDY(d, "add --grad-clip 1, or lower the loss shrink");
    else
        REMEDY(d, "lower epsilon with --adam-eps %g", better_epsilon(d));
}

static void word_spike(Draft *d) {
    const Finding *f = d->finding;
    char cause[128] = "no parameter has grown much, so look at the learning rate and at this batch";
    if (f->growth > 0) WRITE(cause, "%s has lately grown %.3g times", d->alarm.tensor, f->growth);
    MESSAGE(d, "the loss jumped to %.4g from about %.4g; %s", f->value, f->other, cause);
    REMEDY(d, "train with %s%s", lower_rate(d).text,
           d->trainer->options->spikes.rewind ? "" : "; --rewind-on-spike goes back by itself");
}

static void word_plateau(Draft *d) {
    const Finding *f = d->finding;
    MESSAGE(d,
            "the loss stays at %.3f, and the tokens' frequencies alone give %.3f, so the context is of no "
            "use yet",
            f->value, f->other);
    REMEDY(d, "train with %s, unless the data's tokens really are independent", lower_rate(d).text);
}

// No recipe decides a message's format, so the remedy for its lack of range is a flag.
static void recommend_a_message_format(Draft *d) {
    const Finding *f = d->finding;
    const char *flag = f->site ? ROLES[f->tensor.role].format_flag : NULL;
    const bool only_passed_on = f->counts.nonfinite > 0 && f->counts.overflowed == 0;
    if (!flag || only_passed_on || format_exponent_bits(f->site->format) == 8) return;
    char scale[64] = "";
    if (f->better_scale > 0 && (d->recipe->features & RECIPE_LOSS_SCALE))
        WRITE(scale, ", or start with --loss-scale %.15g", f->better_scale);
    REMEDY(d, "send it with %s bf16, which has fp32's range%s", flag, scale);
}

static const struct {
    AlarmKind kind;
    void (*word)(Draft *);
} WORDINGS[CAUSES] = {
    [CAUSE_GRADIENTS_UNDERFLOW] = {ALARM_UNDERFLOW, word_underflow},
    [CAUSE_TAIL_UNDERFLOWS] = {ALARM_UNDERFLOW, word_underflow},
    [CAUSE_FORWARD_OVERFLOW] = {ALARM_OVERFLOW_FORWARD, word_forward_overflow},
    [CAUSE_BACKWARD_OVERFLOW] = {ALARM_OVERFLOW_BACKWARD, word_backward_overflow},
    [CAUSE_SCALE_COLLAPSE] = {ALARM_SCALE_COLLAPSE, word_collapse},
    [CAUSE_SATURATION] = {ALARM_SATURATION, word_saturation},
    [CAUSE_ZERO_MOMENTS] = {ALARM_OPTIMIZER_UNDERFLOW, word_zero_moments},
    [CAUSE_UPDATES_ROUND_AWAY] = {ALARM_STAGNATION, word_lost_updates},
    [CAUSE_EPSILON_SWAMPS] = {ALARM_STAGNATION, word_stall},
    [CAUSE_MOMENTS_OVERFLOW] = {ALARM_STAGNATION, word_stall},
    [CAUSE_LOSS_SPIKE] = {ALARM_SPIKE, word_spike},
    [CAUSE_LOSS_PLATEAU] = {ALARM_PLATEAU, word_plateau},
    [CAUSE_UPDATE_ERROR] = {ALARM_UPDATE_ERROR, word_update_error},
};

AlarmKind cause_alarm_kind(Cause cause) { return WORDINGS[cause].kind; }

Alarm finding_to_alarm(const Finding *f, int64_t step, const Trainer *t, const Alarms *earlier) {
    Draft d = {.alarm = {.kind = cause_alarm_kind(f->cause), .step = step, .value = f->value},
               .finding = f,
               .trainer = t,
               .recipe = t->model.recipe,
               .earlier = earlier};
    WRITE(d.alarm.tensor, "%s", tensor_name(f->tensor).text);
    WORDINGS[f->cause].word(&d);
    recommend_a_message_format(&d);
    return d.alarm;
}

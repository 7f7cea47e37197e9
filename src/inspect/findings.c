// Every finding of a survey is decided and worded here. A remedy has its code between backticks.
// If a file does not say which formats its run used, a finding about a format that it may have used is
// "info".
#include <stdlib.h>

#include "kernels/numerics/suspects.h"
#include "src/base/format_names.h"
#include "src/inspect/survey.h"

#define SWAMPED_SHARE 0.5 // This is a share of all the weights.
#define FROZEN_SHARE 0.99 // This is a share of one tensor's.

#define USE_BF16 "replace `torch.float16` with `torch.bfloat16`, which has fp32's range"

typedef struct {
    const Survey *survey;
    SafeScales scales;
    const char *device; // as torch.autocast names it
    cJSON *list, *last;
} Findings;

static void begin(Findings *f, const char *level, const char *kind, const Subject *s, const char *measure,
                  double value) {
    f->last = json_append_object(f->list);
    cJSON_AddStringToObject(f->last, "level", level);
    cJSON_AddStringToObject(f->last, "kind", kind);
    cJSON_AddStringToObject(f->last, "tensor", s->entry->name);
    cJSON_AddStringToObject(f->last, "measure", measure);
    cJSON_AddNumberToObject(f->last, "value", value);
}

__attribute__((format(printf, 3, 4))) static void write_text(Findings *f, const char *key, const char *format,
                                                             ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) exit_out_of_memory(strlen(format));
    cJSON_AddStringToObject(f->last, key, text);
    free(text);
}

#define MESSAGE(f, ...) write_text(f, "message", __VA_ARGS__)
#define REMEDY(f, ...) write_text(f, "remedy", __VA_ARGS__)

static bool is_recording(const Findings *f) { return f->survey->origin == ORIGIN_RECORDING; }
static bool is_checkpoint(const Findings *f) { return f->survey->origin == ORIGIN_CHECKPOINT; }
static bool has_scaler(const Findings *f) {
    return cJSON_IsTrue(json_member(f->survey->recording, "has_scaler"));
}
static bool is_fp16(const Subject *s) { return s->stored.format == FORMAT_FP16; }

// Returns the first tensor of these uses that is not finite, or NULL. An infinity that the fp32 repeat has
// too is a mask. With `by_nan`, a tensor with a NaN goes before all that only have infinities.
static const Subject *first_nonfinite(const Survey *survey, unsigned uses, bool by_nan) {
    const Subject *first = NULL;
    EACH_SUBJECT (s, survey) {
        if (s->is_repeat || !(uses >> s->use & 1) || s->nonfinite == 0) continue;
        if (by_nan ? s->has_nan : !s->repeat || s->nonfinite > s->repeat->nonfinite) return s;
        if (!first && by_nan) first = s;
    }
    return first;
}

static void describe_overflow(Findings *f, const Subject *s, const char *outlook) {
    char cause[96] = "";
    if (s->repeat && is_fp16(s) && s->repeat->amax > format_largest(FORMAT_FP16))
        snprintf(cause, sizeof cause, ", where fp32 reaches %.3g, past fp16's largest of 65504",
                 s->repeat->amax);
    else if (s->repeat)
        snprintf(cause, sizeof cause, ", which are finite in fp32");
    MESSAGE(f, "%s %s %.0f values that are infinite or NaN%s; %s", s->entry->name,
            is_recording(f) ? "is the first to overflow, with" : "has", s->nonfinite, cause, outlook);
}

// GradScaler refuses the gradients of fp16 weights.
static bool has_fp16_weights(const Findings *f) {
    EACH_SUBJECT (s, f->survey)
        if (s->use == USE_WEIGHT && is_fp16(s)) return true;
    return false;
}

static void recommend_a_scale(Findings *f) {
    if (isnan(f->scales.suggested) && (f->scales.exist || has_scaler(f))) {
        REMEDY(f, "%s" USE_BF16,
               f->scales.exist ? "no loss scale suits all the gradients; "
                               : "let GradScaler find a scale, or ");
        return;
    }
    char scaler[128], start[32] = "", weights[160] = "";
    if (f->scales.exist) snprintf(start, sizeof start, ", init_scale=2.0**%d", ilogb(f->scales.suggested));
    snprintf(scaler, sizeof scaler, "scaler = torch.amp.GradScaler(\"%.20s\"%s)", f->device, start);
    if (has_fp16_weights(f))
        snprintf(weights, sizeof weights,
                 "keep the weights in fp32, with `model.float()` and `torch.autocast(\"%.20s\", "
                 "torch.float16)`; then ",
                 f->device);
    if (has_scaler(f))
        REMEDY(f, "start with `%s`; or " USE_BF16, scaler);
    else
        REMEDY(f,
               "%smake `%s` before the loop, and step with `scaler.scale(loss).backward(); "
               "scaler.step(optimizer); scaler.update()`; or " USE_BF16,
               weights, scaler);
}

static void recommend_master_weights(Findings *f, Format format) {
    REMEDY(f,
           "keep the weights in fp32, with `model.float()` before the optimizer is made, and run the forward "
           "pass under `torch.autocast(\"%s\", torch.bfloat16)`%s",
           f->device, format == FORMAT_FP16 ? ", or under fp16 autocast with a GradScaler" : "");
}

static bool find_spoiled_weights(Findings *f) {
    const Subject *s = first_nonfinite(f->survey, 1 << USE_WEIGHT | 1 << USE_ADAM_M | 1 << USE_ADAM_V, true);
    if (!s) return false;
    begin(f, "error", "nonfinite", s, "nonfinite_count", s->nonfinite);
    MESSAGE(f, "%s has %.0f values that are infinite or NaN, so an earlier step has spoiled the model",
            s->entry->name, s->nonfinite);
    REMEDY(
        f,
        "go back to an earlier checkpoint, and record the first step whose loss or gradient is not finite");
    return true;
}

// A recorded step with a finite loss has no harmful infinity in its forward pass.
static bool find_forward_overflow(Findings *f) {
    if (isfinite(json_number(f->survey->recording, "loss"))) return false;
    const Subject *s = first_nonfinite(f->survey, 1 << USE_ACTIVATION, false);
    const bool fails_in_fp32 = cJSON_IsNull(json_member(f->survey->recording, "fp32_loss"));
    if (s && !fails_in_fp32 && (is_fp16(s) || s->repeat)) {
        bool any_fp16 = false;
        EACH_SUBJECT (other, f->survey) any_fp16 |= is_fp16(other);
        begin(f, "error", "overflow_forward", s, "nonfinite_count", s->nonfinite);
        describe_overflow(f, s, "that is the forward pass, so no loss scale can help");
        REMEDY(f, "%scompute it from `.float()` inputs under `torch.autocast(\"%s\", enabled=False)`",
               any_fp16 ? USE_BF16 "; or " : "", f->device);
        return true;
    }
    s = first_nonfinite(f->survey, 1 << USE_ACTIVATION, true);
    if (!s) return false;
    begin(f, "error", "nonfinite", s, "nonfinite_count", s->nonfinite);
    MESSAGE(f, "%s has %.0f values that are infinite or NaN%s", s->entry->name, s->nonfinite,
            fails_in_fp32 ? ", and the step fails in fp32 too, so the precision is not the cause" : "");
    REMEDY(
        f,
        "check the data, and the operations that lead to it, for a NaN, a division by zero or a log of zero");
    return true;
}

static bool find_backward_overflow(Findings *f) {
    const unsigned gradients = 1 << USE_ACTIVATION_GRADIENT | 1 << USE_WEIGHT_GRADIENT;
    const Subject *s = first_nonfinite(f->survey, gradients, false);
    if (s) {
        begin(f, has_scaler(f) ? "warning" : "error", "overflow_backward", s, "nonfinite_count",
              s->nonfinite);
        describe_overflow(f, s,
                          has_scaler(f) ? "GradScaler skips such a step, which is normal now and then"
                                        : "a lower loss scale helps");
        recommend_a_scale(f);
    } else if ((s = first_nonfinite(f->survey, gradients, true))) {
        begin(f, "error", "nonfinite", s, "nonfinite_count", s->nonfinite);
        MESSAGE(f, "%s has %.0f values that are infinite or NaN, in fp32 too", s->entry->name, s->nonfinite);
        REMEDY(f, "find the derivative that fails with `torch.autograd.set_detect_anomaly(True)`");
    }
    return s != NULL;
}

static void find_values_past_fp16(Findings *f) {
    const Subject *worst = NULL;
    EACH_SUBJECT (s, f->survey)
        if (s->use <= USE_WEIGHT_GRADIENT && s->amax > (worst ? worst->amax : format_largest(FORMAT_FP16)))
            worst = s;
    if (!worst || f->survey->origin != ORIGIN_UNKNOWN) return;
    begin(f, "info", subject_is_gradient(worst) ? "overflow_backward" : "overflow_forward", worst, "amax",
          worst->amax);
    MESSAGE(f, "in fp16, %s would overflow: it reaches %.3g, past 65504", worst->entry->name, worst->amax);
    if (subject_is_gradient(worst))
        recommend_a_scale(f);
    else
        REMEDY(f, "use `torch.bfloat16`, which has fp32's range");
}

// A flushed tail is small beside its own tensor, and only the weights' gradients show whether it matters.
static void find_lost_tail(Findings *f) {
    Damage weights = {0};
    const Subject *worst = NULL;
    double most = 0;
    EACH_SUBJECT (s, f->survey) {
        const double flushed = subject_weight(s) * s->from_repeat.flushed;
        if (s->use == USE_WEIGHT_GRADIENT) damage_add(&weights, &s->from_repeat, subject_weight(s));
        if (!subject_is_gradient(s) || !is_fp16(s) || flushed <= most) continue;
        worst = s;
        most = flushed;
    }
    if (!worst || damage_error(&weights) < UNDERFLOW_ERROR) return;
    const double share = worst->from_repeat.flushed / worst->from_repeat.nonzero;
    begin(f, "warning", "underflow", worst, "flushed_share", share);
    MESSAGE(f,
            "%.0f%% of the non-zero gradients in %s are too small for fp16 and become zero, and the weights' "
            "gradient is %.0f%% off fp32's",
            100 * share, worst->entry->name, 100 * damage_error(&weights));
    recommend_a_scale(f);
}

static void find_underflow(Findings *f) {
    const Underflow worst = survey_worst_underflow(f->survey, f->survey->loss_scale);
    const Subject *s = worst.subject;
    if (!s || (!is_fp16(s) && f->survey->origin != ORIGIN_UNKNOWN)) return;
    const bool all_may_be_lost = worst.damage.nonzero == 0 && is_fp16(s) && !s->repeat && s->count > 0;
    if (damage_error(&worst.damage) < UNDERFLOW_ERROR && !all_may_be_lost) {
        if (f->survey->loss_scale < f->scales.min) find_lost_tail(f);
        return;
    }
    if (is_fp16(s) && !s->repeat) {
        begin(f, "warning", "underflow", s, "amax", s->amax);
        MESSAGE(f,
                "%s is at the bottom of fp16's range: its largest value is %.3g, and what lay below 3e-08 is "
                "already zero",
                s->entry->name, s->amax);
    } else {
        const double share = worst.damage.flushed / worst.damage.nonzero;
        begin(f, is_fp16(s) ? "warning" : "info", "underflow", s, "flushed_share", share);
        MESSAGE(
            f,
            "%.0f%% of the non-zero gradients in %s are too small for fp16 and %s zero, an error of %.0f%%",
            100 * share, s->entry->name, is_fp16(s) ? "become" : "would become",
            100 * damage_error(&worst.damage));
    }
    recommend_a_scale(f);
}

// This is a share of all the weights, with the tensor that adds the most to it.
typedef struct {
    double share;
    const Subject *worst;
} Extent;

static Extent extent_of(const Survey *survey, UpdateCount hit, UpdateCount among) {
    Extent e = {0};
    double hits = 0, cases = 0, most = 0;
    EACH_SUBJECT (s, survey) {
        const double own = subject_weight(s) * s->updates.of[hit];
        if (own > most) e.worst = s;
        most = fmax(most, own);
        hits += own;
        cases += subject_weight(s) * s->updates.of[among];
    }
    e.share = share_of(hits, cases);
    return e;
}

static void find_zero_moments(Findings *f) {
    const Extent e = extent_of(f->survey, ZERO_MOMENT, WITH_GRADIENT);
    if (!e.worst || e.share < ZERO_MOMENT_SHARE) return;
    const AdamSetup *a = &e.worst->adam;
    const bool in_fp16 = a->moment_format == FORMAT_FP16;
    begin(f, "error", "optimizer_underflow", e.worst, "zero_moment_share", e.share);
    MESSAGE(
        f, "Adam's second moment is zero for %.0f%% of the weights that have a gradient, above all in %s; %s",
        100 * e.share, e.worst->entry->name,
        in_fp16 && format_round(FORMAT_FP16, (float)a->rule.epsilon, true) == 0
            ? "epsilon is zero in fp16 too, so those updates divide by zero"
            : "epsilon alone divides those updates");
    if (!in_fp16)
        REMEDY(f, "the squares of these gradients are too small for the moments' format; multiply the loss "
                  "by a constant");
    else if (is_checkpoint(f))
        REMEDY(f, "keep Adam in fp32, with `--recipe fp16_scaler`");
    else
        recommend_master_weights(f, FORMAT_FP16);
}

static void find_swamping_epsilon(Findings *f) {
    const Extent e = extent_of(f->survey, SWAMPED, WITH_GRADIENT);
    if (!e.worst || e.share < SWAMPED_SHARE) return;
    const Updates *u = &e.worst->updates;
    const double typical = exp2(u->swamped_exponents / u->of[SWAMPED]);
    const double better = fmax(SMALLEST_EPSILON, pow(10, floor(log10(typical)) - 3));
    begin(f, "warning", "stagnation", e.worst, "swamped_share", e.share);
    MESSAGE(f,
            "Adam's epsilon of %g swamps the gradients of %.0f%% of the weights, above all in %s, where they "
            "are about %.1g",
            e.worst->adam.rule.epsilon, 100 * e.share, e.worst->entry->name, typical);
    REMEDY(f, is_checkpoint(f) ? "lower it with `--adam-eps %g`" : "give the optimizer `eps=%g`", better);
}

// Norms' weights lie near 1, where a ULP is large, so they can stand still while the rest learns.
static Extent first_frozen(const Survey *survey) {
    EACH_SUBJECT (s, survey) {
        const double share = share_of(s->updates.of[LOST], s->updates.of[MOVING]);
        if (share >= FROZEN_SHARE && s->adam.weight_format != FORMAT_FP32) return (Extent){share, s};
    }
    return (Extent){0};
}

static void find_lost_updates(Findings *f) {
    Extent e = extent_of(f->survey, LOST, MOVING);
    const bool is_general = e.share >= STAGNATION_SHARE;
    if (!is_general) e = first_frozen(f->survey);
    if (!e.worst) return;
    const Format format = e.worst->adam.weight_format;
    begin(f, is_general ? "warning" : "info", "stagnation", e.worst, "lost_share", e.share);
    MESSAGE(f,
            "at a learning rate of %g, %.0f%% of the updates are too small to change their %s weights%s %s",
            e.worst->adam.lr, 100 * e.share, format_name(format).text, is_general ? ", above all in" : " in",
            e.worst->entry->name);
    if (format == FORMAT_FP32)
        REMEDY(f, "raise the learning rate");
    else if (is_checkpoint(f))
        REMEDY(f, "train with `--recipe bf16_kahan`, or with fp32 master weights");
    else
        recommend_master_weights(f, format);
}

static void find_updates_below_bf16(Findings *f) {
    const Extent e = extent_of(f->survey, LOST_IN_BF16, MOVING);
    if (!e.worst || e.share < STAGNATION_SHARE || f->survey->origin != ORIGIN_UNKNOWN ||
        extent_of(f->survey, LOST, MOVING).share >= STAGNATION_SHARE)
        return;
    begin(f, "info", "stagnation", e.worst, "lost_share", e.share);
    MESSAGE(f, "if the weights were kept in bf16, %.0f%% of the updates would round away, above all in %s",
            100 * e.share, e.worst->entry->name);
    recommend_master_weights(f, FORMAT_BF16);
}

cJSON *survey_findings(const Survey *survey) {
    Findings f = {.survey = survey,
                  .scales = survey_safe_scales(survey),
                  .device = json_text_or(survey->recording, "device", "cuda"),
                  .list = cJSON_CreateArray()};
    find_zero_moments(&f);
    // Whatever follows the first infinity is only its consequence.
    if (!find_spoiled_weights(&f) && !find_forward_overflow(&f) && !find_backward_overflow(&f)) {
        find_underflow(&f);
        find_values_past_fp16(&f);
    }
    find_swamping_epsilon(&f);
    find_lost_updates(&f);
    find_updates_below_bf16(&f);
    return f.list;
}

// Finds the loss scales at which fp16 holds a file's gradients. A power of two only moves a histogram, so the
// tensors are not read again.
#include "src/inspect/survey.h"

#define SAFE_ERROR 0.05
// Flushing is a bias, which adds up where rounding noise cancels. So the flushed values may make up only this
// much of the sum of a gradient's magnitudes.
#define SAFE_LOST_MASS 0.001
enum { ROOM = 64 }; // Gradients grow and shrink in training, so a suggestion stays this far below overflow.
enum { SUBNORMAL_ULP = -24, SMALLEST_NORMAL = -14, MOST_OCTAVES = 320 }; // The first two are fp16's.

// A recording shows which gradients pass through fp16. If none does, or the file is another, any of them may.
typedef struct {
    bool only_fp16, only_matrices;
} Choosing;

static bool is_gradient(const Subject *s) { return subject_is_gradient(s) && !s->is_repeat; }

// The gradient of a bias before a norm or a softmax is nothing but rounding noise, so vectors are passed
// over.
static Choosing choosing_of(const Survey *survey) {
    Choosing c = {0};
    EACH_SUBJECT (s, survey)
        c.only_fp16 |=
            is_gradient(s) && s->stored.format == FORMAT_FP16 && survey->origin == ORIGIN_RECORDING;
    EACH_SUBJECT (s, survey)
        c.only_matrices |= is_gradient(s) && cJSON_GetArraySize(s->shape) > 1 &&
                           (!c.only_fp16 || s->stored.format == FORMAT_FP16);
    return c;
}

static bool may_underflow(const Subject *s, Choosing c) {
    return is_gradient(s) && (!c.only_fp16 || s->stored.format == FORMAT_FP16) &&
           (!c.only_matrices || cJSON_GetArraySize(s->shape) > 1);
}

// A flushed value is lost whole, and a subnormal one is off by a uniform part of half a ULP.
static Underflow underflow_at(const Subject *s, double loss_scale) {
    const int shift = (int)lround(log2(loss_scale / s->loss_scale));
    Damage d = {0};
    double mass = 0, lost_mass = 0;
    for (int i = 0; i < s->bin_count; i++) {
        const int bin = s->first_bin + i, exponent = bin - F32_BIAS + shift;
        const double count = (double)s->bins[i].count;
        const double squares =
            ldexp((double)s->bins[i].squares, 2 * (exponent + (bin == 0) - (SQUARED_BITS - 1)));
        d.nonzero += count;
        d.squares += squares;
        mass += sqrt(count * squares);
        if (exponent < SUBNORMAL_ULP - 1) {
            d.flushed += count;
            d.errors += squares;
            lost_mass += sqrt(count * squares);
        } else if (exponent < SMALLEST_NORMAL) {
            d.errors += ldexp(count / 12, 2 * SUBNORMAL_ULP);
        }
    }
    return (Underflow){s, d, share_of(lost_mass, mass)};
}

Underflow survey_worst_underflow(const Survey *survey, double loss_scale) {
    const Choosing choosing = choosing_of(survey);
    Underflow worst = {0};
    EACH_SUBJECT (s, survey) {
        if (!may_underflow(s, choosing)) continue;
        const Underflow u = underflow_at(subject_exact(s), loss_scale);
        worst.lost_mass = fmax(worst.lost_mass, u.lost_mass);
        if (worst.damage.nonzero > 0 && damage_error(&u.damage) <= damage_error(&worst.damage)) continue;
        worst.subject = s;
        worst.damage = u.damage;
    }
    return worst;
}

// Autocast computes a weight's gradient in fp16 before it widens it, so those can always overflow.
static double largest_unscaled_gradient(const Survey *survey) {
    const Choosing choosing = choosing_of(survey);
    double amax = 0;
    EACH_SUBJECT (s, survey) {
        const bool is_wide =
            choosing.only_fp16 && s->stored.format != FORMAT_FP16 && s->use != USE_WEIGHT_GRADIENT;
        if (!is_gradient(s) || is_wide) continue;
        if (subject_exact(s)->nonfinite > 0) return INFINITY;
        amax = fmax(amax, subject_exact(s)->amax / s->loss_scale);
    }
    return amax;
}

static bool loses_little(const Survey *survey, double loss_scale) {
    const Underflow worst = survey_worst_underflow(survey, loss_scale);
    return damage_error(&worst.damage) <= SAFE_ERROR && worst.lost_mass <= SAFE_LOST_MASS;
}

SafeScales survey_safe_scales(const Survey *survey) {
    const double amax = largest_unscaled_gradient(survey);
    if (amax == 0 || isinf(amax)) return (SafeScales){.suggested = NAN};
    const int top = ilogb(format_largest(FORMAT_FP16) / amax);
    int low = top - MOST_OCTAVES, high = top + MOST_OCTAVES;
    while (high - low > 1) {
        const int middle = low + (high - low) / 2;
        *(loses_little(survey, ldexp(1, middle)) ? &high : &low) = middle;
    }
    const int suggested = (int)max_i64(top - ilogb(ROOM), high + (top - high) / 2);
    return (SafeScales){true, ldexp(1, high), ldexp(1, top), high <= top ? ldexp(1, suggested) : NAN};
}

// Judges whether a recipe's update is too far from fp32's. scripts/bench_alarms.py scores the limits.
#include "src/diagnose/harm.h"

#include <stdlib.h>

#include "src/ranks/ranks.h"

// Noise averages out over the steps, so it takes a lot to do harm. The 4-bit recipes have up to 0.5.
#define HARMFUL_NOISE 0.65
// A smaller error is harm if the counts point at a site, or if much of it is a bias, which never averages
// out.
#define SUSPICIOUS_ERROR 0.35
#define HARMFUL_BIAS 0.25

static double dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

// Each of these two returns a squared figure for one matrix, from the samples of its gradients.
// The second batch's samples lie `stride` further on.
typedef double (*Figure)(const float *ours, const float *fp32, int64_t count, int64_t stride);

static double squared_sine(const float *ours, const float *fp32, int64_t count, int64_t stride) {
    (void)stride;
    const double along = dot(ours, fp32, count);
    return along > 0 ? 1 - along / dot(ours, ours, count) * along / dot(fp32, fp32, count) : 1;
}

// Noise is independent between two batches, so the product of their errors keeps only the bias.
static double squared_bias(const float *ours, const float *fp32, int64_t count, int64_t stride) {
    double shared = 0;
    for (int64_t i = 0; i < count; i++)
        shared += ((double)ours[i] - fp32[i]) * ((double)ours[i + stride] - fp32[i + stride]);
    const double sizes = sqrt(dot(fp32, fp32, count)) * sqrt(dot(fp32 + stride, fp32 + stride, count));
    return sizes > 0 ? fmin(1, fmax(-1, shared / sizes)) : 0;
}

// A matrix counts by its size, but a large vocabulary's no more than an MLP's.
static double over_matrices(Figure figure, const Examination *e, const TrialGradients *ours) {
    const ModelConfig *c = &e->trials.trainer->model.config;
    double sum = 0, weights = 0;
    int64_t at = 0;
    for (Parameter p = {0}; parameter_next(&p, c); at += trial_sample_size(&p)) {
        const float *fp32 = e->fp32.values + at;
        const int64_t count = trial_sample_size(&p);
        if (p.rank != 2 || dot(fp32, fp32, count) == 0) continue;
        const double weight = (double)min_i64(parameter_size(&p), c->width * c->mlp_width);
        sum += weight * figure(ours->values + at, fp32, count, e->trials.sample_size);
        weights += weight;
    }
    return weights > 0 ? sqrt(fmax(0, sum / weights)) : 0;
}

static bool is_usable(const Examination *e, const TrialGradients *g) {
    return g->values && !e->trials.failed && isfinite(dot(g->values, g->values, e->trials.sample_size));
}

double examination_error(Examination *e, const Recipe *recipe, float loss_scale) {
    TrialGradients ours = trial_run(&e->trials, recipe, loss_scale, 1);
    const double error = is_usable(e, &ours) ? over_matrices(squared_sine, e, &ours) : 1;
    free(ours.values);
    return error;
}

static double measure_bias(Examination *e, const Recipe *recipe) {
    free(e->fp32.values);
    e->fp32 = trial_run(&e->trials, recipe_fp32(), 1, TRIAL_BATCHES);
    TrialGradients ours = trial_run(&e->trials, recipe, e->loss_scale, TRIAL_BATCHES);
    const double bias = is_usable(e, &ours) ? over_matrices(squared_bias, e, &ours) : 0;
    free(ours.values);
    return bias;
}

static void judge(Harm *h, Examination *e, Evidence evidence) {
    const Recipe *recipe = e->trials.trainer->model.recipe;
    TrialGradients ours = trial_run(&e->trials, recipe, e->loss_scale, 1);
    h->measured = is_usable(e, &e->fp32) && is_usable(e, &ours);
    if (h->measured) h->error = over_matrices(squared_sine, e, &ours);
    free(ours.values);
    if (!h->measured) return;
    const bool suspicious = h->error >= SUSPICIOUS_ERROR;
    h->harmful = evidence.certain || h->error >= HARMFUL_NOISE || (suspicious && evidence.suspect);
    if (h->harmful || !suspicious) return;
    h->bias = measure_bias(e, recipe);
    h->harmful = h->bias >= HARMFUL_BIAS;
}

// A recipe with some sites in fp32 may need more memory than either fp32 or the run's own.
static void find_cure_that_fits(Harm *h, Examination *e, Evidence evidence) {
    const Harm judged = *h;
    find_cure(h, e, evidence);
    while (e->trials.misfit && trials_shrink(&e->trials)) {
        free(e->fp32.values);
        e->fp32 = trial_run(&e->trials, recipe_fp32(), 1, 1);
        *h = judged;
        find_cure(h, e, evidence);
    }
}

static bool examine(Harm *h, Trainer *t, Evidence evidence, Error *error) {
    Examination e = {.trials = trials_begin(t, error), .loss_scale = evidence.loss_scale};
    e.fp32 = trial_run(&e.trials, recipe_fp32(), 1, 1);
    judge(h, &e, evidence);
    if (h->harmful) find_cure_that_fits(h, &e, evidence);
    free(e.fp32.values);
    return trials_end(&e.trials);
}

bool harm_measure(Harm *h, Trainer *t, Evidence evidence, Error *error) {
    *h = (Harm){0};
    if (ranks_leads() && !examine(h, t, evidence, error)) return ranks_abort(error);
    ranks_share(h, sizeof *h, 0);
    return true;
}

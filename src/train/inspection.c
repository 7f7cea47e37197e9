#include "src/train/inspection.h"

#include "src/ranks/ranks.h"

enum { SAMPLE = 2 * MOMENT_BLOCK };

// Of the learning rate. A smaller update belongs to a weight whose gradient has died away.
#define SMALLEST_WANTED 1e-3f

// Whole blocks of moments from the middle of a parameter, of which `begin` to `end` are its own.
typedef struct {
    float weights[SAMPLE], m[SAMPLE], v[SAMPLE];
    int64_t begin, end;
} Sample;

static bool read_sample(Sample *s, const Trainer *t, const Parameter *p, Error *error) {
    const int64_t first = (p->offset + parameter_size(p) / 2) / MOMENT_BLOCK * MOMENT_BLOCK,
                  count = min_i64(SAMPLE, t->model.parameter_count - first);
    s->begin = max_i64(0, p->offset - first);
    s->end = min_i64(count, p->offset + parameter_size(p) - first);
    return parameter_array_read(&t->master, first, s->weights, count, error) &&
           parameter_array_read(&t->adam_m, first, s->m, count, error) &&
           parameter_array_read(&t->adam_v, first, s->v, count, error);
}

// Estimated numbers of elements.
typedef struct {
    double hits, cases, most_hits;
} Tally;

static void tally_add(Tally *tally, Finding *finding, const Parameter *p, double hits, double cases) {
    if (hits > tally->most_hits || !*finding->parameter) {
        snprintf(finding->parameter, sizeof finding->parameter, "%s", p->name);
        tally->most_hits = hits;
    }
    tally->hits += hits, tally->cases += cases;
    finding->share = tally->cases > 0 ? tally->hits / tally->cases : 0;
}

// Stochastic rounding and Kahan's sum also leave most weights as they are, but deliver those updates later.
static bool rounds_away(const OptimizerKind *kind, float weight, float change) {
    return kind->rounding == UPDATE_NEAREST && round_to_storage(kind->weights, weight - change) == weight;
}

bool inspect_optimizer(Inspection *result, double *sizes, Trainer *t, double lr, Error *error) {
    *result = (Inspection){0};
    const AdamStep step = adam_step(max_i64(1, t->progress.updates), lr, 0, t->settings->adam_eps);
    Tally updates = {0}, moments = {0}, stalls = {0};
    for (Parameter p = {0}; parameter_next(&p, &t->model.config); sizes++) {
        Sample s = {0};
        if (!read_sample(&s, t, &p, error)) return false;
        double wanted = 0, lost = 0, moving = 0, without_v = 0, stalled = 0, squares = 0;
        for (int64_t i = s.begin; i < s.end; i++) {
            const float change = step.step_size * s.m[i] / (sqrtf(s.v[i]) * step.v_correction + step.epsilon);
            const bool is_wanted = fabsf(change) > SMALLEST_WANTED * lr && isfinite(s.weights[i]);
            wanted += is_wanted;
            lost += is_wanted && rounds_away(&t->model.recipe->optimizer, s.weights[i], change);
            moving += s.m[i] != 0;
            without_v += s.m[i] != 0 && s.v[i] == 0;
            stalled += s.m[i] != 0 &&
                       (isinf(s.v[i]) || sqrtf(s.v[i]) * step.v_correction < SMALLEST_WANTED * step.epsilon);
            result->infinite_moments |= isinf(s.v[i]);
            squares += (double)s.weights[i] * s.weights[i];
        }
        const double sampled = (double)(s.end - s.begin), each = (double)parameter_size(&p) / sampled;
        tally_add(&updates, &result->lost_updates, &p, each * lost, each * wanted);
        tally_add(&moments, &result->zero_moments, &p, each * without_v, each * moving);
        tally_add(&stalls, &result->stalled, &p, each * stalled, each * moving);
        const double size = sqrt(squares / sampled);
        const bool is_bias = p.rank == 1 && p.init != INIT_ONE;
        if (!is_bias && *sizes > 0 && size / *sizes > result->growth) { // from 0, all is growth
            result->growth = size / *sizes;
            snprintf(result->grown, sizeof result->grown, "%s", p.name);
        }
        *sizes = size;
    }
    ranks_share(result, sizeof *result, 0);
    return true;
}

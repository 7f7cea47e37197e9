#include "src/diagnose/inspection.h"

#include "src/ranks/ranks.h"

// These are estimated numbers of weights.
typedef struct {
    double hits, cases, most_hits;
} Tally;

static void tally_add(Tally *tally, Estimate *estimate, const Parameter *p, double hits, double cases) {
    if (hits > tally->most_hits || tally->cases == 0) {
        estimate->worst = p->id;
        tally->most_hits = hits;
    }
    tally->hits += hits;
    tally->cases += cases;
    estimate->share = tally->cases > 0 ? tally->hits / tally->cases : 0;
}

bool inspect_optimizer(Inspection *result, double *sizes, const Optimizer *o, int64_t updates, double lr,
                       Error *error) {
    *result = (Inspection){0};
    Tally losses = {0}, zeros = {0}, stalls = {0};
    for (Parameter p = {0}; parameter_next(&p, &o->model->config);) {
        WeightUpdate sample[UPDATE_SAMPLE];
        int64_t count;
        if (!optimizer_sample(sample, &count, o, &p, updates, lr, error)) return false;
        double wanted = 0, lost = 0, with_gradient = 0, zero_moments = 0, stalled = 0, squares = 0;
        for (const WeightUpdate *u = sample; u < sample + count; u++) {
            wanted += u->wanted;
            lost += u->rounds_away;
            with_gradient += u->has_gradient;
            zero_moments += u->zero_moment;
            stalled += u->has_gradient ? u->damping : 0;
            result->infinite_moments |= u->infinite_moment;
            squares += (double)u->weight * u->weight;
        }
        const double each =
            (double)parameter_size(&p) / (double)count; // A sampled weight stands for so many.
        tally_add(&losses, &result->lost_updates, &p, each * lost, each * wanted);
        tally_add(&zeros, &result->zero_moments, &p, each * zero_moments, each * with_gradient);
        // A rare token's gradient is tiny in any healthy run.
        const ModuleInfo *module = parameter_module(&p);
        if (module->inputs != DIM_VOCAB && module->outputs != DIM_VOCAB)
            tally_add(&stalls, &result->stalled, &p, each * stalled, each * with_gradient);

        // A bias may start from 0, so its growth says nothing.
        const double size = sqrt(squares / (double)count), before = sizes[p.index];
        if (p.id.role != ROLE_BIAS && before > 0 && size / before > result->growth) {
            result->growth = size / before;
            result->grown = p.id;
        }
        sizes[p.index] = size;
    }
    ranks_share(result, sizeof *result, 0);
    return true;
}

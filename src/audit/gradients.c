// Compares a recipe's gradients with fp32's, as a whole and parameter by parameter.
#include <stdlib.h>

#include "src/audit/auditor.h"

typedef struct {
    Parameter parameter;
    Agreement agreement;
} Gradient;

static double badness(const Gradient *g) {
    if (!isfinite(g->agreement.errors)) return INFINITY;
    return g->agreement.rr > 0 ? agreement_error(&g->agreement) : 0;
}

static int worst_first(const void *left, const void *right) {
    const Gradient *a = left, *b = right;
    if (badness(a) != badness(b)) return badness(a) < badness(b) ? 1 : -1;
    return (int)(a->parameter.index - b->parameter.index);
}

static void add_agreement(cJSON *json, const Agreement *a) {
    cJSON_AddNumberToObject(json, "cosine", a->gg == 0 && a->rr > 0 ? 0 : agreement_cosine(a));
    cJSON_AddNumberToObject(json, "relative_error", agreement_error(a));
}

static void add_gradients(cJSON *json, const Agreement *by_parameter, const ModelConfig *config) {
    const size_t count = (size_t)parameter_tensors(config);
    Gradient *all = allocate(count, sizeof *all);
    for (Parameter p = {0}; parameter_next(&p, config);) all[p.index] = (Gradient){p, by_parameter[p.index]};
    qsort(all, count, sizeof *all, worst_first);
    cJSON *rows = cJSON_AddArrayToObject(json, "gradients");
    for (size_t i = 0; i < count; i++) {
        cJSON *row = json_append_object(rows);
        cJSON_AddStringToObject(row, "tensor", all[i].parameter.name.text);
        add_agreement(row, &all[i].agreement);
    }
    free(all);
}

// This uses the loss scale that a run would. A dynamic one halves until no batch overflows.
static bool compare_gradients(cJSON *json, float *scale, Auditor *a, Trainer *t, Error *error) {
    const size_t count = (size_t)parameter_tensors(&t->model.config);
    Agreement *by_parameter = allocate(count, sizeof *by_parameter);
    *scale = t->model.recipe->features & RECIPE_LOSS_SCALE ? (float)a->train.loss_scale.initial : 1;
    Measurement m;
    bool measured = auditor_measure(&m, by_parameter, a, t, *scale, a->options->batches, error);
    while (measured && m.overflows && isfinite(m.loss) && t->rules.scaler.dynamic &&
           *scale / 2 >= LOSS_SCALE_MIN) {
        memset(by_parameter, 0, count * sizeof *by_parameter);
        *scale /= 2;
        measured = auditor_measure(&m, by_parameter, a, t, *scale, a->options->batches, error);
    }
    cJSON_AddNumberToObject(json, "loss", m.loss);
    cJSON_AddNumberToObject(json, "loss_scale", *scale);
    cJSON_AddBoolToObject(json, "overflows", m.overflows);
    add_agreement(json, &m.all);
    add_gradients(json, by_parameter, &t->model.config);
    free(by_parameter);
    return measured;
}

bool audit_recipe(cJSON *json, Auditor *a, const Recipe *recipe, Error *error) {
    fprintf(stderr, "%s gradients and loss scales\n", recipe->name);
    cJSON_AddStringToObject(json, "recipe", recipe->name);
    Trainer t;
    float scale = 1;
    bool done = auditor_open_trainer(&t, a, recipe, error);
    if (done) model_announce_sums(&t.model);
    done = done && compare_gradients(json, &scale, a, &t, error) && audit_window(json, a, &t, error) &&
           audit_update(json, a, &t, scale, error);
    trainer_close(&t);
    if (!done || !a->options->rank_sites) return done;
    // No site could be ranked at a scale that overflows.
    const cJSON *largest_safe = json_member(json_member(json, "window"), "max");
    if (cJSON_IsTrue(json_member(json, "overflows")) && largest_safe)
        scale = (float)largest_safe->valuedouble;
    return audit_ranking(json, a, recipe, scale, error);
}

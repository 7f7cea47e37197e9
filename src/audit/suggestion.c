// Finds the recipe with the most matmul work in a low-precision format whose gradient error stays within a
// budget.
//
// A candidate is one of the three matmuls of one of the layers' linear layers. Rounding errors are nearly
// independent, so their squares add, and this is a knapsack: the candidates are taken by their work per
// squared error. Each that seems to fit is then measured with the others, so the budget holds by measurement
// and not by that estimate.
#include <stdlib.h>

#include "src/audit/auditor.h"
#include "src/base/progress_bar.h"

typedef struct {
    Module module;
    double work;
    unsigned chosen; // These matmuls are in the low-precision format.
} LinearPlan;

typedef struct {
    LinearPlan *linear;
    unsigned matmul;
    double cost; // its squared error
} Candidate;

typedef struct {
    Auditor *auditor;
    const AuditOptions *options;
    LinearPlan *linears;
    Candidate *candidates;
    int64_t linear_count, candidate_count;
} Search;

static void take(const Candidate *c) { c->linear->chosen |= c->matmul; }
static void give_back(const Candidate *c) { c->linear->chosen &= ~c->matmul; }

static void list_candidates(Search *s) {
    const ModelConfig *config = &s->auditor->inputs->model.config;
    s->linears = allocate((size_t)parameter_tensors(config), sizeof *s->linears);
    s->candidates = allocate(3 * (size_t)parameter_tensors(config), sizeof *s->candidates);
    for (Parameter p = {0}; parameter_next(&p, config);) {
        if (!is_layer_matrix(&p)) continue;
        LinearPlan *linear = &s->linears[s->linear_count++];
        *linear = (LinearPlan){.module = p.id.module, .work = (double)parameter_size(&p)};
        for (const Choice *m = MATMULS; m->name; m++)
            s->candidates[s->candidate_count++] = (Candidate){.linear = linear, .matmul = (unsigned)m->value};
    }
}

// The chosen matmuls get the casts of this recipe.
static const Recipe *lending_recipe(const char *format) {
    if (strcmp(format, "nvfp4") == 0) return recipe_from_name(format);
    return recipe_from_name(strcmp(format, "e4m3") == 0 ? "mxfp8" : "mxfp4");
}

// Narrows one of that recipe's rules, such as that for h.*.input, to a linear layer and its chosen matmuls.
static void add_rule(cJSON *rules, const cJSON *lent, const LinearPlan *linear) {
    const char *role = strrchr(json_text(lent, "sites"), '.') + 1;
    unsigned matmuls = linear->chosen;
    for (const RoleInfo *r = ROLES; r < ROLES + ROLE_COUNT; r++)
        if (strcmp(r->name, role) == 0) matmuls &= r->read_by;
    if (!matmuls) return;
    char pattern[2 * sizeof(Name)];
    snprintf(pattern, sizeof pattern, "%s.%s", module_name(linear->module).text, role);
    cJSON *rule = cJSON_Duplicate(lent, true), *list = cJSON_AddArrayToObject(rule, "matmuls");
    cJSON_SetValuestring(json_member(rule, "sites"), pattern);
    for (const Choice *m = MATMULS; m->name; m++)
        if (matmuls & (unsigned)m->value) cJSON_AddItemToArray(list, cJSON_CreateString(m->name));
    cJSON_AddItemToArray(rules, rule);
}

static cJSON *recipe_json(const Search *s) {
    cJSON *json = cJSON_CreateObject();
    cJSON_AddStringToObject(json, "base", "bf16");
    cJSON_AddNumberToObject(json, "layers", (double)s->auditor->inputs->model.config.layers);
    cJSON *rules = cJSON_AddArrayToObject(json, "rules");
    const cJSON *lent_rules = json_member(lending_recipe(s->options->format)->json, "rules"), *lent;
    for (const LinearPlan *linear = s->linears; linear < s->linears + s->linear_count; linear++)
        cJSON_ArrayForEach (lent, lent_rules) add_rule(rules, lent, linear);
    return json;
}

static bool measure(double *relative_error, const Search *s, Error *error) {
    const Recipe *recipe;
    return recipe_from_json(&recipe, recipe_json(s), s->options->suggest, error) &&
           auditor_error_of(relative_error, s->auditor, recipe, 1, s->options->batches, error);
}

static int cheapest_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    const double x = a->cost / a->linear->work, y = b->cost / b->linear->work;
    if (x != y) return (x > y) - (x < y);
    return a->linear != b->linear ? (int)(a->linear - b->linear) : (int)a->matmul - (int)b->matmul;
}

static bool price_candidates(Search *s, double base_error, Error *error) {
    ProgressBar progress = progress_bar_begin("suggest", s->candidate_count);
    bool measured = true;
    for (int64_t i = 0; measured && i < s->candidate_count; i++) {
        Candidate *c = &s->candidates[i];
        progress_bar_count(&progress, "matmul", i + 1);
        double alone = 0;
        take(c);
        measured = measure(&alone, s, error);
        give_back(c);
        c->cost = fmax(0, alone * alone - base_error * base_error);
    }
    progress_bar_end(&progress);
    qsort(s->candidates, (size_t)s->candidate_count, sizeof *s->candidates, cheapest_first);
    return measured;
}

// `spent` comes in as bf16's error, and leaves as that of the result.
static bool fill_budget(double *spent, Search *s, Error *error) {
    const double budget = s->options->budget, limit = budget * budget;
    const Candidate *next = s->candidates, *end = next + s->candidate_count;

    // Seven eighths of the budget's square are spent on the estimate alone.
    for (double estimate = *spent * *spent; next < end && estimate + next->cost <= limit * 7 / 8; next++) {
        estimate += next->cost;
        take(next);
    }
    // If that was too much, the latest candidates are given back.
    if (!measure(spent, s, error)) return false;
    while (*spent > budget && next > s->candidates) {
        next--;
        give_back(next);
        if (!measure(spent, s, error)) return false;
    }
    // The rest is spent one measured candidate at a time.
    for (; next < end; next++) {
        if (*spent * *spent + next->cost / 2 > limit) continue;
        double with_it = 0;
        take(next);
        if (!measure(&with_it, s, error)) return false;
        if (with_it <= budget)
            *spent = with_it;
        else
            give_back(next);
    }
    return true;
}

static double chosen_share(const Search *s, unsigned matmuls) {
    double chosen = 0, all = 0;
    for (const Candidate *c = s->candidates; c < s->candidates + s->candidate_count; c++) {
        if (c->matmul & matmuls) all += c->linear->work;
        if (c->matmul & matmuls & c->linear->chosen) chosen += c->linear->work;
    }
    return chosen / all;
}

static bool write_result(cJSON *report, const Search *s, double spent, Error *error) {
    cJSON *json = cJSON_AddObjectToObject(report, "suggestion");
    cJSON_AddStringToObject(json, "file", s->options->suggest);
    cJSON_AddStringToObject(json, "format", s->options->format);
    cJSON_AddNumberToObject(json, "layers", (double)s->auditor->inputs->model.config.layers);
    cJSON_AddNumberToObject(json, "budget", s->options->budget);
    cJSON_AddNumberToObject(json, "relative_error", spent);
    cJSON_AddNumberToObject(json, "work_share", chosen_share(s, ALL_MATMULS));
    cJSON *by_matmul = cJSON_AddObjectToObject(json, "work_share_by_matmul");
    for (const Choice *m = MATMULS; m->name; m++)
        cJSON_AddNumberToObject(by_matmul, m->name, chosen_share(s, (unsigned)m->value));

    char summary[128];
    snprintf(summary, sizeof summary,
             "bf16, with %.0f%% of the layers' matmul work in %s, at a gradient error of %.3g",
             100 * chosen_share(s, ALL_MATMULS), s->options->format, spent);
    cJSON *recipe = recipe_json(s);
    cJSON_AddStringToObject(recipe, "summary", summary);
    return json_write_new_file(s->options->suggest, recipe, s->options->overwrite, error);
}

static bool search(cJSON *report, Search *s, Error *error) {
    double spent = 0;
    if (!measure(&spent, s, error)) return false;
    if (!(spent <= s->options->budget))
        return BAD_INPUT(error, "--budget %g is below the %.3g of bf16, which the suggestion starts from",
                         s->options->budget, spent);
    return price_candidates(s, spent, error) && fill_budget(&spent, s, error) &&
           write_result(report, s, spent, error);
}

bool audit_suggestion(cJSON *report, Auditor *a, Error *error) {
    Search s = {.auditor = a, .options = a->options};
    list_candidates(&s);
    const bool done = search(report, &s, error);
    free(s.linears);
    free(s.candidates);
    return done;
}

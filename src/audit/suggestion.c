// The recipe with the most matmul work in a narrow format whose gradient error stays within a budget.
//
// A choice is one of the three matmuls of one of the blocks' linear layers. Rounding errors are nearly
// independent, so their squares add, and this is a knapsack: the choices are taken by their work per squared
// error. Each that seems to fit is then measured with the others, so the budget holds by measurement and not
// by that estimate.
#include <stdlib.h>

#include "src/audit/auditor.h"
#include "src/base/progress_bar.h"

enum { MATMULS = 3, BLOCK = 32 };

typedef struct {
    char sites[64];
    double work;
    unsigned narrow; // MatmulKinds
} Plan;              // of one linear layer

typedef struct {
    Plan *layer;
    unsigned matmul;
    double cost; // its squared error
} Choice;

typedef struct {
    Auditor *auditor;
    Plan *layers;
    Choice *choices;
    int64_t layer_count, choice_count;
} Search;

static void list_choices(Search *s) {
    const ModelConfig *config = &s->auditor->experiment->config;
    s->layers = allocate((size_t)parameter_tensors(config), sizeof *s->layers);
    s->choices = allocate((size_t)parameter_tensors(config) * MATMULS, sizeof *s->choices);
    for (Parameter p = {0}; parameter_next(&p, config);) {
        if (p.rank != 2 || !parameter_in_block(&p)) continue;
        Plan *layer = &s->layers[s->layer_count++];
        snprintf(layer->sites, sizeof layer->sites, "%s.*", p.prefix);
        layer->work = (double)parameter_size(&p);
        for (int bit = 0; bit < MATMULS; bit++) s->choices[s->choice_count++] = (Choice){layer, 1u << bit, 0};
    }
}

// OCP's microscaling, as in mxfp8 and mxfp4.
static cJSON *recipe_json(const Search *s) {
    cJSON *json = cJSON_CreateObject();
    cJSON_AddStringToObject(json, "base", "bf16");
    cJSON *rules = cJSON_AddArrayToObject(json, "rules");
    for (const Plan *layer = s->layers; layer < s->layers + s->layer_count; layer++) {
        if (!layer->narrow) continue;
        cJSON *rule = json_append_object(rules);
        cJSON_AddStringToObject(rule, "sites", layer->sites);
        cJSON_AddStringToObject(rule, "format", s->auditor->settings->format);
        cJSON_AddStringToObject(rule, "scaling", "block");
        cJSON_AddNumberToObject(rule, "block", BLOCK);
        cJSON *matmuls = cJSON_AddArrayToObject(rule, "matmuls");
        for (int bit = 0; bit < MATMULS; bit++)
            if (layer->narrow >> bit & 1)
                cJSON_AddItemToArray(matmuls, cJSON_CreateString(MATMUL_NAMES[bit]));
    }
    return json;
}

static bool measure(double *relative_error, const Search *s, Error *error) {
    const Recipe *recipe;
    return recipe_from_json(&recipe, recipe_json(s), s->auditor->settings->suggest, error) &&
           auditor_error_of(relative_error, s->auditor, recipe, 1, s->auditor->settings->batches, error);
}

static int cheapest_first(const void *left, const void *right) {
    const Choice *a = left, *b = right;
    const double x = a->cost / a->layer->work, y = b->cost / b->layer->work;
    if (x != y) return (x > y) - (x < y);
    return a->layer != b->layer ? (int)(a->layer - b->layer) : (int)a->matmul - (int)b->matmul;
}

static bool price_choices(Search *s, double base_error, Error *error) {
    ProgressBar progress = progress_bar_begin("suggest", s->choice_count, 0);
    bool measured = true;
    for (Choice *c = s->choices; measured && c < s->choices + s->choice_count; c++) {
        progress_bar_count(&progress, "matmul", c - s->choices + 1);
        double alone = 0;
        c->layer->narrow = c->matmul;
        measured = measure(&alone, s, error);
        c->layer->narrow = 0;
        c->cost = fmax(0, alone * alone - base_error * base_error);
    }
    progress_bar_end(&progress);
    qsort(s->choices, (size_t)s->choice_count, sizeof *s->choices, cheapest_first);
    return measured;
}

// The last eighth of the budget's square is spent one measured choice at a time, and all before it on trust.
// If that trust was misplaced, the latest choices are given back.
static bool fill_budget(double *spent, Search *s, Error *error) {
    const double budget = s->auditor->settings->budget, limit = budget * budget;
    Choice *c = s->choices, *end = c + s->choice_count;
    for (double estimate = *spent * *spent; c < end && (estimate += c->cost) <= limit * 7 / 8; c++)
        c->layer->narrow |= c->matmul;
    for (bool over = true; over;) {
        if (!measure(spent, s, error)) return false;
        over = *spent > budget && c > s->choices;
        if (over) c--, c->layer->narrow &= ~c->matmul;
    }
    for (; c < end; c++) {
        if (*spent * *spent + c->cost / 2 > limit) continue;
        double with = 0;
        c->layer->narrow |= c->matmul;
        if (!measure(&with, s, error)) return false;
        if (with <= budget)
            *spent = with;
        else
            c->layer->narrow &= ~c->matmul;
    }
    return true;
}

static double narrow_share(const Search *s, unsigned matmuls) {
    double narrow = 0, all = 0;
    for (const Choice *c = s->choices; c < s->choices + s->choice_count; c++) {
        if (c->matmul & matmuls) all += c->layer->work;
        if (c->matmul & matmuls & c->layer->narrow) narrow += c->layer->work;
    }
    return narrow / all;
}

static bool write_result(cJSON *report, const Search *s, double spent, Error *error) {
    const Settings *settings = s->auditor->settings;
    cJSON *json = cJSON_AddObjectToObject(report, "suggestion");
    cJSON_AddStringToObject(json, "file", settings->suggest);
    cJSON_AddStringToObject(json, "format", settings->format);
    cJSON_AddNumberToObject(json, "budget", settings->budget);
    cJSON_AddNumberToObject(json, "relative_error", spent);
    cJSON_AddNumberToObject(json, "work_share", narrow_share(s, ALL_MATMULS));
    cJSON *by_matmul = cJSON_AddObjectToObject(json, "work_share_by_matmul");
    for (int bit = 0; bit < MATMULS; bit++)
        cJSON_AddNumberToObject(by_matmul, MATMUL_NAMES[bit], narrow_share(s, 1u << bit));

    char summary[128];
    snprintf(summary, sizeof summary,
             "bf16, with %.0f%% of the blocks' matmul work in %.8s, at a gradient error of %.3g",
             100 * narrow_share(s, ALL_MATMULS), settings->format, spent);
    cJSON *recipe = recipe_json(s);
    cJSON_AddStringToObject(recipe, "summary", summary);
    return json_write_file(settings->suggest, recipe, error);
}

bool audit_suggestion(cJSON *report, Auditor *a, Error *error) {
    Search s = {.auditor = a};
    list_choices(&s);
    double spent = 0;
    const bool done =
        measure(&spent, &s, error) &&
        (spent <= a->settings->budget ||
         BAD_INPUT(error, "--budget %g is below the %.3g of bf16, which the suggestion starts from",
                   a->settings->budget, spent)) &&
        price_choices(&s, spent, error) && fill_budget(&spent, &s, error) &&
        write_result(report, &s, spent, error);
    free(s.layers);
    free(s.choices);
    return done;
}

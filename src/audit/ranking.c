// The error that each site of a recipe causes alone, with all the rest in fp32, on the first batch.
#include <stdlib.h>

#include "src/audit/auditor.h"
#include "src/base/format_names.h"
#include "src/base/progress_bar.h"
#include "src/storage/quantized_file.h"

typedef struct {
    char prefix[64], name[80];
    const char *role;
    SiteFormats formats;
    double error;
    int64_t place; // in the model
} Candidate;

// The accumulators have no counts and so no place in the list of sites. They go with their layer's weight.
static int64_t list_candidates(Candidate *all, const Auditor *a, const Recipe *recipe, const Site *sites,
                               int64_t count) {
    int64_t listed = 0;
    for (const Site *site = sites; site < sites + count; site++) {
        const char *roles[] = {site_role(site), "accumulator"};
        for (int r = 0; !site->second && r < 1 + (strcmp(roles[0], "weight") == 0); r++) {
            Candidate *c = &all[listed];
            *c = (Candidate){.role = roles[r], .place = listed};
            snprintf(c->prefix, sizeof c->prefix, "%.*s", site->role_start - 1, site->name);
            snprintf(c->name, sizeof c->name, "%.*s%s", site->role_start, site->name, c->role);
            c->formats = recipe_site(recipe, &a->experiment->config, c->prefix, c->role);
            listed += c->formats.quantized || c->formats.packing.kind || c->formats.stored != FORMAT_FP32;
        }
    }
    return listed;
}

// A Hadamard transform has to cancel, so the other operand gets it too, with a rounding that is next to none.
static bool measure(Candidate *c, Auditor *a, const Recipe *recipe, float loss_scale, Error *error) {
    char partner[80];
    snprintf(partner, sizeof partner, "%s.%s", c->prefix,
             strcmp(c->role, "input") == 0 ? "grad_output" : "input");
    RecipeRule rules[] = {
        {.sites = c->name, .recipe = recipe},
        {.sites = partner,
         .quantizes = MATMUL_GRAD_WEIGHT,
         .how = {.format = (Format)FORMAT_OF(8, 22, SPECIALS_IEEE), .hadamard = true}},
    };
    Recipe alone = *recipe_from_name("fp32");
    alone.rules = rules;
    alone.rule_count = 1 + c->formats.operand.hadamard;
    return auditor_error_of(&c->error, a, &alone, loss_scale, 1, error);
}

static int worst_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return a->error != b->error ? (a->error < b->error) - (a->error > b->error) : (int)(a->place - b->place);
}

bool audit_ranking(cJSON *json, Auditor *a, const Recipe *recipe, const Site *sites, int64_t count,
                   float loss_scale, Error *error) {
    Candidate *all = allocate(2 * (size_t)count, sizeof *all);
    const int64_t listed = list_candidates(all, a, recipe, sites, count);
    ProgressBar progress = progress_bar_begin(recipe->name, listed, 0);
    bool measured = true;
    for (int64_t i = 0; measured && i < listed; i++) {
        progress_bar_count(&progress, "site", i + 1);
        measured = measure(&all[i], a, recipe, loss_scale, error);
    }
    progress_bar_end(&progress);
    qsort(all, (size_t)listed, sizeof *all, worst_first);
    cJSON *rows = cJSON_AddArrayToObject(json, "sites");
    for (const Candidate *c = all; c < all + listed; c++) {
        cJSON *row = json_append_object(rows);
        cJSON_AddStringToObject(row, "tensor", c->name);
        cJSON_AddStringToObject(
            row, "format",
            c->formats.packing.kind
                ? CODE_NAMES[c->formats.packing.kind]
                : format_name(c->formats.quantized ? c->formats.operand.format : c->formats.stored).text);
        cJSON_AddNumberToObject(row, "relative_error", c->error);
    }
    free(all);
    return measured;
}

// Measures the error that each site of a recipe or of a cluster causes alone, with all the rest in fp32, on
// the first batch.
#include <stdlib.h>

#include "src/audit/auditor.h"
#include "src/base/format_names.h"
#include "src/base/progress_bar.h"

typedef struct {
    TensorId id;
    SiteFormats formats;
    double error;
    int64_t place; // in the model
} Candidate;

// A Hadamard transform has to cancel, so the other operand gets it too, with a rounding that is next to none.
static bool measure(Candidate *c, Auditor *a, const Recipe *recipe, float loss_scale, Error *error) {
    const Name name = tensor_name(c->id);
    const Name partner =
        tensor_name((TensorId){c->id.module, c->id.role == ROLE_INPUT ? ROLE_GRAD_OUTPUT : ROLE_INPUT});
    RecipeRule rules[] = {
        {.sites = name.text, .kind = RULE_RECIPE, .recipe = recipe},
        {.sites = partner.text,
         .kind = RULE_OPERAND,
         .matmuls = MATMUL_GRAD_WEIGHT,
         .how = {.format = (Format)FORMAT_OF(8, 22, SPECIALS_IEEE), .hadamard = true}},
    };
    Recipe alone = {.name = "fp32",
                    .rules = rules,
                    .rule_count = 1 + site_cast(&c->formats, MATMUL_GRAD_WEIGHT)->hadamard,
                    .optimizer = recipe_fp32()->optimizer,
                    .fast_accumulation = recipe->fast_accumulation};
    a->train.cluster.exact = true;
    a->train.cluster.except = &c->id;
    const bool measured = auditor_error_of(&c->error, a, &alone, loss_scale, 1, error);
    a->train.cluster.exact = false;
    a->train.cluster.except = NULL;
    return measured;
}

static int worst_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return a->error != b->error ? (a->error < b->error) - (a->error > b->error) : (int)(a->place - b->place);
}

static void add_row(cJSON *rows, const Candidate *c) {
    const SiteFormats *f = &c->formats;
    const FormatName rounded =
        format_name(f->cast_for ? site_cast(f, f->cast_for & -f->cast_for)->format : f->stored);
    cJSON *row = json_append_object(rows);
    cJSON_AddStringToObject(row, "tensor", tensor_name(c->id).text);
    cJSON_AddStringToObject(row, "format",
                            f->packing.kind ? choice_name(PACKED_FORMATS, f->packing.kind) : rounded.text);
    cJSON_AddNumberToObject(row, "relative_error", c->error);
}

bool audit_ranking(cJSON *json, Auditor *a, const Recipe *recipe, float loss_scale, Error *error) {
    const ModelConfig *config = &a->inputs->model.config;
    const SiteList sites = model_list_sites(config, a->inputs->backend);
    Candidate *all = allocate((size_t)(sites.count + a->messages.count), sizeof *all);
    int64_t count = 0;
    for (int64_t i = 0; i < sites.count; i++) {
        const Candidate c = {
            .id = sites.ids[i], .formats = recipe_site(recipe, config, sites.ids[i]), .place = i};
        if (!site_is_exact(&c.formats)) all[count++] = c;
    }
    for (int64_t i = 0; i < a->messages.count; i++) {
        const TensorId id = a->messages.ids[i];
        const Format format = message_format(&a->train.cluster, a->train.exchange.reduce_format, id);
        if (format != FORMAT_FP32)
            all[count++] = (Candidate){.id = id, .formats.stored = format, .place = sites.count + i};
    }
    free(sites.ids);

    ProgressBar progress = progress_bar_begin(recipe->name, count);
    bool measured = true;
    for (int64_t i = 0; measured && i < count; i++) {
        progress_bar_count(&progress, "site", i + 1);
        measured = measure(&all[i], a, recipe, loss_scale, error);
    }
    progress_bar_end(&progress);
    qsort(all, (size_t)count, sizeof *all, worst_first);
    cJSON *rows = cJSON_AddArrayToObject(json, "sites");
    for (int64_t i = 0; i < count; i++) add_row(rows, &all[i]);
    free(all);
    return measured;
}

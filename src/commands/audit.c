// `train_gpt audit`: what recipes do to the gradients of given weights. It trains nothing.
#include <stdlib.h>

#include "src/audit/auditor.h"
#include "src/commands/commands.h"
#include "src/run/checkpoint_folder.h"
#include "src/settings/recipe_list.h"
#include "src/settings/table.h"

// The folder itself, or that of its weights or of one of its checkpoints. Empty if there is no such run.
static Path run_folder_of(const char *model) {
    const Path whole = path_absolute(model);
    Path folder = path_is_folder(model) ? whole : path_parent(whole.text);
    if (strcmp(strrchr(path_join("", folder.text).text, '/') + 1, CHECKPOINT_FOLDER) == 0)
        folder = path_parent(folder.text);
    return path_exists(path_join(folder.text, RUN_FILE).text) ? folder : (Path){""};
}

// The run's batches, shrink, recipe and last loss scale are the defaults. Its machine's settings are not.
static bool adopt_run(Settings *s, Error *error) {
    const Path folder = run_folder_of(s->model), path = path_join(folder.text, RUN_FILE);
    cJSON *run;
    if (!*folder.text) return true;
    if (!json_read_object(&run, path.text, error)) return false;
    cJSON *taken = cJSON_CreateObject();
    for (const Setting *row = SETTINGS; row < SETTINGS + SETTING_COUNT; row++) {
        const bool of_machine = (row->traits & CPU_ONLY) || row == setting_of(s, s->device);
        const bool of_split = row == setting_of(s, &s->grad_accum) && settings_given(s, &s->batch);
        if ((row->traits & AUDITED) && !of_machine && !of_split && s->sources[row - SETTINGS] == FROM_DEFAULT)
            cJSON_AddItemToObject(taken, row->key, cJSON_DetachItemFromObjectCaseSensitive(run, row->key));
    }
    const bool adopted = settings_adopt(s, taken, path.text, error);
    cJSON_Delete(taken);
    cJSON_Delete(run);
    RunSummary summary = summary_begin("", 1, 0);
    summary.dir = folder;
    journal_read_summary(&summary);
    if (settings_source(s, &s->loss_scale) == FROM_SAVED && summary.steps > 0 && summary.loss_scale > 0)
        s->loss_scale = summary.loss_scale;
    const Path copy = path_join(folder.text, RECIPE_FILE); // the folder may have been moved
    if (settings_source(s, s->recipe) == FROM_SAVED && recipe_names_file(s->recipe))
        snprintf(s->recipe, sizeof s->recipe, "%s", copy.text);
    return adopted;
}

// Unless some are named: none beside a suggestion, or else the run's own, or for an fp32 run the usual ones.
static bool choose_recipes(RecipeList *list, Settings *s, Error *error) {
    *list = (RecipeList){0};
    const Source one = settings_source(s, s->recipe), several = settings_source(s, s->recipes);
    if (*s->suggest && one <= FROM_SAVED && several == FROM_DEFAULT) return true;
    const bool is_baseline = recipe_from_name(s->recipe) == recipe_from_name(BASELINE);
    if (one > several && !(one == FROM_SAVED && is_baseline)) {
        if (!recipe_find(&list->items[0], s->recipe, error)) return false;
        list->count = 1, list->features = list->items[0]->features;
        return true;
    }
    if (one == FROM_SAVED) s->sources[setting_of(s, s->recipe) - SETTINGS] = FROM_DEFAULT;
    if (several == FROM_DEFAULT) snprintf(s->recipes, sizeof s->recipes, "fp16,bf16,fp8");
    return recipe_list_parse(list, s, error);
}

// Before the search, which takes a while.
static bool check_suggestion_file(const Settings *s, Error *error) {
    if (!*s->suggest) return !s->overwrite || BAD_INPUT(error, "--overwrite needs --suggest");
    if (!recipe_names_file(s->suggest) || path_is_folder(s->suggest))
        return BAD_INPUT(error, "--suggest %s: name a file that ends in .json", s->suggest);
    if (path_exists(s->suggest) && !s->overwrite)
        return BAD_INPUT(error, "%s exists; choose another name, or pass --overwrite", s->suggest);
    cJSON *old = NULL;
    Error unreadable;
    const bool is_other = json_read_object(&old, s->suggest, &unreadable) && !json_member(old, "rules") &&
                          !json_member(old, "base");
    if (is_other)
        error_set(error, STATUS_BAD_INPUT,
                  "%s is not a recipe, so --overwrite leaves it; choose another name", s->suggest);
    cJSON_Delete(old);
    if (is_other) return false;
    AtomicFile trial;
    if (!atomic_file_open(&trial, s->suggest, error)) return false;
    atomic_file_discard(&trial);
    return true;
}

typedef struct {
    char name[64];
    Agreement agreement;
    int64_t place;
} Gradient;

static double badness(const Gradient *g) {
    return isfinite(g->agreement.errors) ? g->agreement.rr > 0 ? agreement_error(&g->agreement) : 0
                                         : INFINITY;
}

static int worst_first(const void *left, const void *right) {
    const double a = badness(left), b = badness(right);
    return a != b ? (a < b) - (a > b)
                  : (int)(((const Gradient *)left)->place - ((const Gradient *)right)->place);
}

static void add_agreement(cJSON *json, const Agreement *a) {
    cJSON_AddNumberToObject(json, "cosine", a->gg == 0 && a->rr > 0 ? 0 : agreement_cosine(a));
    cJSON_AddNumberToObject(json, "relative_error", agreement_error(a));
}

static void add_gradients(cJSON *json, const Agreement *by_parameter, const ModelConfig *config) {
    const size_t count = (size_t)parameter_tensors(config);
    Gradient *all = allocate(count, sizeof *all);
    for (Parameter p = {0}; parameter_next(&p, config);) {
        all[p.number - 1] = (Gradient){.agreement = by_parameter[p.number - 1], .place = p.number};
        memcpy(all[p.number - 1].name, p.name, sizeof p.name);
    }
    qsort(all, count, sizeof *all, worst_first);
    cJSON *rows = cJSON_AddArrayToObject(json, "gradients");
    for (size_t i = 0; i < count; i++) {
        cJSON *row = json_append_object(rows);
        cJSON_AddStringToObject(row, "tensor", all[i].name);
        add_agreement(row, &all[i].agreement);
    }
    free(all);
}

// At the scale that a run would use: a dynamic one halves until no batch overflows.
static bool compare_gradients(cJSON *json, float *scale, Auditor *a, Trainer *t, Error *error) {
    const size_t count = (size_t)parameter_tensors(&t->model.config);
    Agreement *by_parameter = allocate(count, sizeof *by_parameter);
    *scale = t->model.recipe->features & RECIPE_LOSS_SCALE ? (float)a->settings->loss_scale : 1;
    Reading reading;
    bool read;
    while ((read = auditor_read(&reading, by_parameter, a, t, *scale, a->settings->batches, error)) &&
           reading.overflows && isfinite(reading.loss) && t->rules.scaler.dynamic &&
           *scale / 2 >= LOSS_SCALE_MIN) {
        memset(by_parameter, 0, count * sizeof *by_parameter);
        *scale /= 2;
    }
    cJSON_AddNumberToObject(json, "loss", reading.loss);
    cJSON_AddNumberToObject(json, "loss_scale", *scale);
    cJSON_AddBoolToObject(json, "overflows", reading.overflows);
    add_agreement(json, &reading.all);
    add_gradients(json, by_parameter, &t->model.config);
    free(by_parameter);
    return read;
}

static bool audit_recipe(cJSON *json, Auditor *a, const Recipe *recipe, Error *error) {
    fprintf(stderr, "%s gradients and loss scales\n", recipe->name);
    cJSON_AddStringToObject(json, "recipe", recipe->name);
    Trainer t;
    float scale = 1;
    bool done = auditor_open_trainer(&t, a, recipe, error) && compare_gradients(json, &scale, a, &t, error) &&
                audit_window(json, a, &t, error);
    const cJSON *top = json_member(json_member(json, "window"), "max");
    if (cJSON_IsTrue(json_member(json, "overflows")) && top)
        scale = (float)top->valuedouble; // or no site could be ranked
    Site *sites = t.model.sites;
    const int64_t site_count = t.model.state.site_count;
    t.model.sites = NULL; // they outlive the trainer
    trainer_close(&t);
    done =
        done && (!a->settings->rank_sites || audit_ranking(json, a, recipe, sites, site_count, scale, error));
    free(sites);
    return done;
}

static bool audit_all(cJSON *report, const Experiment *e, const Settings *s, const RecipeList *recipes,
                      Error *error) {
    if (!trainer_check_memory(e, s, recipe_from_name(BASELINE), error)) return false;
    for (int i = 0; i < recipes->count; i++)
        if (!trainer_check_memory(e, s, recipes->items[i], error)) return false;
    experiment_announce(e, s, NULL);
    Auditor auditor;
    bool done = auditor_open(&auditor, e, s, error);
    cJSON_AddStringToObject(report, "model", s->init);
    cJSON_AddStringToObject(report, "data", s->data);
    cJSON_AddNumberToObject(report, "loss_shrink", s->loss_shrink);
    cJSON_AddNumberToObject(report, "batches", (double)s->batches);
    cJSON_AddNumberToObject(report, "loss", auditor.loss);
    cJSON *rows = cJSON_AddArrayToObject(report, "recipes");
    for (int i = 0; done && i < recipes->count; i++)
        done = audit_recipe(json_append_object(rows), &auditor, recipes->items[i], error);
    done = done && (!*s->suggest || audit_suggestion(report, &auditor, error));
    auditor_close(&auditor);
    return done;
}

bool command_audit(Settings *s, Error *error) {
    memcpy(s->init, s->model, sizeof s->init);
    s->eval_every = 0;
    RecipeList recipes;
    if (!adopt_run(s, error) || !choose_recipes(&recipes, s, error) ||
        !settings_resolve(s, recipes.features | (*s->suggest ? RECIPE_BLOCK_SCALES : 0), error) ||
        !check_suggestion_file(s, error))
        return false;
    Experiment experiment;
    cJSON *report = cJSON_CreateObject();
    const bool done =
        experiment_open(&experiment, s, NULL, error) && audit_all(report, &experiment, s, &recipes, error);
    experiment_close(&experiment);
    if (done && !s->json) audit_print(report);
    if (done && s->json)
        json_print(report);
    else
        cJSON_Delete(report);
    return done;
}

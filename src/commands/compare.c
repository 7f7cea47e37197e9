// One run per shrink, seed and recipe. Runs of one seed start from the same weights and see the same batches.
#include <inttypes.h>
#include <stdlib.h>

#include "src/commands/commands.h"
#include "src/ranks/interrupts.h"
#include "src/ranks/ranks.h"
#include "src/report/results_table.h"
#include "src/run/run_folder.h"
#include "src/settings/recipe_list.h"

typedef struct {
    RecipeList recipes;
    double shrinks[MAX_ITEMS];
    int shrink_count, seeds;

    Path folder;
    FolderLock lock;
    RunSummary *runs; // in groups of one shrink and seed
    Judgement *judgements;
    int finished, total;
} Comparison;

static bool parse_shrinks(Comparison *c, Settings *s, Error *error) {
    bool single;
    if (!settings_single_wins(&single, s, &s->loss_shrink, s->shrinks, "--loss-shrink or --shrinks", error))
        return false;
    if (single) snprintf(s->shrinks, sizeof s->shrinks, "%.15g", s->loss_shrink);
    Text item;
    for (const char *cursor = s->shrinks; list_next(&cursor, item);) {
        if (!settings_set_item(s, &s->loss_shrink, item, "--shrinks", error)) return false;
        for (int i = 0; i < c->shrink_count; i++)
            if ((float)c->shrinks[i] == (float)s->loss_shrink)
                return BAD_INPUT(error, "--shrinks names %g twice", s->loss_shrink);
        if (c->shrink_count == MAX_ITEMS)
            return BAD_INPUT(error, "--shrinks takes at most %d items", MAX_ITEMS);
        c->shrinks[c->shrink_count++] = s->loss_shrink;
    }
    return true;
}

// How many of the seeds of that run's recipe and shrink have finished, from that run on.
static int finished_seeds(const Comparison *c, int first) {
    return (int)min_i64(c->seeds, ceil_div(max_i64(0, c->finished - first), c->recipes.count));
}

// Judges all finished runs anew, since each bears on the others of its recipe, and a baseline on all.
static void judge_all(Comparison *c) {
    int baseline = 0;
    while (baseline < c->recipes.count && strcmp(c->recipes.items[baseline]->name, BASELINE) != 0) baseline++;
    const bool has_baseline = baseline < c->recipes.count;
    for (int shrink = 0; shrink < c->finished; shrink += c->seeds * c->recipes.count)
        for (int first = shrink; first < shrink + c->recipes.count; first++)
            judge_seeds(&c->judgements[first], &c->runs[first], finished_seeds(c, first),
                        &c->runs[shrink + baseline], has_baseline ? finished_seeds(c, shrink + baseline) : 0,
                        c->recipes.count);
}

static void add_statistics(cJSON *row, const SeedStatistics *s) {
    cJSON_AddNumberToObject(row, "mean_gap", s->mean_gap);
    cJSON_AddItemToObject(row, "interval",
                          s->seeds > 1 ? cJSON_CreateDoubleArray((double[]){s->low, s->high}, 2)
                                       : cJSON_CreateNull());
    cJSON_AddNumberToObject(row, "seed_spread", s->spread);
}

static cJSON *summarize(Comparison *c) {
    judge_all(c);
    cJSON *summary = cJSON_CreateObject(), *rows = cJSON_AddArrayToObject(summary, "runs"),
          *recipes = cJSON_AddArrayToObject(summary, "recipes");
    for (int i = 0; i < c->finished; i++) {
        const Judgement *j = &c->judgements[i];
        cJSON *row = summary_to_json(&c->runs[i]);
        cJSON_AddNumberToObject(row, "gap", j->gap);
        add_statistics(row, &j->all);
        cJSON_AddStringToObject(row, "verdict", verdict_name(j->verdict));
        cJSON_AddItemToArray(rows, row);
        if (c->runs[i].seed != c->runs[0].seed) continue;
        row = json_append_object(recipes);
        cJSON_AddStringToObject(row, "recipe", c->runs[i].recipe);
        cJSON_AddNumberToObject(row, "loss_shrink", c->runs[i].loss_shrink);
        cJSON_AddNumberToObject(row, "seeds", j->all.seeds);
        add_statistics(row, &j->all);
        cJSON_AddStringToObject(row, "verdict", verdict_name(j->all.verdict));
    }
    return summary;
}

// A run that dies is a row of the table, not a failure of the comparison.
static void run_next(Comparison *c, const Experiment *e, const Settings *shared, TrainingLoop loop) {
    const int index = c->finished++, group = index / c->recipes.count;
    const Recipe *recipe = c->recipes.items[index % c->recipes.count];
    Settings s = *shared;
    s.loss_shrink = c->shrinks[group / s.seeds];
    s.seed += group % s.seeds;
    snprintf(s.recipe, sizeof s.recipe, "%s", recipe->from_file ? RECIPE_FILE : recipe->name);
    char label[96];
    snprintf(s.out, sizeof s.out, "%s",
             path_join(c->folder.text, compared_run_name(recipe->name, s.loss_shrink, s.seed).text).text);
    snprintf(label, sizeof label, "%d/%d %s, shrink %g:", index + 1, c->total, recipe->name, s.loss_shrink);

    RunSummary *run = &c->runs[index];
    *run = summary_begin(recipe->name, s.loss_shrink, s.seed);
    const RunArguments order = {
        loop, e, &s, recipe, NULL, label, saturating_multiply(c->total - c->finished, s.steps)};
    FolderLock lock = FOLDER_UNLOCKED;
    Error error;
    if (!folder_claim(&run->dir, &lock, &s, e, recipe->name, &error) || !run_execute(run, &order, &error)) {
        run->status = error.status;
        if (ranks_leads()) fprintf(stderr, "%s %s\n", label, error_line(&error));
    }
    folder_unlock(&lock);
}

static bool run_all(Comparison *c, const Experiment *e, const Settings *s, TrainingLoop loop, Error *error) {
    for (int i = 0; i < c->recipes.count; i++)
        if (!trainer_check_memory(e, s, c->recipes.items[i], error)) return false;
    interrupts_catch();
    if (!folder_claim(&c->folder, &c->lock, s, e, "compare", error) ||
        !ON_FIRST_RANK(json_write_file(path_join(c->folder.text, COMPARE_FILE).text,
                                       settings_to_json(s, COMMAND_COMPARE, c->recipes.features), error),
                       error))
        return false;
    experiment_announce(e, s, c->folder.text);

    bool written = true;
    while (written && c->finished < c->total && !interrupt_requested()) {
        run_next(c, e, s, loop);
        written = ON_FIRST_RANK(
            json_write_file(path_join(c->folder.text, SUMMARY_FILE).text, summarize(c), error), error);
    }
    if (ranks_leads() && s->json) json_print(summarize(c));
    if (ranks_leads() && !s->json) results_table_print(c->runs, c->judgements, c->finished);
    if (written && interrupt_requested())
        return FAIL(error, STATUS_INTERRUPTED, "interrupted in run %d of %d", c->finished, c->total);
    return written;
}

bool command_compare(Settings *s, TrainingLoop loop, Error *error) {
    Comparison c = {.lock = FOLDER_UNLOCKED};
    if (!ranks_agree(recipe_list_parse(&c.recipes, s, error), error) || !parse_shrinks(&c, s, error) ||
        !settings_resolve(s, c.recipes.features, error))
        return false;
    c.seeds = (int)s->seeds;
    c.total = c.recipes.count * c.shrink_count * c.seeds;
    c.runs = allocate((size_t)c.total, sizeof *c.runs);
    c.judgements = allocate((size_t)c.total, sizeof *c.judgements);
    Experiment experiment;
    const bool done =
        experiment_open(&experiment, s, NULL, error) && run_all(&c, &experiment, s, loop, error);
    experiment_close(&experiment);
    folder_unlock(&c.lock);
    free(c.runs);
    free(c.judgements);
    return done;
}

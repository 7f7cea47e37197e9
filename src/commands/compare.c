#include "src/commands/compare.h"

#include <stdlib.h>

#include "src/ranks/interrupts.h"
#include "src/ranks/ranks.h"
#include "src/report/results_table.h"

static bool parse_shrinks(Comparison *c, Settings *s, Error *error) {
    bool single;
    if (!settings_single_wins(&single, s, &s->train.loss_shrink, s->shrinks, "--loss-shrink or --shrinks",
                              error))
        return false;
    if (single) snprintf(s->shrinks, sizeof s->shrinks, "%.15g", s->train.loss_shrink);
    Text item;
    for (const char *cursor = s->shrinks; list_next(&cursor, item);) {
        double shrink;
        if (!settings_parse_item(&shrink, s, &s->train.loss_shrink, item, "--shrinks", error)) return false;
        for (int i = 0; i < c->shrink_count; i++)
            if ((float)c->shrinks[i] == (float)shrink)
                return BAD_INPUT(error, "--shrinks names %g twice", shrink);
        if (c->shrink_count == MAX_ITEMS)
            return BAD_INPUT(error, "--shrinks takes at most %d items", MAX_ITEMS);
        c->shrinks[c->shrink_count++] = shrink;
    }
    return true;
}

// Counts the finished seeds of that run's recipe and shrink, from that run on.
static int finished_seeds(const Comparison *c, int first) {
    return (int)min_i64(c->seeds, ceil_div(max_i64(0, c->finished - first), c->recipes.count));
}

// Judges all finished runs anew, since each bears on the others of its recipe, and a baseline on all.
static void judge_all(Comparison *c) {
    int baseline = 0;
    while (baseline < c->recipes.count && c->recipes.items[baseline] != recipe_fp32()) baseline++;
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

static bool write_json(const Comparison *c, const char *name, cJSON *json, Error *error) {
    return json_write_file(path_join(c->folder.text, name).text, json, error);
}

bool comparison_open(Comparison *c, Settings *s, Error *error) {
    *c = (Comparison){.settings = s, .lock = FOLDER_UNLOCKED, .run_lock = FOLDER_UNLOCKED};
    if (!ranks_agree(recipe_list_parse(&c->recipes, s, error), error) || !parse_shrinks(c, s, error) ||
        !settings_resolve(s, c->recipes.features, error) ||
        !inputs_open_for_training(&c->inputs, s, NULL, error))
        return false;
    for (int i = 0; i < c->recipes.count; i++)
        if (!trainer_check(&c->inputs, &s->train, c->recipes.items[i], FOR_NEW_RUN, error)) return false;
    interrupts_catch();
    if (!folder_claim(&c->folder, &c->lock, folder_request(&c->inputs, s, "compare"), error) ||
        !ON_FIRST_RANK(
            write_json(c, COMPARE_FILE, settings_to_json(s, COMMAND_COMPARE, c->recipes.features), error),
            error))
        return false;
    inputs_announce(&c->inputs, s, c->folder.text);
    c->seeds = (int)s->seeds;
    c->total = c->recipes.count * c->shrink_count * c->seeds;
    c->runs = allocate((size_t)c->total, sizeof *c->runs);
    c->judgements = allocate((size_t)c->total, sizeof *c->judgements);
    c->started = true;
    return true;
}

bool comparison_has_next(const Comparison *c) { return c->finished < c->total && !interrupt_requested(); }

bool comparison_begin_run(Comparison *c, Error *error) {
    const int index = c->finished, group = index / c->recipes.count;
    const Recipe *recipe = c->recipes.items[index % c->recipes.count];
    Settings *s = &c->run_settings;
    *s = *c->settings;
    s->train.loss_shrink = c->shrinks[group / c->seeds];
    s->train.seed += group % c->seeds;
    snprintf(s->recipe, sizeof s->recipe, "%s", recipe->from_file ? RECIPE_FILE : recipe->name);
    snprintf(
        s->out, sizeof s->out, "%s",
        path_join(c->folder.text, compared_run_name(recipe->name, s->train.loss_shrink, s->train.seed).text)
            .text);
    snprintf(c->label, sizeof c->label, "%d/%d %s, shrink %g:", index + 1, c->total, recipe->name,
             s->train.loss_shrink);

    c->runs[index] = summary_begin(recipe->name, s->train.loss_shrink, s->train.seed);
    c->record = inputs_record(&c->inputs, s, recipe);
    c->run = (RunArguments){.inputs = &c->inputs,
                            .recipe = recipe,
                            .train = &s->train,
                            .options = &s->run,
                            .record = c->record,
                            .summary = &c->runs[index],
                            .label = c->label,
                            .steps_after = saturating_multiply(c->total - index - 1, s->train.steps)};
    return folder_claim(&c->runs[index].dir, &c->run_lock, folder_request(&c->inputs, s, recipe->name),
                        error);
}

bool comparison_end_run(Comparison *c, Error *ending, Error *error) {
    c->runs[c->finished++].status = ending->status;
    if (ending->status != STATUS_DONE && ranks_leads())
        fprintf(stderr, "%s %s\n", c->label, error_line(ending));
    folder_unlock(&c->run_lock);
    cJSON_Delete(c->record);
    return ON_FIRST_RANK(write_json(c, SUMMARY_FILE, summarize(c), error), error);
}

bool comparison_close(Comparison *c, bool done, Error *error) {
    if (c->started && ranks_leads() && c->settings->json) json_print(summarize(c));
    if (c->started && ranks_leads() && !c->settings->json)
        results_table_print(c->runs, c->judgements, c->finished);
    if (done && interrupt_requested())
        done = FAIL(error, STATUS_INTERRUPTED, "interrupted in run %d of %d", c->finished, c->total);
    inputs_close(&c->inputs);
    folder_unlock(&c->lock);
    free(c->runs);
    free(c->judgements);
    return done;
}

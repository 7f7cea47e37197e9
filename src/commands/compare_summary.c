// Judges a comparison's finished runs, and reports them as JSON and as a table.
#include "src/commands/compare.h"
#include "src/report/results_table.h"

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

cJSON *comparison_summary(Comparison *c) {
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

void comparison_print(Comparison *c) {
    if (c->settings->json) {
        json_print(comparison_summary(c));
        return;
    }
    judge_all(c);
    results_table_print(c->runs, c->judgements, c->finished);
}

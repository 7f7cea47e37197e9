// Judges a comparison's finished runs, and reports them as JSON and as a table.
#include <stdlib.h>

#include "src/commands/compare.h"
#include "src/report/lr_sweep.h"
#include "src/report/results_table.h"

// Counts the finished seeds of that run's recipe and shrink, from that run on.
static int finished_seeds(const Comparison *c, int first) {
    return (int)min_i64(c->seeds, ceil_div(max_i64(0, c->finished - first), c->recipes.count));
}

// Judges all finished runs anew, since each bears on the others of its recipe, and a baseline on all.
static void judge_all(Comparison *c) {
    for (int group = 0; group < c->finished; group += c->seeds * c->recipes.count) {
        const int baseline = group + (c->baseline < 0 ? 0 : c->baseline);
        for (int first = group; first < group + c->recipes.count; first++)
            judge_seeds(&c->judgements[first], &c->runs[first], finished_seeds(c, first), &c->runs[baseline],
                        c->baseline < 0 ? 0 : finished_seeds(c, baseline), c->recipes.count);
    }
}

// Judges each recipe, shrink and point whose runs have reached the last learning rate. The caller frees them.
static LrSweep *judge_lr_sweeps(const Comparison *c, int *count) {
    const cJSON *axis = json_member(c->sweep.axes, "lr");
    LrSweep *sweeps = NULL;
    *count = 0;
    if (!axis) return NULL;
    const int rates = cJSON_GetArraySize(axis),
              rate_stride = sweep_stride(axis) * (c->total / c->sweep.count);
    for (int first = 0; first < c->finished; first++) {
        if (first / rate_stride % rates != 0 || c->runs[first].seed != c->runs[0].seed) continue;
        const RunGrid grid = {.runs = &c->runs[first],
                              .rates = rates,
                              .seeds = finished_seeds(c, first + (rates - 1) * rate_stride),
                              .rate_stride = rate_stride,
                              .seed_stride = c->recipes.count};
        if (grid.seeds == 0) continue;
        sweeps = array_with_room(sweeps, *count, sizeof *sweeps);
        sweeps[*count] = lr_sweep_judge(grid);
        *count += sweeps[*count].seeds > 0;
    }
    return sweeps;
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
    cJSON *summary = cJSON_CreateObject();
    cJSON_AddItemToObject(summary, "baseline",
                          c->baseline < 0 ? cJSON_CreateNull()
                                          : cJSON_CreateString(c->recipes.items[c->baseline]->name));
    cJSON_AddItemToObject(summary, "sweep", cJSON_Duplicate(c->sweep.axes, true));
    cJSON *rows = cJSON_AddArrayToObject(summary, "runs"),
          *recipes = cJSON_AddArrayToObject(summary, "recipes");
    for (int i = 0; i < c->finished; i++) {
        const Judgement *j = &c->judgements[i];
        cJSON *row = summary_to_json(&c->runs[i]);
        cJSON_AddNumberToObject(row, "counted_loss", run_counted_loss(&c->runs[i]));
        cJSON_AddNumberToObject(row, "gap", j->gap);
        add_statistics(row, &j->all);
        cJSON_AddStringToObject(row, "verdict", verdict_name(j->verdict));
        cJSON_AddItemToArray(rows, row);
        if (c->runs[i].seed != c->runs[0].seed) continue;
        row = json_append_object(recipes);
        cJSON_AddStringToObject(row, "recipe", c->runs[i].recipe);
        cJSON_AddNumberToObject(row, "loss_shrink", c->runs[i].loss_shrink);
        cJSON_AddItemToObject(row, "point", cJSON_Duplicate(c->runs[i].point, true));
        cJSON_AddNumberToObject(row, "seeds", j->all.seeds);
        add_statistics(row, &j->all);
        cJSON_AddStringToObject(row, "verdict", verdict_name(j->all.verdict));
    }
    int count;
    LrSweep *sweeps = judge_lr_sweeps(c, &count);
    cJSON *judged = count > 0 ? cJSON_AddArrayToObject(summary, "lr_sweeps") : NULL;
    for (int i = 0; i < count; i++) cJSON_AddItemToArray(judged, lr_sweep_to_json(&sweeps[i]));
    free(sweeps);
    return summary;
}

static void print_notes(const Comparison *c) {
    bool needs_seeds = false;
    for (int i = 0; i < c->finished; i++) needs_seeds |= c->judgements[i].all.needs_seeds;
    if (c->baseline < 0)
        puts(
            "\nThere are no gaps, since fp32 is not among the recipes. Name another with --baseline RECIPE.");
    else if (c->recipes.items[c->baseline] != recipe_fp32())
        printf("\nThe gaps are to %s.\n", c->recipes.items[c->baseline]->name);
    if (needs_seeds) puts("\nOne seed gives no verdict where training is chaotic. Add --seeds 3.");
}

void comparison_print(Comparison *c) {
    if (c->settings->json) {
        json_print(comparison_summary(c));
        return;
    }
    judge_all(c);
    results_table_print(c->runs, c->judgements, c->finished);
    int count;
    LrSweep *sweeps = judge_lr_sweeps(c, &count);
    if (count > 0) lr_sweeps_print(sweeps, count);
    free(sweeps);
    print_notes(c);
}

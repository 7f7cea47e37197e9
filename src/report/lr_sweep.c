#include "src/report/lr_sweep.h"

#include "src/base/point.h"
#include "src/base/table.h"
#include "src/report/statistics.h"
#include "src/report/verdict.h"

static const RunSummary *run_at(RunGrid g, int rate, int seed) {
    return &g.runs[rate * g.rate_stride + seed * g.seed_stride];
}

static double rate_of(const RunSummary *run) { return json_number(run->point, "lr"); }

static bool has_ended_at_every_rate(RunGrid g, int seed) {
    for (int rate = 0; rate < g.rates; rate++)
        if (run_was_cut_short(run_at(g, rate, seed))) return false;
    return true;
}

static void find_largest_safe(LrSweep *s) {
    s->largest_safe = -1;
    for (int i = s->best; i < s->rate_count; i++) {
        if (s->diverged[i] || !(s->losses[i] <= s->losses[s->best] + SAFE_EXCESS)) break;
        s->largest_safe = i;
    }
}

LrSweep lr_sweep_judge(RunGrid g) {
    LrSweep s = {.first = g.runs, .rate_count = g.rates};
    int order[MAX_RATES] = {0}; // The user may have listed the rates in any order.
    for (int rate = 0; rate < g.rates; rate++) {
        int place = 0;
        for (int other = 0; other < g.rates; other++)
            place += rate_of(run_at(g, other, 0)) < rate_of(run_at(g, rate, 0));
        order[place] = rate;
    }
    for (int i = 0; i < g.rates; i++) {
        Moments losses = {0};
        for (int seed = 0; seed < g.seeds; seed++) {
            if (!has_ended_at_every_rate(g, seed)) continue;
            moments_add(&losses, run_counted_loss(run_at(g, order[i], seed)));
            s.diverged[i] |= run_diverged(run_at(g, order[i], seed));
        }
        s.rates[i] = rate_of(run_at(g, order[i], 0));
        s.losses[i] = losses.mean;
        s.seeds = losses.count;
        if (s.losses[i] < s.losses[s.best]) s.best = i;
    }
    Moments excess = {0};
    for (int seed = 0; seed < g.seeds; seed++) {
        if (!has_ended_at_every_rate(g, seed)) continue;
        double sum = 0;
        for (int rate = 0; rate < g.rates; rate++) sum += run_counted_loss(run_at(g, rate, seed));
        moments_add(&excess, sum / g.rates - run_counted_loss(run_at(g, order[s.best], seed)));
    }
    // A recipe that diverges at every rate would otherwise look the least sensitive.
    s.sensitivity = s.diverged[s.best] ? NAN : excess.mean;
    s.reach = s.diverged[s.best] ? NAN : moments_reach(&excess);
    find_largest_safe(&s);
    return s;
}

static double largest_safe_rate(const LrSweep *s) {
    return s->largest_safe < 0 ? NAN : s->rates[s->largest_safe];
}

// The caller deletes the result.
static cJSON *other_settings(const LrSweep *s) {
    cJSON *point = cJSON_Duplicate(s->first->point, true);
    cJSON_DeleteItemFromObjectCaseSensitive(point, "lr");
    return point;
}

cJSON *lr_sweep_to_json(const LrSweep *s) {
    cJSON *json = cJSON_CreateObject();
    cJSON_AddStringToObject(json, "recipe", s->first->recipe);
    cJSON_AddNumberToObject(json, "loss_shrink", s->first->loss_shrink);
    cJSON_AddItemToObject(json, "point", other_settings(s));
    cJSON_AddNumberToObject(json, "seeds", s->seeds);
    cJSON_AddNumberToObject(json, "best_lr", s->diverged[s->best] ? NAN : s->rates[s->best]);
    cJSON_AddNumberToObject(json, "best_loss", s->losses[s->best]);
    cJSON_AddNumberToObject(json, "lr_sensitivity", s->sensitivity);
    const double interval[] = {s->sensitivity - s->reach, s->sensitivity + s->reach};
    cJSON_AddItemToObject(json, "interval",
                          isfinite(s->reach) ? cJSON_CreateDoubleArray(interval, 2) : cJSON_CreateNull());
    cJSON_AddNumberToObject(json, "largest_safe_lr", largest_safe_rate(s));
    return json;
}

static void add_row(Table *t, const LrSweep *s, bool with_shrink) {
    cJSON *point = other_settings(s);
    char shrink[48] = "";
    if (with_shrink) snprintf(shrink, sizeof shrink, ", shrink %g", s->first->loss_shrink);
    table_add(t, "%s%s%s", s->first->recipe, shrink, point_words(point).text);
    cJSON_Delete(point);
    for (int i = 0; i < s->rate_count; i++)
        table_add_figure(t, s->diverged[i] ? "*%.3f" : "%.3f", s->losses[i]);
    table_add_figure(t, "%.3f", s->losses[s->best]);
    table_add_figure(t, "%.3f", s->sensitivity);
    if (isfinite(s->reach))
        table_add(t, "%.3f to %.3f", s->sensitivity - s->reach, s->sensitivity + s->reach);
    else
        table_add(t, "-");
    table_add_figure(t, s->largest_safe == s->rate_count - 1 ? ">= %g" : "%g", largest_safe_rate(s));
}

void lr_sweeps_print(const LrSweep *sweeps, int count) {
    bool several_shrinks = false, several_seeds = false, any_diverged = false;
    for (const LrSweep *s = sweeps; s < sweeps + count; s++) {
        several_shrinks |= s->first->loss_shrink != sweeps->first->loss_shrink;
        several_seeds |= s->seeds > 1;
        for (int i = 0; i < s->rate_count; i++) any_diverged |= s->diverged[i];
    }
    Column columns[MAX_COLUMNS + 1] = {{.heading = "loss at --lr", .left = true}}, *next = columns + 1;
    char rates[MAX_RATES][24];
    for (int i = 0; i < sweeps->rate_count; i++) {
        snprintf(rates[i], sizeof rates[i], "%g", sweeps->rates[i]);
        *next++ = (Column){.heading = rates[i]};
    }
    *next++ = (Column){.heading = "best"};
    *next++ = (Column){.heading = "sensitivity"};
    *next++ = (Column){.heading = "95% interval", .hidden = !several_seeds};
    *next = (Column){.heading = "largest safe"};
    Table table = table_begin(columns, 0);
    for (int i = 0; i < count; i++) add_row(&table, &sweeps[i], several_shrinks);
    putchar('\n');
    table_print(&table);
    printf("A safe rate ends within %g of the best.%s\n", SAFE_EXCESS,
           any_diverged ? " At a *, a run diverged; it counts as no worse than untrained." : "");
}

#include "src/report/results_table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

enum { RECIPE, SHRINK, SEED, LOSS, VALIDATION, GAP, ZEROS, NANS, SKIPPED, SCALE, SPEED, VERDICT, COLUMNS };

typedef struct {
    char cells[COLUMNS][40];
} Row;

static const Row HEADINGS = {{"recipe", "shrink", "seed", "loss", "val loss", "gap", "zero grads", "NaNs",
                              "skipped", "scale", "tokens/s", "verdict"}};

#define SET(column, ...) snprintf(row.cells[column], sizeof row.cells[column], __VA_ARGS__)
#define SET_FIGURE(column, format, value)                                                                    \
    (isfinite(value) ? SET(column, fabs(value) < 1e9 ? (format) : "%.3g", value) : SET(column, "-"))

static double as_shown(double gap) { return fabs(gap) < 5e-4 ? 0 : gap; } // never -0.000

static Row row_of(const RunSummary *run, const Judgement *judgement) {
    Row row = {0};
    SET(RECIPE, "%s", run->recipe);
    SET(SHRINK, "%g", run->loss_shrink);
    SET(SEED, "%" PRId64, run->seed);
    SET_FIGURE(LOSS, "%.3f", summary_final_loss(run));
    SET_FIGURE(VALIDATION, "%.3f", run->val_loss);
    SET_FIGURE(ZEROS, "%.1f%%", 100 * summary_zero_fraction(run));
    SET(NANS, "%" PRIu64, run->nan_count);
    SET(SKIPPED, "%" PRId64, run->skipped_steps);
    SET_FIGURE(SCALE, "%.9g", run->loss_scale);
    SET_FIGURE(SPEED, "%.0f", summary_tokens_per_s(run));
    if (!judgement) return row;
    SET_FIGURE(GAP, "%+.3f", as_shown(judgement->gap));
    if (run->status == STATUS_DONE)
        SET(VERDICT, "%s", verdict_name(judgement->verdict));
    else
        SET(VERDICT, "%s (%s)", verdict_name(judgement->verdict), ending_name(run->status));
    return row;
}

// A column of width 0 is left out.
static void print_row(const Row *row, const int *widths, const char *colour) {
    printf("%-*s", widths[RECIPE], row->cells[RECIPE]);
    for (int c = SHRINK; c < VERDICT; c++)
        if (widths[c]) printf("  %*s", widths[c], row->cells[c]);
    if (widths[VERDICT]) printf("  %s%s%s", colour, row->cells[VERDICT], *colour ? "\033[0m" : "");
    putchar('\n');
}

// A row per recipe and shrink, at the run of the first seed.
static void print_seeds(const RunSummary *runs, const Judgement *judgements, int count, int recipe_width) {
    printf("\n%-*s  %6s  %5s  %8s  %18s  %11s  verdict\n", recipe_width, "recipe", "shrink", "seeds",
           "mean gap", "95% interval", "seed spread");
    for (int i = 0; i < count; i++) {
        const SeedStatistics *s = &judgements[i].all;
        if (runs[i].seed != runs[0].seed) continue;
        char mean[32] = "-", interval[64] = "-", spread[32] = "-";
        if (s->seeds > 0) snprintf(mean, sizeof mean, "%+.3f", as_shown(s->mean_gap));
        if (s->seeds > 1)
            snprintf(interval, sizeof interval, "%+.3f to %+.3f", as_shown(s->low), as_shown(s->high));
        if (s->seeds > 1) snprintf(spread, sizeof spread, "%.3f", s->spread);
        printf("%-*s  %6g  %5d  %8s  %18s  %11s  %s\n", recipe_width, runs[i].recipe, runs[i].loss_shrink,
               s->seeds, mean, interval, spread, verdict_name(s->verdict));
    }
}

static void print_alarms(const RunSummary *run, bool among_others, bool with_seed) {
    if (run->alarms.count > 0) putchar('\n');
    if (run->alarms.count > 0 && among_others)
        printf(with_seed ? "%s, shrink %g, seed %" PRId64 "\n" : "%s, shrink %g\n", run->recipe,
               run->loss_shrink, run->seed);
    for (int i = 0; i < run->alarms.count; i++)
        printf("%s%s\n", among_others ? "  " : "", alarm_line(&run->alarms.items[i]).text);
}

void results_table_print(const RunSummary *runs, const Judgement *judgements, int count) {
    static const char *const COLOURS[] = {[VERDICT_OK] = "\033[32m",
                                          [VERDICT_WORSE] = "\033[1;33m",
                                          [VERDICT_DIVERGED] = "\033[1;31m",
                                          [VERDICT_UNCLEAR] = ""};
    const bool coloured = judgements && isatty(STDOUT_FILENO) && !getenv("NO_COLOR");
    int widths[COLUMNS] = {0};
    bool several_seeds = false;
    for (int i = 0; i < count; i++) {
        const Row row = row_of(&runs[i], judgements ? &judgements[i] : NULL);
        for (int c = 0; c < COLUMNS; c++)
            if (*row.cells[c])
                widths[c] = (int)max_i64(
                    widths[c], max_i64((int64_t)strlen(row.cells[c]), (int64_t)strlen(HEADINGS.cells[c])));
        several_seeds |= runs[i].seed != runs[0].seed;
    }
    if (!several_seeds) widths[SEED] = 0;

    print_row(&HEADINGS, widths, "");
    for (int i = 0; i < count; i++) {
        if (i > 0 && (runs[i].loss_shrink != runs[i - 1].loss_shrink || runs[i].seed != runs[i - 1].seed))
            putchar('\n');
        const Row row = row_of(&runs[i], judgements ? &judgements[i] : NULL);
        print_row(&row, widths, coloured ? COLOURS[judgements[i].verdict] : "");
    }
    if (judgements && several_seeds) print_seeds(runs, judgements, count, widths[RECIPE]);
    for (int i = 0; i < count; i++) print_alarms(&runs[i], judgements != NULL, several_seeds);
}

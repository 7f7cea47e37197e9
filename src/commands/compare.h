// `train_gpt compare` has one run per point of its sweep, loss shrink, seed and recipe.
// Runs with the same seed start from the same weights and see the same batches.
#pragma once

#include "src/report/verdict.h"
#include "src/settings/recipe_list.h"
#include "src/settings/sweep.h"
#include "src/setup/open_inputs.h"

typedef struct {
    const Settings *settings; // Each point resolves a copy of these.
    Sweep sweep;
    RecipeList recipes;
    int baseline; // its place among the recipes, or -1
    double shrinks[MAX_ITEMS];
    int shrink_count, seeds;
    Path folder;
    FolderLock lock;
    Resume resume;
    Safetensors branch;

    // These belong to the point that is open. A point may have a model or data of its own.
    const cJSON *point;
    Settings point_settings;
    Inputs inputs;

    RunSummary *runs; // [points, shrinks, seeds, recipes]
    Judgement *judgements;
    int finished, total;
    int64_t steps_since_summary;
    int failures;
    Error failure; // the first failure of the system, or else the last bad input

    // These belong to the run in progress.
    bool has_run; // It is false if the run had already ended before a resume.
    RunArguments run;
    Settings run_settings;
    FolderLock run_lock;
    Resume run_resume;
    cJSON *record;
    char label[160];
} Comparison;

// Checks every recipe and claims the folder. Close it even if this fails.
bool comparison_open(Comparison *, Settings *, Error *);
// Returns false once all runs are done, or after an interrupt.
bool comparison_has_next(const Comparison *);
// Claims the next run's folder, and fills in `run`, or else the `ending` that it already has.
// End the run even if this fails.
bool comparison_begin_run(Comparison *, Error *ending);
// Makes the run a row, however it has ended.
// This only fails if the comparison's own folder cannot be written.
bool comparison_end_run(Comparison *, Error *ending, Error *);
// Writes summary.json and prints the table. `done` says whether all has gone well so far.
// A run that failed or was interrupted turns the result to false. One that diverged does not.
bool comparison_close(Comparison *, bool done, Error *);

// compare_settings.c

// Works out the recipes, the shrinks, the seeds and the sweep, from the flags and any resumed or branched
// run.
bool comparison_settle(Comparison *, Settings *, Error *);
// Resolves the settings at that point, and opens their inputs.
bool comparison_open_point(Comparison *, const cJSON *point, Error *);
// Checks every recipe at every point, and leaves the first point open. The caller deletes the record, which
// has the settings that all points share.
bool comparison_check_points(Comparison *, cJSON **record, Error *);

// compare_summary.c

cJSON *comparison_summary(Comparison *);
void comparison_print(Comparison *);

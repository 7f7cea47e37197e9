// `train_gpt compare` has one run per loss shrink, seed and recipe.
// Runs with the same seed start from the same weights and see the same batches.
#pragma once

#include "src/report/verdict.h"
#include "src/settings/recipe_list.h"
#include "src/setup/open_inputs.h"

typedef struct {
    const Settings *settings;
    Inputs inputs;
    RecipeList recipes;
    double shrinks[MAX_ITEMS];
    int shrink_count, seeds;
    Path folder;
    FolderLock lock;
    Resume resume;

    RunSummary *runs; // These lie in groups of one shrink and seed.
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
    char label[96];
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

// compare_summary.c

cJSON *comparison_summary(Comparison *);
void comparison_print(Comparison *);

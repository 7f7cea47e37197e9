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
    bool started;

    RunSummary *runs; // These lie in groups of one shrink and seed.
    Judgement *judgements;
    int finished, total;

    // These belong to the run in progress.
    RunArguments run;
    Settings run_settings;
    FolderLock run_lock;
    cJSON *record;
    char label[96];
} Comparison;

// Checks every recipe and claims the folder. Close it even if this fails.
bool comparison_open(Comparison *, Settings *, Error *);
// Returns false once all runs are done, or after an interrupt.
bool comparison_has_next(const Comparison *);
// Claims the next run's folder, and fills in `run`. End the run even if this fails.
bool comparison_begin_run(Comparison *, Error *);
// Rewrites summary.json. A run that has ended badly is a row of that, and no failure of the comparison.
bool comparison_end_run(Comparison *, Error *ending, Error *);
// Prints the table. `done` says whether all has gone well so far, and an interrupt turns the result to false.
bool comparison_close(Comparison *, bool done, Error *);

// The folder that a run or a comparison writes.
#pragma once

#include "src/recipe/recipe.h"
#include "src/report/summary.h"
#include "src/setup/experiment.h"

#define RUN_FILE "run.json"
#define RECIPE_FILE "run.recipe.json"
#define COMPARE_FILE "compare.json"
#define SUMMARY_FILE "summary.json"

// The folder of a comparison's run, from its recipe, shrink and seed.
Path compared_run_name(const char *recipe, double loss_shrink, int64_t seed);

// Keeps other runs out of a folder until it is unlocked, or the process ends however it does.
typedef struct {
    int descriptor;
} FolderLock;
#define FOLDER_UNLOCKED ((FolderLock){-1})

bool folder_lock(FolderLock *, const char *folder, Error *);
void folder_unlock(FolderLock *);

// Collective. Makes and locks the folder of --out, or a new one under out/ named after `label`, and gives its
// absolute path. One that holds results is refused, or with --overwrite cleared of them; other files are
// never touched. Unlock it even if this fails.
bool folder_claim(Path *, FolderLock *, const Settings *, const Experiment *, const char *label, Error *);

// Writes run.json, and a copy of a recipe that is a file. `ending` is NULL while the run goes on.
bool folder_write_run(const RunSummary *, const Experiment *, const Settings *, const Recipe *,
                      int64_t steps_done, const Error *ending, Error *);

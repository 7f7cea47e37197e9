// The folder that a run or a comparison writes.
#pragma once

#include "src/experiment.h"
#include "src/telemetry.h"

#define RUN_FILE "run.json"
#define LOG_FILE "log.jsonl"
#define COMPARE_FILE "compare.json"
#define SUMMARY_FILE "summary.json"

// The folder of a comparison's run, from its recipe, shrink and seed.
Path compared_run_name(const char *recipe, double loss_shrink, int64_t seed);

// Makes the folder of --out, or a new one under out/ named after `label`, and gives its absolute path.
// One that holds results is refused, or with --overwrite cleared of them; other files are never touched.
bool folder_claim(Path *, const Settings *, const Experiment *, const char *label, Error *);

// Writes run.json. `ending` is NULL while the run goes on.
bool folder_write_run(const RunSummary *, const Experiment *, const Settings *, bool loss_scaler,
                      const Error *ending, Error *);

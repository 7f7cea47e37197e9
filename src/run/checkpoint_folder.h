// Finds and removes the files in a run's checkpoints/ folder. Only the first rank looks there.
#pragma once

#include "src/base/file_names.h"
#include "src/base/files.h"

enum { NO_CHECKPOINT = -1 };

Path checkpoint_path(const char *run, int64_t step);

// Returns the step of the latest checkpoint at or before `step`, or NO_CHECKPOINT.
int64_t checkpoint_latest(const char *run, int64_t step);

// This one passes over damaged checkpoints, reports each on stderr, and counts them.
int64_t checkpoint_latest_whole(const char *run, int64_t step, int *damaged);

// Makes the folder, and clears it of what an interrupted save left.
bool checkpoints_prepare(const char *run, Error *);
// Removes all but the latest `count`.
bool checkpoints_prune(const char *run, int64_t count, Error *);
// Takes those after `step` out of the run: a damaged one is renamed, and a whole one removed.
bool checkpoints_drop_after(const char *run, int64_t step, Error *);

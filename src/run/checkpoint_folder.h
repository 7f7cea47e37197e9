// Finds and removes the files in a run's checkpoints/ folder. Only the first rank looks there.
#pragma once

#include "src/base/file_names.h"
#include "src/base/outputs.h"

enum { NO_CHECKPOINT = -1 };

// The caller frees the steps.
typedef struct {
    int64_t *steps; // ascending
    int64_t count;
} CheckpointList;

Path checkpoint_path(const char *run, int64_t step);
CheckpointList checkpoints_list(const char *run);
bool checkpoints_exist(const char *run);
// Warns on stderr if it is damaged.
bool checkpoint_is_whole(const char *run, int64_t step);

// Returns the step of the latest whole one in the list, or NO_CHECKPOINT.
int64_t checkpoints_latest_whole(const CheckpointList *, const char *run);

bool checkpoints_make_folder(const char *run, Error *);
// Removes what a killed save has left.
bool checkpoints_remove_torn(const char *run, Error *);
// Takes those after `step` out of the run: a damaged one is renamed, and a whole one removed.
bool checkpoints_drop_after(const char *run, int64_t step, Error *);

typedef struct {
    int64_t count;
    // A run that rewinds sets this to the interval of its checkpoints. Only those on that schedule are then
    // counted, so that a checkpoint from a stop never takes the place of one that an unbroken run would have.
    int64_t schedule;
} Retention;

// Adds the step that was just saved to the list, and removes the checkpoints that are now too old.
bool checkpoints_prune(CheckpointList *, const char *run, int64_t saved, Retention, Error *);

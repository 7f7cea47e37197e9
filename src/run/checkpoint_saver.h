// Puts checkpoints into a run's folder. A GPU waits only while its state is copied to the host; a thread of
// the first rank then writes that snapshot, one at a time. Without a snapshot the same code streams the state
// from the back end, on every rank's main thread.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "src/run/checkpoint_folder.h"
#include "src/train/checkpoint.h"

typedef struct {
    char *snapshot; // It is kept for the next save, since fresh pages would take longer than the copy.

    // These describe the save in progress. The thread owns them until it is joined.
    Checkpoint checkpoint;
    Path folder;
    CheckpointList list; // those that the folder holds
    int64_t step;
    Retention keep;
    bool from_snapshot;
    Error failure;

    pthread_t thread;
    bool pending; // The thread has yet to be joined.
    atomic_bool ended;
} Saver;

typedef enum { SAVE_NOW, SAVE_BEHIND_TRAINING } SaveMode;

// Finds the folder's checkpoints. A saver that is all zeros can also be closed.
void saver_open(Saver *, const char *folder);
// Collective. Waits for the pending save, saves the trainer's last step, and removes the checkpoints that are
// now too old. With SAVE_BEHIND_TRAINING it may return early, and leave a failure to the two functions below.
bool saver_save(Saver *, const Trainer *, RunNotes, Retention, SaveMode, Error *);
// Returns false if the pending save has failed by now. It does not wait.
bool saver_check(Saver *, Error *);
// Collective. Waits for the pending save.
bool saver_wait(Saver *, Error *);
// Collective. Waits, and frees the snapshot.
bool saver_close(Saver *, Error *);

// --resume: what a run's folder says about how to go on.
#pragma once

#include "src/run/run_folder.h"

typedef struct {
    FolderLock lock;
    Safetensors checkpoint; // has no header if there is none yet
    int damaged;            // later checkpoints that were passed over
    bool had_ended;         // at its last step, which may be before the one that is now asked for
    bool finished;          // the run has all the steps that are asked for
    char data_sha256[65];
    bool recipe_was_file;
} Resume;

// Collective. Locks the folder, finds its latest whole checkpoint, and completes the settings from the saved
// ones. It changes nothing there. Close it even if this fails.
bool resume_open(Resume *, Settings *, Error *);
// The run's recipe. One that was a file is read from the run's own copy, which a --recipe has to agree with.
bool resume_recipe(const Recipe **, const Resume *, Settings *, Error *);
void resume_close(Resume *);

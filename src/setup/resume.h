// Reads what a run's folder says about how --resume goes on.
#pragma once

#include "src/run/run_folder.h"
#include "src/settings/settings.h"

typedef struct {
    FolderLock lock;
    ResumePoint point;
    bool finished; // The run has all the steps that are asked for.
    char data_sha256[65];
    bool recipe_was_file;
} Resume;

// Collective. Locks the folder, finds its latest whole checkpoint, and completes the settings from the saved
// ones. It changes nothing there. Close it even if this fails.
bool resume_open(Resume *, Settings *, Error *);
// Finds the run's recipe.
// One that was a file is read from the run's own copy, which a --recipe has to agree with.
bool resume_recipe(const Recipe **, const Resume *, Settings *, Error *);
void resume_close(Resume *);

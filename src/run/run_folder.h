// Makes, locks and clears the folder that a run or a comparison writes.
#pragma once

#include "src/base/file_names.h"
#include "src/base/json.h"

// Returns the name of the folder that a comparison gives one of its runs.
Path compared_run_name(const char *recipe, double loss_shrink, int64_t seed);

// A lock keeps other runs out of a folder until it is unlocked, or until the process ends in any way.
typedef struct {
    int descriptor;
} FolderLock;
#define FOLDER_UNLOCKED ((FolderLock){-1})

bool folder_lock(FolderLock *, const char *folder, Error *);
void folder_unlock(FolderLock *);

typedef struct {
    const char *path;    // If this is empty, a new folder is made under out/,
    const char *label;   // and named after this.
    bool overwrite;      // A folder that holds results is cleared of them, and not refused.
    const char *weights; // The command starts from this file, so it is never removed.
} FolderRequest;

// Collective. Makes and locks the folder, and gives its absolute path. Files that are no results are never
// touched. Unlock it even if this fails.
bool folder_claim(Path *, FolderLock *, FolderRequest, Error *);

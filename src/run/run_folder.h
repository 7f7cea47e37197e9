// Makes, locks and clears the folder that a run or a comparison writes.
#pragma once

#include "src/base/file_names.h"
#include "src/base/json.h"

// Returns the name of the folder that a comparison gives one of its runs.
Path compared_run_name(const char *recipe, double loss_shrink, int64_t seed, const cJSON *point);

typedef struct {
    const char *path;    // If this is empty, a new folder is made under out/,
    const char *label;   // and named after this.
    bool overwrite;      // The results that the folder holds are replaced, and not refused.
    const char *weights; // The command starts from this file, so it stays where it is.
} FolderRequest;

// Collective. Makes and locks the folder, and gives its absolute path. Old results move into a hidden folder
// until there are new ones, and other files are never touched.
bool folder_claim(Path *, FolderLock *, FolderRequest, Error *);

// The first rank calls these.

bool folder_has_replaced(const char *folder);
// Deletes the old results, now that the command has its own.
bool folder_forget_replaced(const char *folder, Error *);
// Puts back any old results that are still there, after a command that has failed without results of its own.
void folder_restore_replaced(const FolderLock *, const char *weights);

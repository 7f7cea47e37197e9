// `export` and `quantize` write a model's files into a hidden folder, and then put them all in place.
// So a failure leaves the old model, and the next command finishes a replacement that a kill has cut short.
#pragma once

#include "src/base/outputs.h"
#include "src/storage/safetensors.h"

typedef struct {
    FolderLock lock;
    Path staged; // Write the files here.
} ModelFolder;

// Refuses a folder that holds a run or the source, and one that holds a model unless that may be replaced.
// Close it even if this fails.
bool model_folder_claim(ModelFolder *, const char *folder, const Safetensors *source, bool overwrite,
                        Error *);
bool model_folder_commit(ModelFolder *, Error *);
void model_folder_close(ModelFolder *);

// A reader calls this first.
bool model_folder_recover(const char *folder, Error *);

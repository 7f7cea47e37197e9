// A checkpoint is one safetensors file with everything that the next step depends on.
// It is the same whatever the device, the ranks and the sharding. docs/settings-and-logs.md gives the format.
#pragma once

#include "src/train/trainer.h"

typedef struct {
    uint32_t amaxes[AMAX_HISTORY]; // oldest first
    float scale;
} SavedScale;

// The file is written from this.
typedef struct {
    cJSON *header;
    int64_t data_bytes, parameter_count;
    // These are the master weights and the optimizer's state, until a snapshot takes their place.
    ParameterArray arrays[1 + MAX_OPTIMIZER_STATES];
    int array_count;
    SavedScale *scales;
    int64_t scale_count;
} Checkpoint;

// A checkpoint carries these for the run.
typedef struct {
    const cJSON *settings; // as in run.json
    const cJSON *monitor;  // NULL without alarms
} RunNotes;

// Reads all of the trainer's state but the arrays. Free the checkpoint even if this fails.
bool checkpoint_gather(Checkpoint *, const Trainer *, RunNotes, Error *);
void checkpoint_free(Checkpoint *);

int64_t checkpoint_snapshot_bytes(const Checkpoint *);
// Collective. Copies the arrays into `memory`, which only the first rank has. Training may then go on.
bool checkpoint_take_snapshot(Checkpoint *, char *memory, Error *);

// Call it only once. Without a snapshot it is collective, though the result is this rank's alone.
bool checkpoint_write(Checkpoint *, const char *path, Error *);

// Whether the file is whole. Otherwise the error says what is wrong with it.
bool checkpoint_verify(const char *path, Error *);

// Opens a file that has been verified. Close it even if this fails.
bool checkpoint_open(Safetensors *, const char *path, Error *);
// These three return NULL for what is absent or damaged, as all is in a file that is not open.
// Only a recipe that came from a file is there. The caller deletes the result.
cJSON *checkpoint_settings(const Safetensors *);
cJSON *checkpoint_recipe(const Safetensors *);
cJSON *checkpoint_monitor(const Safetensors *);
// Returns where the run stood, or its start if the file is not open.
TrainingProgress checkpoint_progress(const Safetensors *);

// Collective. The trainer must have the checkpoint's model and recipe.
bool checkpoint_load(Trainer *, const Safetensors *, Error *);
// Collective. Loads a checkpoint of another run with the same model, in any recipe. The loss scale and the
// amax histories carry over only if the recipe and their settings are the same.
bool checkpoint_branch(Trainer *, const Safetensors *, Error *);
// Loads an earlier checkpoint of the same run as a rewind, which also multiplies the learning rate by
// `slowdown`. `lr_factor` gets the product of all rewinds' slowdowns.
bool checkpoint_rewind(Trainer *, const Safetensors *, double slowdown, double *lr_factor, Error *);

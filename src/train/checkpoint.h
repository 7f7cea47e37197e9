// A checkpoint: everything that the next step depends on, in one safetensors file.
// It is the same whatever the device, the ranks and the sharding. docs/checkpoints.md gives the format.
#pragma once

#include "src/train/trainer.h"

enum { CHECKPOINT_ARRAYS = 4 };

typedef struct {
    uint32_t amaxes[AMAX_HISTORY]; // oldest first
    float scale;
} SavedScale;

// What a file is written from.
typedef struct {
    cJSON *header;
    int64_t data_bytes, parameter_count;
    ParameterArray arrays[CHECKPOINT_ARRAYS]; // the trainer's own, until a snapshot takes their place
    int array_count;
    SavedScale *scales;
    int64_t scale_count;
} Checkpoint;

// Reads all of the trainer's state but the arrays. Free the checkpoint even if this fails.
bool checkpoint_gather(Checkpoint *, const Trainer *, Error *);
void checkpoint_free(Checkpoint *);

int64_t checkpoint_snapshot_bytes(const Checkpoint *);
// Collective. Copies the arrays into `memory`, which only the first rank has. Training may then go on.
bool checkpoint_take_snapshot(Checkpoint *, char *memory, Error *);

// Once. Without a snapshot it is collective, though the result is this rank's alone.
bool checkpoint_write(Checkpoint *, const char *path, Error *);

// Whether the file is whole. Otherwise the error says what is wrong with it.
bool checkpoint_verify(const char *path, Error *);

// Of a file that has been verified. Close it even if this fails.
bool checkpoint_open(Safetensors *, const char *path, Error *);
// The settings that it was saved under, as run.json has them; the caller deletes them. NULL if they are
// damaged.
cJSON *checkpoint_settings(const Safetensors *);
// The JSON of its recipe if that came from a file, or NULL.
const char *checkpoint_recipe(const Safetensors *);

// Collective. The trainer must be of the checkpoint's model and recipe.
bool checkpoint_load(Trainer *, const Safetensors *, Error *);

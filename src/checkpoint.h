// A checkpoint: everything that the next step depends on, in one safetensors file.
// It is the same whatever the device, the ranks and the sharding. docs/checkpoints.md gives the format.
#pragma once

#include "src/trainer.h"

// Collective.
bool checkpoint_save(const char *path, const Trainer *, Error *);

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

// model.safetensors: the master weights, with the model's shape and vocabulary in the metadata.
// docs/settings-and-logs.md gives the format.
#pragma once

#include "kernels/backend.h"
#include "src/parameters.h"
#include "src/safetensors.h"
#include "src/tokenizer.h"

#define WEIGHTS_FILE "model.safetensors"

// `weights` is the parameter array, in the back end's memory.
bool weights_save(const char *path, Backend *, const float *weights, const ModelConfig *, const Vocabulary *,
                  Error *);

// Whether the file describes its model, as ours do and other programs' do not.
bool weights_have_description(const Safetensors *);
bool weights_read_description(ModelConfig *, Vocabulary *, const Safetensors *, Error *);

// The file must hold exactly this model's tensors, all finite.
bool weights_check(const Safetensors *, const ModelConfig *, Error *);

// Fills the parameter array from a file that has passed the check, or at random if `file` is NULL.
bool weights_load(Backend *, float *weights, const ModelConfig *, const Safetensors *file, uint64_t seed,
                  Error *);

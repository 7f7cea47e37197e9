// model.safetensors: the master weights, with the model's shape and vocabulary in the metadata.
// docs/settings-and-logs.md gives the format.
#pragma once

#include "src/architecture/parameters.h"
#include "src/data/tokenizer.h"
#include "src/ranks/sharding.h"
#include "src/storage/safetensors.h"

#define WEIGHTS_FILE "model.safetensors"
// Of the tensors that a checkpoint has besides the weights.
#define STATE_PREFIX "state."

// Collective.
bool weights_save(const char *path, const ParameterArray *, const ModelConfig *, const Vocabulary *, Error *);

// The header of such a file, and the size of its data.
cJSON *weights_header(int64_t *bytes, const ModelConfig *, const Vocabulary *);
// Adds a tensor per parameter to a header, with `prefix` before each name.
void weights_describe(cJSON *header, int64_t *bytes, const ModelConfig *, const char *prefix);

// To a header that has metadata.
void weights_add_description(cJSON *header, const ModelConfig *, const Vocabulary *);
// Whether the file describes its model, as ours do and other programs' do not.
bool weights_have_description(const Safetensors *);
bool weights_read_description(ModelConfig *, Vocabulary *, const Safetensors *, Error *);

// The file must hold this model's tensors, all finite, and no others but a checkpoint's.
bool weights_check(const Safetensors *, const ModelConfig *, Error *);

// From the tensors that have `prefix` before the parameters' names.
bool weights_load(const ParameterArray *, const ModelConfig *, const Safetensors *, const char *prefix,
                  Error *);
void weights_randomize(const ParameterArray *, const ModelConfig *, InitStyle);

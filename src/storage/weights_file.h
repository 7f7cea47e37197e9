// model.safetensors holds the master weights, with the model's shape and vocabulary in the metadata.
// docs/settings-and-logs.md gives the format.
#pragma once

#include "src/architecture/parameters.h"
#include "src/base/file_names.h"
#include "src/ranks/sharding.h"
#include "src/storage/source_files.h"
#include "src/storage/tokenizer_files.h"

// The names of the tensors that a checkpoint has besides the weights start with this.
#define STATE_PREFIX "state."

// This says what a model is, and where its weights come from.
typedef struct {
    ModelConfig config;
    Vocabulary vocabulary;
    Safetensors file;    // It has no header if the weights are to be random.
    cJSON *source_files; // See source_files.h. It is NULL if there are none.
    Path path;           // as the user gave it
} ModelSource;

typedef struct {
    char text[128];
} StoredName;
StoredName prefixed_name(const char *prefix, const Name *);

// Collective.
bool weights_save(const char *path, const ParameterArray *, const ModelSource *, Error *);

// Returns the header of such a file, and the size of its data.
cJSON *weights_header(int64_t *bytes, const ModelConfig *, const Vocabulary *);
// Adds a tensor per parameter to a header, with `prefix` before each name.
void weights_describe(cJSON *header, int64_t *bytes, const ModelConfig *, const char *prefix);

// Adds the model's shape and vocabulary to a header that has metadata.
void weights_add_description(cJSON *header, const ModelConfig *, const Vocabulary *);
// Whether the file describes its model, as ours do and other programs' do not.
bool weights_have_description(const Safetensors *);
bool weights_read_description(ModelConfig *, Vocabulary *, const Safetensors *, Error *);

// The file must hold this model's tensors, all finite, and no others but a checkpoint's.
bool weights_check(const Safetensors *, const ModelConfig *, Error *);

// Finds the tensor that has `prefix` before the parameter's name, and checks its shape.
bool weights_find(StoredTensor *, const Safetensors *, const char *prefix, const Parameter *, Error *);
// Loads the tensors that have `prefix` before the parameters' names.
bool weights_load(const ParameterArray *, const ModelConfig *, const Safetensors *, const char *prefix,
                  Error *);
// Draws the first weights of a run. They do not depend on the number of threads.
void weights_randomize(const ParameterArray *, const ModelConfig *, WeightInit, uint64_t seed, int threads);

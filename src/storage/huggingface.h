// A GPT-2 folder as Hugging Face's transformers saves and loads it.
#pragma once

#include "src/storage/weights_file.h"

#define HF_CONFIG_FILE "config.json"

// Whether a folder, or the folder of a file, has a config.json that names a model's type.
bool hf_model_is_at(const char *path);

// Refuses by name any architecture that this program does not compute.
bool hf_read_config(ModelConfig *, const char *folder, Error *);
// Gives the file's tensors our names, and hides those that are not parameters.
void hf_rename_tensors(Safetensors *, const ModelConfig *);

// hub_export.c

// Why transformers' GPT-2 is not this model, or NULL.
const char *hf_obstacle(const ModelConfig *);
// `weights` has passed `weights_check`.
bool hf_write(const char *folder, const Safetensors *weights, const ModelConfig *, const Vocabulary *,
              Error *);

// Reads and writes a GPT-2 folder as Hugging Face's transformers saves and loads it.
#pragma once

#include "src/storage/weights_file.h"

#define HF_PREFIX "transformer." // Every tensor's name starts with this, but for the head's.

// Whether a folder, or the folder of a file, has a config.json that names a model's type.
bool hf_model_is_at(const char *path);

// Refuses by name any architecture that this program does not compute.
bool hf_read_config(ModelConfig *, const char *folder, Error *);
// Gives the file's tensors our names, and hides those that are not parameters.
void hf_rename_tensors(Safetensors *, const ModelConfig *);

// huggingface_export.c

// Refuses a model that transformers' GPT-2 cannot compute. `name` is for the error.
bool hf_check_exportable(const ModelConfig *, const char *name, Error *);
// `weights` has passed `weights_check`.
bool hf_write(const char *folder, const Safetensors *weights, const ModelConfig *, const Vocabulary *,
              Error *);

// A model on disk: a run's folder, a Hugging Face folder, or a safetensors file.
#pragma once

#include "src/storage/weights_file.h"

// `config` has no layers, and the vocabulary is as it was, if the file is another program's and says nothing.
// Close the file and free the vocabulary even if this fails.
bool saved_model_open(Safetensors *, ModelConfig *, Vocabulary *, const char *path, Error *);

// A Hugging Face folder, or a model with its GELU: one that was trained from such a folder or from a preset.
bool saved_model_is_gpt2(const char *path);

// Only the tokenizer, which must be there. A Hugging Face folder needs no other file for it.
bool saved_tokenizer_read(Vocabulary *, const char *path, Error *);

// Makes a folder for a converted model. It refuses one that holds a run or the source, and one that holds a
// model unless that may be replaced.
bool saved_model_claim(const char *folder, const Safetensors *source, bool overwrite, Error *);

// A saved model is a run's folder, a Hugging Face folder, or a safetensors file.
#pragma once

#include "src/storage/weights_file.h"

// This says what a model is, and where its weights come from.
typedef struct {
    ModelConfig config;
    Vocabulary vocabulary;
    Safetensors file; // It has no header if the weights are to be random.
    Path path;        // as the user gave it
} ModelSource;

// The config has no layers if the file is another program's and describes nothing.
// Close it even if this fails.
bool saved_model_open(ModelSource *, const char *path, Error *);
void model_source_close(ModelSource *);

// Whether it is a Hugging Face folder or has GPT-2's GELU,
// as a model does that came from one or from a preset.
bool saved_model_is_gpt2(const char *path);

// Reads only the tokenizer, which must be there. A Hugging Face folder needs no weights for that.
// Free the vocabulary even if this fails.
bool saved_tokenizer_read(Vocabulary *, const char *path, Error *);

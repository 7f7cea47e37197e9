// Reads and writes a tokenizer, in the metadata of our weights files and in a Hugging Face folder.
#pragma once

#include "src/data/tokenizer_folder.h"

// Adds the vocabulary's keys to the description of a model.
void vocabulary_describe(cJSON *model, const Vocabulary *);
// Returns false if the description is not valid. Free the vocabulary even then.
bool vocabulary_from_description(Vocabulary *, cJSON *model);

// A folder without a tokenizer gives TOKENIZER_NONE, and one that we cannot run TOKENIZER_OTHER.
// Free the vocabulary even if this fails.
bool hf_read_tokenizer(Vocabulary *, const char *folder, Error *);
// This is for a model that has no source files to return. `positions` is its context.
bool hf_write_tokenizer(const char *folder, int64_t positions, const Vocabulary *, Error *);

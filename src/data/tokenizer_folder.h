// Reads the tokenizer of a Hugging Face folder as transformers' AutoTokenizer does.
#pragma once

#include "src/data/tokenizer.h"

bool tokenizer_in_folder(const char *folder);
// A tokenizer that we cannot run gives TOKENIZER_OTHER, and only a damaged one fails.
// Free the vocabulary even then.
bool tokenizer_folder_read(Vocabulary *, const char *folder, Error *);

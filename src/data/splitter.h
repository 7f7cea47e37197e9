// Prepares text for a BPE, as the "normalizer" and the "pre_tokenizer" of a tokenizer.json say.
#pragma once

#include "src/base/json.h"

typedef struct Splitter Splitter;

// Without a pre_tokenizer, it splits as GPT-2 does. The error names what it cannot do. Free it even then.
bool splitter_open(Splitter **, const cJSON *normalizer, const cJSON *pre_tokenizer, Error *);
void splitter_free(Splitter *);

bool splitter_normalizes(const Splitter *);
// The text is valid UTF-8. The caller frees the result.
Bytes splitter_normalize(const Splitter *, const char *text, size_t length);

// Hands each word of valid UTF-8 to `take`, in order. No word is empty.
typedef void (*WordTaker)(void *context, const char *word, size_t length);
bool splitter_run(const Splitter *, const char *text, size_t length, WordTaker take, void *context, Error *);

// Continues a sequence one token at a time.
#pragma once

#include "src/infer/predictor.h"

typedef struct {
    Predictor predictor;
    const Settings *settings;
    int32_t *window;        // the latest tokens, at most a context of them
    int64_t length, cached; // of those, and of those that the cache has seen
    float *logits;
    int64_t choices; // the tokens that the tokenizer knows; a model may have more
    uint64_t draws;
} Sampler;

// For `total` tokens, the prompt's included. Close it even if this fails.
bool sampler_open(Sampler *, const Experiment *, const Settings *, const Recipe *, int64_t total, Error *);
void sampler_close(Sampler *);

// Of a prompt that is longer than the context, only the end counts.
void sampler_start(Sampler *, const uint16_t *prompt, int64_t count);
bool sampler_next(int32_t *token, Sampler *, Error *);

// At temperature 0 the first of the likeliest. Otherwise one of the `top_k` likeliest and any that tie with
// them, or with 0 one of all, by a `uniform` number in (0, 1). It overwrites the logits, which must be
// finite.
int32_t choose_token(float *logits, int64_t count, double temperature, int64_t top_k, double uniform);

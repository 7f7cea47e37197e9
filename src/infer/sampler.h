// Continues a sequence one token at a time.
#pragma once

#include "src/infer/predictor.h"

typedef struct {
    Predictor predictor;
    const InferenceOptions *options;
    int32_t *window;        // the latest tokens, at most a context of them
    int64_t length, cached; // The window has so many tokens, and the cache has seen so many of them.
    float *logits;
    int64_t choices; // the tokens that both the model and its tokenizer have
    uint64_t draws;
} Sampler;

// `total` counts the prompt's tokens too. Close it even if this fails.
bool sampler_open(Sampler *, const Inputs *, const InferenceOptions *, const Recipe *, int64_t total,
                  Error *);
void sampler_close(Sampler *);

// If the prompt is longer than the context, only its end counts.
void sampler_start(Sampler *, const int32_t *prompt, int64_t count);
bool sampler_next(int32_t *token, Sampler *, Error *);

// At temperature 0, this returns the likeliest token.
// Otherwise `uniform`, in (0, 1), picks one of the `top_k` likeliest and any that tie with them,
// or with `top_k` 0 one of all. It overwrites the finite logits.
int32_t choose_token(float *logits, int64_t count, double temperature, int64_t top_k, double uniform);

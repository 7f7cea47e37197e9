// Measures how fast a back end multiplies matrices, and how fast a model trains on it.
#pragma once

#include "src/train/trainer.h"

// Times products of square matrices of random values, for at least `seconds`.
bool throughput_of_matmul(double *flops_per_s, Backend *, const ModelOptions *, Format, int64_t size,
                          double seconds, Error *);

// Finds the first power of two at which an fp32 product takes 10 ms, and 8192 at most.
bool throughput_choose_size(int64_t *size, Backend *, Error *);

// Measures the mean time of a step. Counted steps and the others are timed apart, and weighted by
// --count-every. It is NaN if a loss was not finite, since such a step skips its update and draws less power.
bool throughput_of_steps(double *step_seconds, Trainer *, double seconds, Error *);

// Counts 6 per matmul parameter,
// and 12 x layers x width x context for attention, as in PaLM (arXiv 2204.02311).
double model_flops_per_token(const ModelConfig *);

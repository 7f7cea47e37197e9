// What the measuring programs share. Each takes the flags of `train_gpt bench`, opens a trainer on the GPU
// for each recipe, and prints a line of JSON about it.
#pragma once

#include "kernels/cuda/blas.h"
#include "src/train/trainer.h"

// Adds what it finds to the line. A failure of the GPU is reported for it.
typedef void Measurer(cJSON *line, Trainer *, double seconds);
// Returns the exit status. Unless it is `timed`, the trainer gets no weights and has taken no step.
int measure_recipes(char **arguments, Measurer *, bool timed);

// Feeds a step that is counted, or one that is not. The two below run that step, as often as they are called.
void choose_step(Trainer *, bool counted);
// As a training does: from the third time on, it is one graph.
void replay_step(void *trainer);
// Outside the graph and all on one stream, so that each launch has the GPU to itself.
void observe_step(Trainer *, void (*observer)(void *context, const Launch *), void *context);

// The shape, the formats and the least alignment in bytes of any matrix.
cJSON *gemm_to_json(const Gemm *);

cudaEvent_t timing_event(Gpu *);
// Waits for `end`.
double ms_between(Gpu *, cudaEvent_t start, cudaEvent_t end);
// The mean time of work(argument) on the GPU, in calls that follow each other for about `seconds`.
double ms_of(Gpu *, void (*work)(void *), void *argument, double seconds);

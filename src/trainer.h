// A model with its optimizer, in a back end's memory: one step, or one evaluation, at a time.
#pragma once

#include "src/experiment.h"
#include "src/model.h"

enum { ALWAYS_COUNTED_STEPS = 10 };

typedef struct {
    const Experiment *experiment;
    const Settings *settings;
    Backend *backend;
    Model model;
    StepRules rules;
    float *adam_m, *adam_v;
    double *validation_loss_sum;
    // What the host sends for a step: the inputs, the targets, and whether to inject an overflow.
    int32_t *feed, *host_feed;
    int64_t batch_tokens;
    bool counting; // in the step that was fed last
    int64_t bytes; // all that the run takes of the back end's memory
} Trainer;

// Refuses a run that would not fit, without allocating for it.
bool trainer_check_memory(const Experiment *, const Settings *, const Recipe *, Error *);

// Close the trainer even if this fails.
bool trainer_open(Trainer *, const Experiment *, const Settings *, const Recipe *, Error *);
void trainer_close(Trainer *);

// Draws the batch of `step`, from 1, and sends it to the back end.
void trainer_feed(Trainer *, int64_t step);
// Forward and backward over the batch, leaving the loss and the gradients in the model.
void trainer_compute_gradients(Trainer *);
// Counts the gradients, and updates the weights unless one of them is not finite.
void trainer_update(Trainer *);

// The three above, as one piece of work. On an asynchronous back end it returns before the step has run, and
// the next step may be launched before this one is collected.
void trainer_launch(Trainer *, int64_t step);
bool trainer_collect(Trainer *, int64_t step, StepRecord *, Error *);

// Whether all of that step's casts count what they do. It never changes the training's bits.
bool trainer_counts(const Trainer *, int64_t step);

// The mean loss on the held-out windows. It leaves no trace in the training.
bool trainer_evaluate(Trainer *, double *loss, Error *);

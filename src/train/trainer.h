// A model with its optimizer, in a back end's memory: one step, or one evaluation, at a time.
// Under mpirun each rank has one, and makes the same calls.
#pragma once

#include "src/model/model.h"
#include "src/setup/experiment.h"
#include "src/train/progress.h"

enum { ALWAYS_COUNTED_STEPS = 10 };

typedef struct {
    const Experiment *experiment;
    const Settings *settings;
    Backend *backend;
    Model model;
    Exchange exchange;
    StepRules rules;
    TrainingProgress progress;
    // Counted steps in a row whose gradients underflowed, while the watch has yet to decide on the alarm.
    int64_t underflowing_steps;
    // Shards if the exchange says so; else `master` is the model's own weights. `lost` is Kahan's, or has no
    // data.
    ParameterArray master, adam_m, adam_v, lost;
    uint8_t *no_decay_mask; // a bit for each of `master`, with --decay matrices
    double *validation_loss_sum;
    HistogramBin *histograms; // [sites, HISTOGRAM_BINS], with --trace-every

    int64_t batch_tokens;              // of all ranks
    int64_t first_sequence, sequences; // this rank's share of a batch
    int64_t parts;                     // of that share, as many on every rank
    // What the host sends for a step: the inputs, the targets, each part's rows in the order of their inputs,
    // and whether to inject an overflow.
    int32_t *feed, *host_feed;
    bool counting;  // in the step that was fed last
    bool measuring; // until a step reports that all delayed scales are ready
    int64_t bytes;  // all that the run takes of the back end's memory
} Trainer;

static inline int64_t trainer_feed_length(const Trainer *t) {
    return 3 * t->sequences * t->settings->context + 1;
}

// trainer_memory.c

// Refuses a run that would not fit, without allocating for it.
bool trainer_check_memory(const Experiment *, const Settings *, const Recipe *, Error *);
// Sets the run up at step 0, without weights. Close the trainer even if this fails.
bool trainer_open(Trainer *, const Experiment *, const Settings *, const Recipe *, Error *);
void trainer_close(Trainer *);
// Of all that grows with the parameters, on this rank.
double trainer_bytes_per_parameter(const Trainer *);
// Says on stderr what each kind of state costs, and whether the matmuls are emulated.
void trainer_announce(const Trainer *);

// From --init, or at random.
bool trainer_initialize_weights(Trainer *, Error *);
// Brings all copies of the weights up to date with the master, and waits for the back end.
bool trainer_refresh_weights(Trainer *, Error *);

// trainer.c

// Draws the batch of `step`, from 1, and sends it to the back end.
void trainer_feed(Trainer *, int64_t step);
// Forward and backward over the batch, leaving the loss and the gradients in the model.
void trainer_compute_gradients(Trainer *);
// The same for a probe; see probe.h.
void trainer_probe_passes(Trainer *, bool wide);
// Counts the gradients, and updates the weights unless one of them is not finite.
void trainer_update(Trainer *);

// The three above, as one piece of work. On an asynchronous back end it returns before the step has run, and
// the next step may be launched before this one is collected.
void trainer_launch(Trainer *, int64_t step);
bool trainer_collect(Trainer *, int64_t step, StepRecord *, Error *);
bool trainer_wait(Trainer *, Error *);

// Whether all of that step's casts count what they do, which never changes the training's bits. They do on
// the steps of --count-every, and after one that has underflowed.
bool trainer_counts(const Trainer *, int64_t step);
// The first of those two reasons alone.
bool trainer_always_counts(const Trainer *, int64_t step);
// Until the first update, delayed scales ask the other ranks for their amax, which makes those steps
// different.
bool trainer_asks_for_amaxes(const Trainer *);

// The mean loss on the held-out windows. It leaves no trace in the training.
bool trainer_evaluate(Trainer *, double *loss, Error *);

// tampering.c: what --inject does to the weights before that step, if anything.
bool trainer_injects_weight_fault(const Trainer *, int64_t step);
bool trainer_inject_weight_fault(Trainer *, int64_t step, Error *);
// --qk-init-gain, on the master weights.
bool trainer_apply_qk_gain(Trainer *, Error *);

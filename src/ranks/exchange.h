// What the ranks send each other in a step: gradients, counts, and with ZeRO stage 1 the new weights.
// Each chunk of the gradients is summed by one rank, so that all see the same bits of it.
// A run alone with a narrow wire format goes through the same roundings, and sends nothing.
#pragma once

#include "src/base/arena.h"
#include "src/ranks/sharding.h"
#include "src/settings/settings.h"

typedef struct {
    Backend *backend;
    bool active;  // otherwise the step has no exchange, and sends no bytes
    bool sharded; // the master weights and the moments are shards
    Format master, reduce_format, gather_format;
    Sharding sharding;

    float *reduced;            // this rank's shard of the summed gradients
    void *outgoing, *incoming; // a bucket each, for a narrow format
    CastCounts *trial;         // of a cast that is only for its amax
    char *peers;               // every rank's step state and sites

    float *gradients;
    int64_t unsent; // the gradients before this one, in the step that is being queued
} Exchange;

Exchange exchange_of(Backend *, const Settings *, int64_t parameter_count, Format master);
// The format of the weights that every rank has whole.
Format exchange_weights_format(const Exchange *);
void exchange_plan(Exchange *, Arena *, float *gradients, int64_t state_bytes);
// By one rank in one step.
int64_t exchange_bytes_sent(const Exchange *, int64_t state_bytes);

// Starts on the buckets from `first_final` onwards, beside the rest of the backward pass.
void exchange_gradients(Exchange *, int64_t first_final);
// Sends the rest and waits. Unless sharded, every rank then has the whole sum in place of its own gradients.
void exchange_finish_gradients(Exchange *);
// Returns the block with all ranks' states, for `finish_step`.
StepBlock exchange_state(const Exchange *, StepBlock, int64_t state_bytes);
void exchange_weights(const Exchange *, void *whole, const void *master_shard);

// Around a trial cast that counts into what the first returns: the scale's next cast takes the amax of all
// ranks.
CastCounts *exchange_begin_amax(const Exchange *);
void exchange_finish_amax(const Exchange *, DelayedScale *);

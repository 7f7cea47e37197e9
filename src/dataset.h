// The tokens of a run, and which of them make each batch.
#pragma once

#include "src/settings.h"
#include "src/tokenizer.h"

typedef struct {
    Tokens tokens;
    int64_t train_count; // the rest is held out
    int64_t context;
    char sha256[65]; // of the file as it is
} Dataset;

// Rows of `context` tokens. A target is the token after its input.
typedef struct {
    int32_t *inputs, *targets;
    int64_t rows;
} Batch;

bool dataset_open(Dataset *, Vocabulary *, const Settings *, Error *);
// Uniform random tokens below `vocab`, for benchmarks.
void dataset_make_random(Dataset *, int64_t vocab, int64_t context);
void dataset_close(Dataset *);

// Rows `first_row` onwards of the endless sequence of all batches. A row depends on nothing but its number,
// the data order, the seed and `reordering`, which is 0 until a rewind asks for other batches.
void dataset_train_batch(Batch, const Dataset *, const Settings *, uint64_t first_row, int64_t reordering);

// The evenly spaced held-out windows: 256 at most, and none if less than one is held out.
int64_t dataset_validation_windows(const Dataset *);
void dataset_validation_batch(Batch, const Dataset *, int64_t first_window);

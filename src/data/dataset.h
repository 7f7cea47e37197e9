// The tokens of a run, and which of them make each batch.
#pragma once

#include "src/data/token_files.h"
#include "src/settings/settings.h"

typedef struct {
    TokenStream tokens;
    TokenStream validation;        // of --val-data; without it, empty
    int64_t train_count;           // the rest of `tokens` is held out
    int64_t context, most_windows; // of a validation
    char sha256[65];               // of --data's files as they are
} Dataset;

// Rows of `context` tokens. A target is the token after its input.
typedef struct {
    int32_t *inputs, *targets;
    int64_t rows;
} Batch;

// Close it even if this fails.
bool dataset_open(Dataset *, Vocabulary *, const Settings *, Error *);
// Uniform random tokens below `vocab`, for benchmarks.
void dataset_make_random(Dataset *, int64_t vocab, int64_t context);
void dataset_close(Dataset *);
// `digest` may be NULL. The caller frees the tokens.
bool dataset_read_text(Tokens *, Vocabulary *, const Settings *, const char *path, EVP_MD_CTX *digest,
                       Error *);

// Rows `first_row` onwards of the endless sequence of all batches. A row depends on nothing but its number,
// the data order, the seed and `reordering`, which is 0 until a rewind asks for other batches.
void dataset_train_batch(Batch, const Dataset *, const Settings *, uint64_t first_row, int64_t reordering);

// order[count] = 0 to count - 1, stably sorted by their tokens, which are below `vocab`.
void sort_by_token(int32_t *order, const int32_t *tokens, int64_t count, int64_t vocab);

int64_t dataset_held_out(const Dataset *);
// The evenly spaced held-out windows; none if less than one is held out.
int64_t dataset_validation_windows(const Dataset *);
void dataset_validation_batch(Batch, const Dataset *, int64_t first_window);
// Likewise, of `windows` that are evenly spaced over the training tokens.
void dataset_spread_batch(Batch, const Dataset *, int64_t first_window, int64_t windows);

// The training tokens from their start, in windows that do not overlap. A last short one is dropped.
int64_t dataset_whole_windows(const Dataset *);
void dataset_whole_batch(Batch, const Dataset *, int64_t first_window);

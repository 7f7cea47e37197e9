// How an array with an element per parameter is split between the ranks.
//
//   whole    | bucket 0          | bucket 1          | last bucket, padded |
//            | rank 0  | rank 1  | rank 0  | rank 1  | rank 0   | rank 1   |
//   a shard  one rank's chunks, back to back; so any padding is at its end
#pragma once

#include "kernels/backend.h"

typedef struct {
    int64_t count, padded, bucket; // the last two are multiples of the ranks times COMM_BLOCK
} Sharding;

Sharding sharding_of(int64_t count);
int64_t shard_size(const Sharding *);
// The elements of this rank's shard that are not padding.
int64_t shard_real_count(const Sharding *);
// Where this rank keeps an element of the whole, or -1. With no sharding, that is where it is.
int64_t shard_place(const Sharding *, int64_t index);

typedef enum { CODING_NONE, CODING_SIGNED, CODING_UNSIGNED } Coding; // the last two are in MomentBlocks

enum { HOST_PIECE = 1 << 20 }; // floats that pass through the host at a time

// Such an array in a back end's memory. The host reads and writes it as floats.
typedef struct {
    Backend *backend; // NULL for a snapshot, which can only be read
    void *data;
    const Sharding *sharding; // NULL if every rank has the whole
    Format format;
    Coding coding;
} ParameterArray;

// Of `count` elements.
int64_t parameter_array_bytes(const ParameterArray *, int64_t count);

// With a coding, `first` is a multiple of MOMENT_BLOCK, and so is `count` unless it reaches the end.
// Elements `first` to `first + count - 1` of the whole. Each rank keeps those that are its own.
void parameter_array_write(const ParameterArray *, int64_t first, const float *values, int64_t count);
// Collective. The values arrive on the first rank.
bool parameter_array_read(const ParameterArray *, int64_t first, float *values, int64_t count, Error *);
// Collective. Copies the whole, as it is stored, into the first rank's `memory`, and points the array there.
bool parameter_array_snapshot(ParameterArray *, void *memory, int64_t count, Error *);

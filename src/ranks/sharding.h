// A shard is one rank's part of an array that has an element per parameter. The array is split like this:
//
//   whole    | bucket 0          | bucket 1          | last bucket, padded |
//            | rank 0  | rank 1  | rank 0  | rank 1  | rank 0   | rank 1   |
//   a shard  | one rank's chunks, back to back, with any padding at the end |
#pragma once

#include "kernels/backend.h"

typedef struct {
    int64_t count;          // elements of the whole array
    int64_t padded, bucket; // the padded array's and a bucket's, both multiples of ranks x COMM_BLOCK
} Sharding;

Sharding sharding_of(int64_t count);
int64_t shard_size(const Sharding *);
// Counts the elements of this rank's shard that are not padding.
int64_t shard_real_count(const Sharding *);
// Returns where this rank keeps an element of the whole array, or -1. The sharding may be NULL.
int64_t shard_place(const Sharding *, int64_t index);

// An array with a coding holds 8-bit codes in MomentBlocks, and one without holds values of its format.
typedef enum { CODING_NONE, CODING_SIGNED, CODING_UNSIGNED } Coding;

enum { HOST_PIECE = 1 << 20 };                              // floats that pass through the host at a time
enum { HOST_PIECE_BYTES = 3 * HOST_PIECE * sizeof(float) }; // Converting them takes up to two more pieces.

// This is such an array in a back end's memory. The host reads and writes it as floats.
typedef struct {
    Backend *backend; // NULL for a snapshot, which can only be read
    void *data;
    const Sharding *sharding; // NULL if every rank has the whole
    Format format;
    Coding coding;
} ParameterArray;

// Returns the size of `count` elements.
int64_t parameter_array_bytes(const ParameterArray *, int64_t count);

// Writes elements `first` to `first + count - 1` of the whole array. Each rank keeps those that are its own.
// With a coding, `first` is a multiple of MOMENT_BLOCK, and so is `count` unless it reaches the end.
void parameter_array_write(const ParameterArray *, int64_t first, const float *values, int64_t count);
// Collective. The values arrive on the first rank.
bool parameter_array_read(const ParameterArray *, int64_t first, float *values, int64_t count, Error *);
// Collective. Copies the whole, as it is stored, into the first rank's `memory`, and points the array there.
bool parameter_array_snapshot(ParameterArray *, void *memory, int64_t count, Error *);

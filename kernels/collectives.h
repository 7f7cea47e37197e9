// What the ranks of a data-parallel run do together. Every rank makes the same calls in the same order.
// MPI provides these on host memory, and NCCL on a GPU's, where they are queued like any other operation.
#pragma once

#include <stdint.h>

typedef struct Collectives Collectives;
struct Collectives {
    int rank, ranks;
    // mine[count] = the sum over the ranks of all[rank * count ...]
    void (*reduce_scatter)(Collectives *, float *mine, const float *all, int64_t count);
    // all[r * bytes ...] = rank r's `mine`
    void (*all_gather)(Collectives *, void *all, const void *mine, int64_t bytes);
    // received[r * bytes ...] = rank r's sent[rank * bytes ...]
    void (*all_to_all)(Collectives *, void *received, const void *sent, int64_t bytes);
    void (*all_max)(Collectives *, uint32_t *largest, const uint32_t *mine);
};

// The ranks of a data-parallel run communicate through these calls, which all must make in the same order.
// MPI provides them on host memory. NCCL provides them on GPU memory, queued like any other operation.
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
    // *largest = the maximum over the ranks of *mine
    void (*all_max)(Collectives *, uint32_t *largest, const uint32_t *mine);
};

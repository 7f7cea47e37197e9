// The collectives between GPUs go through NCCL.
#include <stdlib.h>

#include "kernels/cuda/gpu.h"

#ifndef AMPC_NCCL

bool gpu_connect(Backend *backend, Collectives *host, Error *error) {
    (void)backend, (void)host;
    return BAD_INPUT(error, "this program was built without NCCL, which GPUs need under mpirun; "
                            "install it and run `make` again, or pass --device cpu");
}

bool gpu_check_network(Gpu *gpu) { return gpu_healthy(gpu); }
void gpu_disconnect(Gpu *gpu) { (void)gpu; }

#else

#include <nccl.h>

typedef struct {
    Collectives base;
    Gpu *gpu;
    ncclComm_t communicator;
} Network;

static Network *as_network(Collectives *c) { return (Network *)c; }

static bool nccl_check(Gpu *gpu, ncclResult_t status, const char *what) {
    if (status == ncclSuccess) return gpu_healthy(gpu);
    char cause[256];
    snprintf(cause, sizeof cause, "%s; NCCL_DEBUG=WARN shows why", ncclGetErrorString(status));
    return gpu_fail(gpu, what, cause);
}

#define NCCL_DO(gpu, call) ((void)(gpu_healthy(gpu) && nccl_check(gpu, call, #call)))

static void reduce_scatter(Collectives *c, float *mine, const float *all, int64_t count) {
    const Network *n = as_network(c);
    NCCL_DO(n->gpu, ncclReduceScatter(all, mine, (size_t)count, ncclFloat32, ncclSum, n->communicator,
                                      n->gpu->stream));
}

static void all_gather(Collectives *c, void *all, const void *mine, int64_t bytes) {
    const Network *n = as_network(c);
    NCCL_DO(n->gpu, ncclAllGather(mine, all, (size_t)bytes, ncclUint8, n->communicator, n->gpu->stream));
}

static void all_to_all(Collectives *c, void *received, const void *sent, int64_t bytes) {
    const Network *n = as_network(c);
    NCCL_DO(n->gpu, ncclGroupStart());
    for (int peer = 0; peer < c->ranks; peer++) {
        NCCL_DO(n->gpu, ncclSend((const char *)sent + peer * bytes, (size_t)bytes, ncclUint8, peer,
                                 n->communicator, n->gpu->stream));
        NCCL_DO(n->gpu, ncclRecv((char *)received + peer * bytes, (size_t)bytes, ncclUint8, peer,
                                 n->communicator, n->gpu->stream));
    }
    NCCL_DO(n->gpu, ncclGroupEnd());
}

static void all_max(Collectives *c, uint32_t *largest, const uint32_t *mine) {
    const Network *n = as_network(c);
    NCCL_DO(n->gpu, ncclAllReduce(mine, largest, 1, ncclUint32, ncclMax, n->communicator, n->gpu->stream));
}

static int64_t free_bytes(Gpu *gpu) {
    size_t available = 0, total = 0;
    GPU_DO(gpu, cudaMemGetInfo(&available, &total));
    return (int64_t)available;
}

// NCCL allocates a collective's buffers on its first use. `all_to_all` would connect every pair of ranks,
// which few runs need, so it is not warmed up and its buffers come out of the spare memory.
static void warm_up(Network *n) {
    enum { COUNT = 1 << 16 }; // floats per rank
    Gpu *gpu = n->gpu;
    const int64_t bytes = (int64_t)(n->base.ranks + 1) * COUNT * (int64_t)sizeof(float);
    void *memory = NULL;
    if (!GPU_TRY(gpu, cudaMalloc(&memory, (size_t)bytes))) return;
    float *mine = memory, *all = mine + COUNT, first;
    GPU_DO(gpu, cudaMemsetAsync(memory, 0, (size_t)bytes, gpu->stream));
    reduce_scatter(&n->base, mine, all, COUNT);
    all_gather(&n->base, all, mine, COUNT * sizeof *mine);
    all_max(&n->base, (uint32_t *)all, (const uint32_t *)mine);
    // After a failure a collective may never finish, and freeing would wait for it.
    Error unused;
    if (gpu_download(&gpu->base, &first, all, sizeof first, &unused)) GPU_DO(gpu, cudaFree(memory));
}

bool gpu_connect(Backend *backend, Collectives *host, Error *error) {
    Gpu *gpu = as_gpu(backend);
    const int64_t free_before = free_bytes(gpu);
    Network *n = calloc(1, sizeof *n);
    ncclUniqueId mine = {0}, *ids = calloc((size_t)host->ranks, sizeof *ids);
    if (n && ids) {
        *n = (Network){.base = {.rank = host->rank,
                                .ranks = host->ranks,
                                .reduce_scatter = reduce_scatter,
                                .all_gather = all_gather,
                                .all_to_all = all_to_all,
                                .all_max = all_max},
                       .gpu = gpu};
        if (host->rank == 0) NCCL_DO(gpu, ncclGetUniqueId(&mine));
        if (gpu_healthy(gpu)) host->all_gather(host, ids, &mine, sizeof mine);
        NCCL_DO(gpu, ncclCommInitRank(&n->communicator, host->ranks, ids[0], host->rank));
    } else {
        gpu_fail(gpu, "start-up", "the host is out of memory");
    }
    free(ids);
    backend->collectives = (Collectives *)n;
    if (n && n->communicator) warm_up(n);
    backend->memory_bytes = max_i64(0, backend->memory_bytes - max_i64(0, free_before - free_bytes(gpu)));
    return gpu_report(gpu, error);
}

bool gpu_check_network(Gpu *gpu) {
    ncclResult_t state = ncclSuccess;
    NCCL_DO(gpu, ncclCommGetAsyncError(as_network(gpu->base.collectives)->communicator, &state));
    return nccl_check(gpu, state, "a collective");
}

// After a failure a collective may never finish, and only an abort ends it.
void gpu_disconnect(Gpu *gpu) {
    Network *n = as_network(gpu->base.collectives);
    if (n && n->communicator)
        nccl_check(gpu, gpu_healthy(gpu) ? ncclCommDestroy(n->communicator) : ncclCommAbort(n->communicator),
                   "clean-up");
    free(n);
    gpu->base.collectives = NULL;
}

#endif

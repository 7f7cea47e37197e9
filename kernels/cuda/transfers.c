// Data moves between the arena and the host through pinned memory.
#include <sched.h>
#include <string.h>
#include <time.h>

#include "kernels/cuda/gpu.h"

bool gpu_open_transfers(Gpu *gpu) {
    GPU_DO(gpu, cudaHostAlloc((void **)&gpu->pinned, sizeof(Pinned), cudaHostAllocDefault));
    for (int i = 0; i < STAGING_SLOTS; i++)
        GPU_DO(gpu, cudaEventCreateWithFlags(&gpu->slot_sent[i], cudaEventDisableTiming));
    for (int i = 0; i < MAILBOXES; i++)
        GPU_DO(gpu, cudaEventCreateWithFlags(&gpu->posted[i], cudaEventDisableTiming));
    return GPU_TRY(gpu, cudaEventCreateWithFlags(&gpu->handover, cudaEventDisableTiming));
}

void gpu_close_transfers(Gpu *gpu) {
    for (int i = 0; i < STAGING_SLOTS; i++)
        if (gpu->slot_sent[i]) gpu_check(gpu, cudaEventDestroy(gpu->slot_sent[i]), "cudaEventDestroy");
    for (int i = 0; i < MAILBOXES; i++)
        if (gpu->posted[i]) gpu_check(gpu, cudaEventDestroy(gpu->posted[i]), "cudaEventDestroy");
    if (gpu->handover) gpu_check(gpu, cudaEventDestroy(gpu->handover), "cudaEventDestroy");
    if (gpu->pinned) gpu_check(gpu, cudaFreeHost(gpu->pinned), "cudaFreeHost");
}

// A collective never ends if a peer has gone. So with several ranks the host polls, and in the end gives up.
static bool wait_for(Gpu *gpu, cudaEvent_t event) {
    enum { PATIENCE_SECONDS = 600 };
    if (!gpu->base.collectives) return GPU_TRY(gpu, cudaEventSynchronize(event));
    for (const time_t start = time(NULL); gpu_check_network(gpu); sched_yield()) {
        const cudaError_t status = cudaEventQuery(event);
        if (status != cudaErrorNotReady) return gpu_check(gpu, status, "cudaEventQuery");
        if (time(NULL) - start > PATIENCE_SECONDS)
            return gpu_fail(gpu, "a collective", "no progress in ten minutes");
    }
    return false;
}

// An upload goes through a ring of pinned slots, so the host waits only when it is a whole ring ahead.
void gpu_upload(Backend *backend, void *to, const void *host, int64_t bytes) {
    Gpu *gpu = as_gpu(backend);
    for (int64_t at = 0; at < bytes; at += STAGING_BYTES) {
        const size_t size = (size_t)min_i64(STAGING_BYTES, bytes - at);
        char *slot = gpu->pinned->slots[gpu->next_slot];
        cudaEvent_t sent = gpu->slot_sent[gpu->next_slot];
        gpu->next_slot = (gpu->next_slot + 1) % STAGING_SLOTS;
        if (!wait_for(gpu, sent)) return;
        memcpy(slot, (const char *)host + at, size);
        GPU_DO(gpu, cudaMemcpyAsync((char *)to + at, slot, size, cudaMemcpyHostToDevice, gpu->stream));
        GPU_DO(gpu, cudaEventRecord(sent, gpu->stream));
    }
}

static size_t piece_size(int64_t piece, int64_t bytes) {
    return (size_t)min_i64(STAGING_BYTES, bytes - piece * STAGING_BYTES);
}

// A download uses the pinned slots too: a copy to pageable memory would block, even behind a collective that
// never ends. The GPU fills the later slots while the host empties the first.
bool gpu_download(Backend *backend, void *host, const void *from, int64_t bytes, Error *error) {
    Gpu *gpu = as_gpu(backend);
    const int64_t pieces = ceil_div(bytes, STAGING_BYTES);
    for (int64_t piece = 0, asked = 0; piece < pieces; piece++) {
        for (; asked < min_i64(pieces, piece + STAGING_SLOTS); asked++) {
            GPU_DO(gpu, cudaMemcpyAsync(gpu->pinned->slots[asked % STAGING_SLOTS],
                                        (const char *)from + asked * STAGING_BYTES, piece_size(asked, bytes),
                                        cudaMemcpyDeviceToHost, gpu->stream));
            GPU_DO(gpu, cudaEventRecord(gpu->slot_sent[asked % STAGING_SLOTS], gpu->stream));
        }
        if (!wait_for(gpu, gpu->slot_sent[piece % STAGING_SLOTS])) break;
        memcpy((char *)host + piece * STAGING_BYTES, gpu->pinned->slots[piece % STAGING_SLOTS],
               piece_size(piece, bytes));
    }
    return gpu_report(gpu, error);
}

bool gpu_synchronize(Backend *backend, Error *error) {
    Gpu *gpu = as_gpu(backend);
    if (GPU_TRY(gpu, cudaEventRecord(gpu->handover, gpu->stream))) wait_for(gpu, gpu->handover);
    return gpu_report(gpu, error);
}

void gpu_post(Backend *backend, int mailbox, const StepRecord *from) {
    Gpu *gpu = as_gpu(backend);
    GPU_DO(gpu, cudaMemcpyAsync(&gpu->pinned->mailboxes[mailbox], from, sizeof *from, cudaMemcpyDeviceToHost,
                                gpu->stream));
    GPU_DO(gpu, cudaEventRecord(gpu->posted[mailbox], gpu->stream));
}

bool gpu_collect(Backend *backend, int mailbox, StepRecord *host, Error *error) {
    Gpu *gpu = as_gpu(backend);
    if (wait_for(gpu, gpu->posted[mailbox])) *host = gpu->pinned->mailboxes[mailbox];
    return gpu_report(gpu, error);
}

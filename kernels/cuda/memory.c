// The arena, and the traffic between it and the host.
#include <inttypes.h>
#include <sched.h>
#include <time.h>

#include "kernels/cuda/matmul.h"

// Any matmul's second operand fits in one such matrix. Its first operand and its product go in slices.
static int64_t matrix_floats(const Extents *e) {
    const int64_t activation = round_up(e->rows, NATIVE_TILE) * round_up(e->widest_layer, NATIVE_TILE);
    return max_i64(activation, round_up(max_i64(e->widest_layer, e->vocab), NATIVE_TILE) *
                                   round_up(e->width, NATIVE_TILE));
}

static int64_t partials_bytes(const Extents *e) {
    const int64_t strips = 2 * MAX_STRIPS * padded_depth(max_i64(e->widest_layer, e->vocab)) * 4;
    const int64_t per_row = e->rows * max_i64(e->heads, 2) * 4;
    return round_up(max_i64(max_i64(strips, per_row), MAX_PARTIALS * sizeof(GradientStats)), ARENA_ALIGNMENT);
}

int64_t gpu_scratch_bytes(const Backend *backend, const Extents *e) {
    (void)backend;
    if ((double)e->rows * (double)e->widest_layer > 0x1p56) return INT64_MAX;
    return 3 * matrix_floats(e) * (int64_t)sizeof(float) + partials_bytes(e) + BLAS_WORKSPACE_BYTES;
}

bool gpu_reserve(Backend *backend, void **arena, int64_t bytes, const Extents *extents, Error *error) {
    Gpu *gpu = as_gpu(backend);
    if (!gpu_report(gpu, error)) return false;
    bytes = round_up(bytes, ARENA_ALIGNMENT);
    const int64_t total = bytes + gpu_scratch_bytes(backend, extents);
    const cudaError_t status = cudaMalloc(arena, (size_t)total);
    if (status == cudaErrorMemoryAllocation) {
        cudaGetLastError(); // or the next launch would report it
        return FAIL(error, STATUS_SYSTEM,
                    "the GPU is out of memory: the run needs %" PRId64
                    " bytes (%.1f GiB); raise --grad-accum, or lower --batch",
                    total, (double)total / 0x1p30);
    }
    if (!gpu_check(gpu, status, "cudaMalloc")) return gpu_report(gpu, error);
    gpu->arena = *arena;
    Scratch *s = &gpu->scratch;
    s->matrix_floats = matrix_floats(extents);
    s->product = (float *)((char *)gpu->arena + bytes);
    s->staged_a = s->product + s->matrix_floats;
    s->staged_b = s->staged_a + s->matrix_floats;
    s->partials = s->staged_b + s->matrix_floats;
    s->blas_workspace = (char *)s->partials + partials_bytes(extents);
    gpu_zero(backend, gpu->arena, bytes);
    return gpu_report(gpu, error);
}

void gpu_free_arena(Gpu *gpu) {
    if (gpu->arena) gpu_check(gpu, cudaFree(gpu->arena), "cudaFree");
    gpu->arena = NULL;
}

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

// A collective whose peer has gone never ends, so among ranks the host polls, and in the end gives up.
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

// Through a ring of pinned slots, so that the host waits only when it is a whole ring ahead.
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

// Through a slot too: a copy to pageable memory would wait by itself, even for a collective that never ends.
bool gpu_download(Backend *backend, void *host, const void *from, int64_t bytes, Error *error) {
    Gpu *gpu = as_gpu(backend);
    char *slot = gpu->pinned->slots[gpu->next_slot];
    for (int64_t at = 0; at < bytes; at += STAGING_BYTES) {
        const size_t size = (size_t)min_i64(STAGING_BYTES, bytes - at);
        GPU_DO(gpu,
               cudaMemcpyAsync(slot, (const char *)from + at, size, cudaMemcpyDeviceToHost, gpu->stream));
        GPU_DO(gpu, cudaEventRecord(gpu->handover, gpu->stream));
        if (wait_for(gpu, gpu->handover)) memcpy((char *)host + at, slot, size);
    }
    return gpu_report(gpu, error);
}

void gpu_zero(Backend *backend, void *memory, int64_t bytes) {
    Gpu *gpu = as_gpu(backend);
    GPU_DO(gpu, cudaMemsetAsync(memory, 0, (size_t)bytes, gpu->stream));
}

void gpu_copy(Backend *backend, void *to, const void *from, int64_t bytes) {
    Gpu *gpu = as_gpu(backend);
    GPU_DO(gpu, cudaMemcpyAsync(to, from, (size_t)bytes, cudaMemcpyDeviceToDevice, gpu->stream));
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

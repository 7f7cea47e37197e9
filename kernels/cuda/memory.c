// This file allocates the arena, and the scratch memory behind it.
#include <inttypes.h>

#include "kernels/cuda/matmul.h"

// Any matmul's second operand fits in one scratch matrix. Its first operand and its product go in slices.
static int64_t matrix_floats(const Extents *e) {
    const int64_t activation = round_up(e->rows, NATIVE_TILE) * round_up(e->widest_layer, NATIVE_TILE);
    return max_i64(activation, round_up(max_i64(e->widest_layer, e->vocab), NATIVE_TILE) *
                                   round_up(e->width, NATIVE_TILE));
}

static int64_t partials_bytes(const Extents *e) {
    const int64_t per_row = e->rows * e->heads * (int64_t)sizeof(float);
    return round_up(max_i64(per_row, MAX_PARTIALS * sizeof(GradientStats)), ARENA_ALIGNMENT);
}

// This is enough for the column sums' strips of any one kernel, and for those of a whole small model.
static int64_t strip_floats(const Extents *e) {
    const int64_t one_strip = max_i64(e->widest_layer, e->vocab);
    return round_up(12 * MAX_STRIPS * max_i64(e->width, 128) + 2 * one_strip, ARENA_ALIGNMENT);
}

static int64_t stream_scratch_bytes(const Extents *e) {
    return 3 * matrix_floats(e) * (int64_t)sizeof(float) + partials_bytes(e) + BLAS_WORKSPACE_BYTES;
}

int64_t gpu_scratch_bytes(const Backend *backend, const Extents *e) {
    (void)backend;
    if ((double)e->rows * (double)e->widest_layer > 0x1p56) return INT64_MAX;
    return ARENA_ALIGNMENT + strip_floats(e) * (int64_t)sizeof(float) +
           (e->side_stream_matmuls ? 2 : 1) * stream_scratch_bytes(e);
}

static Scratch scratch_at(char *start, const Extents *e) {
    Scratch s = {.product = (float *)start, .matrix_floats = matrix_floats(e)};
    s.staged_a = s.product + s.matrix_floats;
    s.staged_b = s.staged_a + s.matrix_floats;
    s.partials = s.staged_b + s.matrix_floats;
    s.blas_workspace = (char *)s.partials + partials_bytes(e);
    return s;
}

bool gpu_reserve(Backend *backend, void **arena, int64_t bytes, const Extents *extents, Error *error) {
    Gpu *gpu = as_gpu(backend);
    if (!gpu_report(gpu, error)) return false;
    bytes = round_up(bytes, ARENA_ALIGNMENT);
    const int64_t total = bytes + gpu_scratch_bytes(backend, extents);
    const cudaError_t status = cudaMalloc(arena, (size_t)total);
    if (status == cudaErrorMemoryAllocation) {
        cudaGetLastError(); // this clears the error, which the next launch would otherwise report
        return FAIL(error, STATUS_SYSTEM,
                    "the GPU is out of memory: the run needs %" PRId64
                    " bytes (%.1f GiB); raise --grad-accum, or lower --batch",
                    total, (double)total / 0x1p30);
    }
    if (!gpu_check(gpu, status, "cudaMalloc")) return gpu_report(gpu, error);
    gpu->arena = *arena;
    gpu->arrivals = (uint32_t *)((char *)gpu->arena + bytes);
    gpu->strips = (float *)((char *)gpu->arrivals + ARENA_ALIGNMENT);
    gpu->strip_floats = strip_floats(extents);
    gpu->pending_sums = (PendingSums){0};
    char *scratch = (char *)(gpu->strips + gpu->strip_floats);
    gpu->scratch = scratch_at(scratch, extents);
    gpu->other_scratch = extents->side_stream_matmuls
                             ? scratch_at(scratch + stream_scratch_bytes(extents), extents)
                             : (Scratch){0};
    gpu_zero(backend, gpu->arena, bytes + ARENA_ALIGNMENT);
    return gpu_report(gpu, error);
}

void gpu_free_arena(Gpu *gpu) {
    if (gpu->arena) gpu_check(gpu, cudaFree(gpu->arena), "cudaFree");
    gpu->arena = NULL;
}

void gpu_zero(Backend *backend, void *memory, int64_t bytes) {
    Gpu *gpu = as_gpu(backend);
    GPU_DO(gpu, cudaMemsetAsync(memory, 0, (size_t)bytes, gpu->stream));
    gpu_observe(gpu, (Launch){.work = {.name = "memset", .bytes = bytes}});
}

void gpu_copy(Backend *backend, void *to, const void *from, int64_t bytes) {
    Gpu *gpu = as_gpu(backend);
    GPU_DO(gpu, cudaMemcpyAsync(to, from, (size_t)bytes, cudaMemcpyDeviceToDevice, gpu->stream));
    gpu_observe(gpu, (Launch){.work = {.name = "copy", .bytes = 2 * bytes}});
}

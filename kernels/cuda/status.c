// The CUDA back end keeps its first failure until the host next waits.
#include "kernels/cuda/gpu.h"

bool gpu_fail(Gpu *gpu, const char *what, const char *cause) {
    if (gpu_healthy(gpu))
        error_set(&gpu->failure, STATUS_SYSTEM, "the GPU failed at %.*s: %s", (int)strcspn(what, "("), what,
                  cause);
    return false;
}

bool gpu_check(Gpu *gpu, cudaError_t status, const char *what) {
    return status == cudaSuccess ? gpu_healthy(gpu) : gpu_fail(gpu, what, cudaGetErrorString(status));
}

bool gpu_report(const Gpu *gpu, Error *error) {
    if (!gpu_healthy(gpu)) *error = gpu->failure;
    return gpu_healthy(gpu);
}

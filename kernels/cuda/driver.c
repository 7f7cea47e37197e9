#include "kernels/cuda/driver.h"

#include <cuda_runtime_api.h>

bool cuda_driver_present(void) {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess && version > 0;
}

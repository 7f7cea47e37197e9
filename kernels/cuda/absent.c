// This file takes the place of the CUDA back end in a build without CUDA.
#include <unistd.h>

#include "kernels/backend.h"

// NVIDIA's kernel module makes this file while it is loaded.
bool cuda_driver_present(void) { return access("/proc/driver/nvidia/version", F_OK) == 0; }

bool cuda_backend_open(Backend **backend, int index, Error *error) {
    (void)backend, (void)index;
    return BAD_INPUT(error, "no usable GPU: this program was built without CUDA; `make CUDA=1` needs nvcc");
}

// This file takes the place of the CUDA back end in a build without CUDA.
#include "kernels/backend.h"

bool cuda_driver_present(void) { return false; }

bool cuda_backend_open(Backend **backend, int index, Error *error) {
    (void)backend, (void)index;
    return BAD_INPUT(error, "--device cuda: this program was built without CUDA; `make CUDA=1` needs nvcc");
}

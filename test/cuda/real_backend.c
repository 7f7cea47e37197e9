// The tests run on the CUDA back end on this machine's GPU. They fail if there is none.
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "test/kernels/rig.h"

bool test_backend_open(int index, Backend **opened, const char **name) {
    if (index > 0) return false;
    *name = "cuda";
    cudaGetLastError(); // this clears the error of an earlier back end
    Error error;
    if (cuda_backend_open(opened, 0, &error)) return true;
    puts(error.message);
    exit(1);
}

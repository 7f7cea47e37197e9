// The CUDA back end on this machine's GPU. Without one, the test fails.
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "test/kernels/rig.h"

bool test_backend_open(int index, Backend **opened, const char **name) {
    if (index > 0) return false;
    *name = "cuda";
    cudaGetLastError(); // forgets what an earlier back end failed with
    Error error;
    if (cuda_backend_open(opened, 0, &error)) return true;
    puts(error.message);
    exit(1);
}

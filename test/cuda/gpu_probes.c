// The rig asks a real and a simulated GPU these questions in the same way.
#include "kernels/cuda/tile_height.h"
#include "test/kernels/rig.h"

int64_t test_backend_large_tensor(void) { return tall_tiles_from(as_gpu(backend)); }

bool test_backend_is_idle(void) { return cudaStreamQuery(as_gpu(backend)->stream) == cudaSuccess; }

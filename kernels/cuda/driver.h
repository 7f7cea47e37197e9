// Whether this machine has a GPU to ask for.
#pragma once

#include <stdbool.h>

// False in a build without CUDA.
bool cuda_driver_present(void);

// An element-wise kernel takes short tiles of rows, unless its tensor can fill the GPU with tall ones.
#pragma once

#include "kernels/cuda/gpu.h"

enum { ELEMENTWISE_BLOCKS = 3 }; // blocks per multiprocessor
enum { SHORT_TILE_ROWS = 32, TALL_TILE_ROWS = 64, ELEMENTWISE_TILE_COLS = 256 };

// A tensor of so many elements has four tall tiles for each block that the GPU runs at once.
static inline int64_t tall_tiles_from(const Gpu *gpu) {
    return 4 * (int64_t)gpu->multiprocessors * ELEMENTWISE_BLOCKS * TALL_TILE_ROWS * ELEMENTWISE_TILE_COLS;
}

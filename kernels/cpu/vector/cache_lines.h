// These helpers read the lines of a KV cache.
#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/convert.h"
#include "kernels/cpu/vector/rows.h"

// Calls `function(format, integers, ...)`, with the first two as constants.
#define WITH_CACHE(cache, function, ...)                                                                     \
    if ((cache)->integers) {                                                                                 \
        function(FORMAT_E4M3, true, __VA_ARGS__);                                                            \
    } else {                                                                                                 \
        WITH_FORMAT((cache)->format, function, false, __VA_ARGS__)                                           \
    }

// Loads n <= LANES elements from element `at` on, without their line's scale.
INLINE vfloat vload_cached(const Format f, const bool integers, const KvCache *cache, int64_t at, int64_t n) {
    const char *from = (const char *)cache->codes + at * format_bytes(f);
    return integers ? vload_int8(from, n) : vload_as(f, from, n);
}

// Fills each row of `to` with the values of a line, from line `first` on.
INLINE void widen_lines(const Format f, const bool integers, Block to, const KvCache *cache, int64_t first) {
    for (int64_t r = 0; r < to.rows; r++) {
        const float scale = cache->scales ? cache->scales[first + r] : 1;
        EACH_VECTOR(c, n, to.cols,
                    vstore_first(block_row(to, r) + c,
                                 vload_cached(f, integers, cache, (first + r) * to.cols + c, n) * scale, n));
    }
}

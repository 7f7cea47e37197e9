// Counter-based random numbers: a draw is a function of (seed, stream, index), whatever the order of drawing.
#pragma once

#include "kernels/numerics/scalar.h"

// Parameter i draws from stream STREAM_PARAMETERS + i.
enum { STREAM_DATA_ORDER, STREAM_PARAMETERS, STREAM_ROUNDING = 1 << 30, STREAM_SAMPLING };

// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
NUMERIC uint64_t random_mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return x ^ x >> 31;
}

NUMERIC uint64_t random_bits(uint64_t key, uint64_t index) {
    return random_mix(key + (index + 1) * 0x9E3779B97F4A7C15u);
}

// The key of one of a seed's independent streams.
NUMERIC uint64_t random_key(uint64_t seed, uint64_t stream) {
    return random_bits(random_bits(seed, 0), stream);
}

// 32 bits in 32-bit arithmetic, which vectors have: Wellons's lowbias32 hash, with a half of the key in each
// round.
#define RANDOM_WORD_MIX(x, key)                                                                              \
    ((x) += (uint32_t)(key), (x) = ((x) ^ (x) >> 16) * 0x7FEB352Du ^ (uint32_t)((key) >> 32),                \
     (x) = ((x) ^ (x) >> 15) * 0x846CA68Bu, (x) ^= (x) >> 16)

NUMERIC uint32_t random_word(uint64_t key, uint32_t index) {
    RANDOM_WORD_MIX(index, key);
    return index;
}

// In (0, 1).
NUMERIC double random_uniform(uint64_t key, uint64_t index) {
    return ((double)(random_bits(key, index) >> 12) + 0.5) * 0x1p-52;
}

// N(0, 1), by the Box-Muller transform.
NUMERIC double random_normal(uint64_t key, uint64_t index) {
    return sqrt(-2 * log(random_uniform(key, 2 * index))) * cos(2 * PI * random_uniform(key, 2 * index + 1));
}

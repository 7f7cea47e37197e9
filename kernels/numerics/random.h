// These random numbers are counter-based: a draw depends on (seed, stream, index), never on earlier draws.
#pragma once

#include "kernels/numerics/scalar.h"

// Parameter i draws from stream STREAM_PARAMETERS + i.
enum { STREAM_DATA_ORDER, STREAM_PARAMETERS, STREAM_ROUNDING = 1 << 30, STREAM_SAMPLING };

// This is the output function of SplitMix64 (Steele, Lea and Flood, 2014).
NUMERIC uint64_t random_mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return x ^ x >> 31;
}

NUMERIC uint64_t random_bits(uint64_t key, uint64_t index) {
    return random_mix(key + (index + 1) * 0x9E3779B97F4A7C15u);
}

// Returns the key of one of a seed's independent streams.
NUMERIC uint64_t random_key(uint64_t seed, uint64_t stream) {
    return random_bits(random_bits(seed, 0), stream);
}

// This hash gives 32 random bits with only 32-bit arithmetic, which SIMD vectors have.
// It is Wellons's lowbias32, with one half of the key mixed into each round.
#define RANDOM_WORD_MIX(x, key)                                                                              \
    ((x) += (uint32_t)(key), (x) = ((x) ^ (x) >> 16) * 0x7FEB352Du ^ (uint32_t)((key) >> 32),                \
     (x) = ((x) ^ (x) >> 15) * 0x846CA68Bu, (x) ^= (x) >> 16)

NUMERIC uint32_t random_word(uint64_t key, uint32_t index) {
    RANDOM_WORD_MIX(index, key);
    return index;
}

// Draws uniformly from the open interval (0, 1).
NUMERIC double random_uniform(uint64_t key, uint64_t index) {
    return ((double)(random_bits(key, index) >> 12) + 0.5) * 0x1p-52;
}

// Draws from N(0, 1), by the Box-Muller transform.
NUMERIC double random_normal(uint64_t key, uint64_t index) {
    return sqrt(-2 * log(random_uniform(key, 2 * index))) * cos(2 * PI * random_uniform(key, 2 * index + 1));
}

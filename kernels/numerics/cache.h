// The KV cache holds the keys and values of the tokens that a layer has already seen.
#pragma once

#include "kernels/numerics/format.h"

// A line is the key or the value of one head for one token. In 8 bits, each line has its own scale.
typedef struct {
    void *codes;   // [2, G, capacity, head size]: the keys, and then the values
    float *scales; // [2, G, capacity]; NULL unless the codes are 8-bit
    int64_t capacity;
    Format format; // fp32, fp16, bf16 or E4M3
    bool integers; // whether the bytes are INT8, in which case `format` is E4M3
} KvCache;

enum { INT8_LARGEST = 127 };

// `section` is 0 for the keys and 1 for the values.
NUMERIC int64_t cache_line(const KvCache *c, int64_t heads, int section, int64_t head, int64_t position) {
    return (section * heads + head) * c->capacity + position;
}

// A line with an infinity or a NaN gets a non-finite scale, so that the fault still shows.
NUMERIC float cache_scale(const KvCache *c, uint32_t amax_bits) {
    return float_from_bits(amax_bits) / (c->integers ? (float)INT8_LARGEST : format_largest(FORMAT_E4M3));
}

NUMERIC void cache_store(const KvCache *c, int64_t index, float value, float scale) {
    const float code = !c->scales ? value : scale > 0 ? value / scale : 0;
    if (c->format == FORMAT_FP32)
        ((float *)c->codes)[index] = code;
    else if (c->integers)
        ((int8_t *)c->codes)[index] = (int8_t)fmaxf(-INT8_LARGEST, fminf(INT8_LARGEST, rintf(code)));
    else
        format_store_code(c->format, c->codes, index, format_encode(c->format, code, c->scales != NULL));
}

// Returns one element, not yet multiplied by its line's scale.
NUMERIC float cache_load(const KvCache *c, int64_t index) {
    return c->integers ? (float)((const int8_t *)c->codes)[index] : format_load(c->format, c->codes, index);
}

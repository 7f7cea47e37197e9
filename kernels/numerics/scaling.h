// Delayed per-tensor scaling (Micikevicius et al., "FP8 Formats for Deep Learning", arXiv 2209.05433).
#pragma once

#include "kernels/numerics/format.h"

enum { AMAX_HISTORY = 1024 };

typedef struct {
    alignas(16) float inverse_scale; // 1 / the scale of the latest cast; cuBLASLt wants it 16-byte aligned
    float scale;                     // from the history; 0 until that has held a positive amax
    float ceiling;                   // what the scale maps the amax onto
    int32_t length;     // of the history, at most AMAX_HISTORY. With 0, each cast measures its own tensor
    int32_t next;       // the slot of `history` that the next step takes
    uint32_t largest;   // of `history`
    uint32_t peer_amax; // for a cast that measures, the largest amax of all ranks' tensors
    uint32_t history[AMAX_HISTORY]; // amaxes, as bits
} DelayedScale;

// The scale that maps `amax` onto `ceiling`, or `fallback` for an amax of 0.
// It is clamped so that it and its inverse are both normal numbers.
NUMERIC float scale_for_amax(float ceiling, float amax, float fallback) {
    if (amax == 0) return fallback;
    return fminf(fmaxf(ceiling / amax, 0x1p-126f), 0x1p126f);
}

// Until this holds, a cast measures its own tensor first.
NUMERIC bool delayed_scale_ready(const DelayedScale *s) { return s->scale != 0; }

NUMERIC float delayed_scale_choose(const DelayedScale *s, uint32_t own_amax_bits) {
    if (delayed_scale_ready(s)) return s->scale;
    return scale_for_amax(s->ceiling,
                          float_from_bits(own_amax_bits > s->peer_amax ? own_amax_bits : s->peer_amax), 1);
}

NUMERIC void delayed_scale_record(DelayedScale *s, uint32_t amax_bits) {
    if (s->length == 0) return;
    const bool largest_leaves = s->history[s->next] == s->largest;
    s->history[s->next] = amax_bits;
    s->next = (s->next + 1) % s->length;
    uint32_t largest = amax_bits;
    if (largest < s->largest && !largest_leaves) largest = s->largest;
    if (largest < s->largest) // the scan is rare, which matters where one GPU thread does it
        for (int i = 0; i < s->length; i++) largest = s->history[i] > largest ? s->history[i] : largest;
    s->largest = largest;
    s->scale = scale_for_amax(s->ceiling, float_from_bits(largest), s->scale);
}

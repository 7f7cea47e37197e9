// Delayed scaling takes a tensor's scale from its amaxes (largest magnitudes) in earlier steps.
// It follows Micikevicius et al., "FP8 Formats for Deep Learning" (arXiv 2209.05433).
#pragma once

#include "kernels/numerics/format.h"

enum { AMAX_HISTORY = 1024, MOST_MARGIN = 16 };

typedef struct {
    alignas(16) float inverse_scale; // 1 / the scale of the latest cast; cuBLASLt wants it 16-byte aligned
    float scale;                     // the scale that the history gives; 0 until it has held a positive amax
    float ceiling;                   // the value onto which the scale maps the amax
    int32_t length;                  // the history's length, at most AMAX_HISTORY; 0 for current scaling
    int32_t next;                    // the slot of `history` that the next step takes
    uint32_t largest;                // the largest amax in `history`, as bits
    uint32_t peer_amax; // the largest amax of all ranks' tensors, for a cast that measures its own
    uint32_t history[AMAX_HISTORY]; // the amaxes of earlier steps, as bits
} DelayedScale;

// Returns the scale that maps `amax` onto `ceiling`, or `fallback` for an amax of 0.
// The scale is clamped so that both it and its inverse are normal numbers.
NUMERIC float scale_for_amax(float ceiling, float amax, float fallback) {
    if (amax == 0) return fallback;
    return fminf(fmaxf(ceiling / amax, 0x1p-126f), 0x1p126f);
}

// Until its scale is ready, a cast first measures the amax of its own tensor.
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

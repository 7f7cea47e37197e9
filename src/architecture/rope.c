#include "src/architecture/rope.h"

// Llama 3 slows the frequencies that turn less than `low_factor` times in its original context, leaves those
// that turn more than `high_factor` times, and blends the two in between.
static float scaled(float frequency, const RopeConfig *r) {
    const float slowed = frequency / (float)r->factor;
    if (r->scaling != ROPE_LLAMA3) return r->scaling == ROPE_LINEAR ? slowed : frequency;
    const double turns = (double)r->original_context * frequency / (2 * M_PI);
    const double kept = fmin(1, fmax(0, (turns - r->low_factor) / (r->high_factor - r->low_factor)));
    return (float)((1 - kept) * slowed + kept * frequency);
}

void rope_angles(float *angles, const ModelConfig *c, int64_t positions) {
    const int64_t pairs = c->head_size / 2;
    for (int64_t i = 0; i < pairs; i++) {
        const float frequency = scaled(1 / (float)pow(c->rope.theta, (float)i / (float)pairs), &c->rope);
        for (int64_t t = 0; t < positions; t++) angles[t * pairs + i] = (float)t * frequency;
    }
}

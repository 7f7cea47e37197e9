#include "src/infer/sampler.h"

#include <stdlib.h>

enum { PROMPT_ROWS = 96 }; // of a pass: enough to pay for packing the weights

bool sampler_open(Sampler *s, const Experiment *e, const Settings *settings, const Recipe *recipe,
                  int64_t total, Error *error) {
    const int64_t capacity = min_i64(total, e->config.context);
    *s = (Sampler){.settings = settings,
                   .window = allocate((size_t)capacity + 1, sizeof *s->window),
                   .logits = allocate((size_t)e->config.vocab, sizeof *s->logits),
                   .choices = e->vocabulary.size ? e->vocabulary.size : e->config.vocab};
    return predictor_open(&s->predictor, e, settings, recipe,
                          (PredictorShape){min_i64(PROMPT_ROWS, capacity), 1, capacity}, error);
}

void sampler_close(Sampler *s) {
    predictor_close(&s->predictor);
    free(s->window);
    free(s->logits);
}

void sampler_start(Sampler *s, const uint16_t *prompt, int64_t count) {
    s->length = min_i64(count, s->predictor.model.options.cache.capacity);
    s->cached = 0;
    for (int64_t i = 0; i < s->length; i++) s->window[i] = prompt[count - s->length + i];
}

// Floats as integers in the same order.
static int32_t rank_of(float value) {
    return float_bits(value) >> 31 ? -(int32_t)magnitude_bits(value) : (int32_t)float_bits(value);
}

// The rank of the k-th largest, by bisection: a few vectorized passes, where a sort would cost more than the
// model.
static int32_t kth_rank(const float *values, int64_t count, int64_t k) {
    int64_t low = -INT32_MAX, high = INT32_MAX;
    while (low < high) {
        const int32_t middle = (int32_t)(low + (high - low + 1) / 2);
        int32_t reaching = 0;
        for (int64_t i = 0; i < count; i++) reaching += rank_of(values[i]) >= middle;
        if (reaching == k) return middle;
        if (reaching > k)
            low = middle;
        else
            high = (int64_t)middle - 1;
    }
    return (int32_t)low;
}

int32_t choose_token(float *logits, int64_t count, double temperature, int64_t top_k, double uniform) {
    int32_t best = 0;
    float largest = logits[0];
    for (int32_t i = 1; i < count; i++)
        if (logits[i] > largest) largest = logits[best = i];
    if (temperature == 0) return best;
    const int32_t lowest = top_k > 0 && top_k < count ? kth_rank(logits, count, top_k) : -INT32_MAX;
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += logits[i] =
            rank_of(logits[i]) >= lowest ? expf((float)((logits[i] - largest) / temperature)) : 0;
    double left = uniform * total;
    for (int32_t i = 0; i < count; i++)
        if ((left -= logits[i]) < 0) return i;
    return best;
}

// Positions are absolute, so a window that moves has to be read again. It moves by half, to do that seldom.
static void make_room(Sampler *s) {
    const int64_t capacity = s->predictor.model.options.cache.capacity, kept = ceil_div(capacity, 2);
    if (s->length <= capacity) return;
    memmove(s->window, s->window + s->length - kept, (size_t)kept * sizeof *s->window);
    s->length = kept;
    s->cached = 0;
}

bool sampler_next(int32_t *token, Sampler *s, Error *error) {
    make_room(s);
    Pass pass;
    do {
        const int64_t rows = min_i64(s->predictor.model.max_rows, s->length - s->cached);
        pass = predictor_pass(&s->predictor, s->window + s->cached, rows, s->cached);
        model_forward(&pass);
        s->cached += rows;
    } while (s->cached < s->length);
    if (!predictor_logits(s->logits, &pass, pass.rows - 1, 1, error)) return false;
    int32_t nonfinite = 0;
    for (int64_t i = 0; i < s->choices; i++) nonfinite += magnitude_bits(s->logits[i]) >= F32_INFINITY;
    if (nonfinite)
        return FAIL(error, STATUS_SAFEGUARD, "the logits are not finite: the forward pass overflows in %s",
                    pass.model->recipe->name);
    const double uniform =
        random_uniform(random_key((uint64_t)s->settings->seed, STREAM_SAMPLING), s->draws++);
    *token = s->window[s->length++] =
        choose_token(s->logits, s->choices, s->settings->temperature, s->settings->top_k, uniform);
    return true;
}

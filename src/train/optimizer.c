#include "src/train/optimizer.h"

#include <stdlib.h>

#include "src/ranks/ranks.h"

enum { FIRST_MOMENT, SECOND_MOMENT, KAHAN_COMPENSATION }; // These index the state.

// A change below this share of the learning rate belongs to a weight whose gradient has died away.
#define SMALLEST_WANTED 1e-3f

static const OptimizerKind *kind_of(const Optimizer *o) { return &o->model->recipe->optimizer; }

static void add_state(Optimizer *o, Arena *arena, OptimizerState state) {
    state.values.backend = o->backend;
    state.values.sharding = o->master.sharding;
    state.values.data = arena_take(arena, parameter_array_bytes(&state.values, o->count), 1);
    o->state[o->state_count++] = state;
}

void optimizer_plan(Optimizer *o, Arena *arena, const OptimizerOptions *options, const Model *model,
                    Backend *backend, const Sharding *sharding) {
    const OptimizerKind *kind = &model->recipe->optimizer;
    *o = (Optimizer){.options = options,
                     .model = model,
                     .backend = backend,
                     .count = sharding ? shard_size(sharding) : model->parameter_count,
                     .master = {.backend = backend, .sharding = sharding, .format = kind->weights}};
    o->master.data =
        sharding ? arena_take(arena, parameter_array_bytes(&o->master, o->count), 1) : model->weights.data;

    const ParameterArray m = {.format = kind->moments,
                              .coding = kind->coded_moments ? CODING_SIGNED : CODING_NONE};
    const ParameterArray v = {.format = kind->moments,
                              .coding = kind->coded_moments ? CODING_UNSIGNED : CODING_NONE};
    add_state(o, arena, (OptimizerState){.name = "adam_m", .values = m});
    add_state(o, arena, (OptimizerState){.name = "adam_v", .values = v});
    if (kind->rounding == UPDATE_KAHAN)
        add_state(o, arena,
                  (OptimizerState){.name = "kahan", .values.format = kind->weights, .extends_weights = true});
    const int64_t mask_bytes = ceil_div(o->count, 8) + 1;
    if (options->decay == DECAY_MATRICES) o->no_decay_mask = ARENA_ARRAY(arena, uint8_t, mask_bytes);
    if (options->algorithm != OPTIMIZER_MUON) return;
    o->muon_mask = ARENA_ARRAY(arena, uint8_t, mask_bytes);
    o->muon = muon_plan(arena, &model->config, model->recipe->newton_schulz);
}

static bool is_vector(const Parameter *p) { return p->rank == 1; }

static void fill_mask(const Optimizer *o, uint8_t *on_device, bool (*has)(const Parameter *)) {
    if (!on_device) return;
    const int64_t bytes = ceil_div(o->count, 8);
    uint8_t *mask = allocate((size_t)bytes, 1);
    for (Parameter p = {0}; parameter_next(&p, &o->model->config);) {
        for (int64_t i = 0, count = has(&p) ? parameter_size(&p) : 0; i < count; i++) {
            const int64_t at = shard_place(o->master.sharding, p.offset + i);
            if (at >= 0) mask[at / 8] |= (uint8_t)(1 << at % 8);
        }
    }
    o->backend->upload(o->backend, on_device, mask, bytes);
    free(mask);
}

void optimizer_begin(const Optimizer *o) {
    fill_mask(o, o->no_decay_mask, is_vector);
    fill_mask(o, o->muon_mask, is_layer_matrix);
}

bool optimizer_can_write_copies(const Optimizer *o) {
    return !o->master.sharding && optimizer_is_plain(kind_of(o)) && o->options->algorithm == OPTIMIZER_ADAMW;
}

// Whole copies must round alike on all ranks, and shards independently.
static uint64_t rounding_key(const Optimizer *o) {
    const uint64_t stream = o->master.sharding ? (uint64_t)ranks.rank : 0;
    return random_key(random_key(o->model->setup.seed, STREAM_ROUNDING), stream);
}

static void adamw_step(const Optimizer *o, const float *gradients, int64_t count, bool write_copies) {
    const Model *model = o->model;
    const ParameterGroups groups = {o->no_decay_mask, o->muon_mask};
    if (optimizer_is_plain(kind_of(o))) {
        const AdamW op = {.weights = o->master.data,
                          .m = o->state[FIRST_MOMENT].values.data,
                          .v = o->state[SECOND_MOMENT].values.data,
                          .gradients = gradients,
                          .count = count,
                          .step = model->state.step,
                          .copies = model->copies,
                          .copy_count = write_copies ? model->copy_count : 0,
                          .groups = groups};
        o->backend->adamw(o->backend, &op);
        return;
    }
    const LowPrecisionAdamW op = {.weights = o->master.data,
                                  .m = o->state[FIRST_MOMENT].values.data,
                                  .v = o->state[SECOND_MOMENT].values.data,
                                  .compensation = o->state[KAHAN_COMPENSATION].values.data,
                                  .gradients = gradients,
                                  .count = count,
                                  .step = model->state.step,
                                  .kind = *kind_of(o),
                                  .key = rounding_key(o),
                                  .groups = groups};
    o->backend->low_precision_adamw(o->backend, &op);
}

static void muon_step(const Optimizer *o, const float *gradients) {
    const MuonMatrix arrays = {.weights = o->master.data,
                               .compensation = o->state[KAHAN_COMPENSATION].values.data,
                               .momentum = o->state[FIRST_MOMENT].values.data,
                               .gradients = gradients,
                               .kind = *kind_of(o),
                               .key = rounding_key(o),
                               .step = o->model->state.step};
    for (Parameter p = {0}; parameter_next(&p, &o->model->config);)
        if (is_layer_matrix(&p)) muon_update(&o->muon, o->backend, &p, arrays);
}

void optimizer_step(const Optimizer *o, const float *gradients, int64_t count, bool write_copies) {
    if (count > 0) adamw_step(o, gradients, count, write_copies);
    if (o->options->algorithm == OPTIMIZER_MUON) muon_step(o, gradients);
}

int64_t optimizer_bytes(const Optimizer *o, bool of_weights) {
    int64_t bytes = of_weights ? parameter_array_bytes(&o->master, o->count) : 0;
    for (const OptimizerState *s = o->state; s < o->state + o->state_count; s++)
        if (s->extends_weights == of_weights) bytes += parameter_array_bytes(&s->values, o->count);
    return bytes;
}

bool optimizer_loses_epsilon(const Optimizer *o) {
    return round_to_storage(kind_of(o)->arithmetic, (float)o->options->adam.epsilon) == 0;
}

static WeightUpdate preview_update(const OptimizerKind *kind, const AdamStep *step, double lr, float weight,
                                   float m, float v) {
    const float usual_gradient = sqrtf(v) * step->v_correction;
    const float change = step->step_size * m / (usual_gradient + step->epsilon);
    const bool wanted = fabsf(change) > SMALLEST_WANTED * lr && isfinite(weight);
    return (WeightUpdate){
        .weight = weight,
        .has_gradient = m != 0,
        .wanted = wanted,
        // Stochastic rounding and Kahan summation also leave most weights as they are,
        // but they catch up later.
        .rounds_away = wanted && kind->rounding == UPDATE_NEAREST &&
                       round_to_storage(kind->weights, weight - change) == weight,
        .zero_moment = m != 0 && v == 0,
        .infinite_moment = isinf(v),
        .damping = isinf(v) ? 1 : step->epsilon / (usual_gradient + step->epsilon),
    };
}

// Muon's update has a fixed RMS, and no second moment can stall it.
static WeightUpdate preview_muon(const OptimizerKind *kind, AdamStep step, double lr, float weight, float m) {
    step.step_size = (float)(ADAMW_RMS * lr);
    step.v_correction = 1;
    const WeightUpdate u = preview_update(kind, &step, lr, weight, m == 0 ? 0 : copysignf(1, m), 1);
    return (WeightUpdate){.weight = weight, .wanted = u.wanted, .rounds_away = u.rounds_away};
}

bool optimizer_sample(WeightUpdate *sample, int64_t *count, const Optimizer *o, const Parameter *p,
                      int64_t updates, double lr, Error *error) {
    // 8-bit moments are read in whole blocks, which may reach into the neighbouring parameters.
    const int64_t first = (p->offset + parameter_size(p) / 2) / MOMENT_BLOCK * MOMENT_BLOCK;
    const int64_t length = min_i64(UPDATE_SAMPLE, o->model->parameter_count - first);
    float weights[UPDATE_SAMPLE] = {0}, m[UPDATE_SAMPLE] = {0}, v[UPDATE_SAMPLE] = {0};
    if (!parameter_array_read(&o->master, first, weights, length, error) ||
        !parameter_array_read(&o->state[FIRST_MOMENT].values, first, m, length, error) ||
        !parameter_array_read(&o->state[SECOND_MOMENT].values, first, v, length, error))
        return false;
    const AdamStep step = adam_step(&o->options->adam, max_i64(1, updates), lr);
    const bool by_muon = o->options->algorithm == OPTIMIZER_MUON && is_layer_matrix(p);
    const int64_t begin = max_i64(0, p->offset - first),
                  end = min_i64(length, p->offset + parameter_size(p) - first);
    for (int64_t i = begin; i < end; i++)
        sample[i - begin] = by_muon ? preview_muon(kind_of(o), step, lr, weights[i], m[i])
                                    : preview_update(kind_of(o), &step, lr, weights[i], m[i], v[i]);
    *count = end - begin;
    return true;
}

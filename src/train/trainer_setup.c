// A trainer's memory: its plan, its size and its first contents.
#include <inttypes.h>
#include <stdlib.h>

#include "src/ranks/ranks.h"
#include "src/train/trainer.h"

static int64_t optimizer_count(const Trainer *t) {
    return t->exchange.sharded ? shard_size(&t->exchange.sharding) : t->model.parameter_count;
}

static ParameterArray array_of(const Trainer *t, Format format, Coding coding) {
    return (ParameterArray){t->backend, NULL, t->exchange.sharded ? &t->exchange.sharding : NULL, format,
                            coding};
}

static int64_t bytes_of(const Trainer *t, const ParameterArray *array) {
    return parameter_array_bytes(array, optimizer_count(t));
}

static void plan(Trainer *t, Arena *arena) {
    Model *m = &t->model;
    const OptimizerKind *kind = &m->recipe->optimizer;
    model_plan(m, arena, t->backend);
    if (t->exchange.active) exchange_plan(&t->exchange, arena, m->gradients, model_state_bytes(m));
    t->master = t->lost = array_of(t, kind->weights, CODING_NONE);
    t->adam_m = array_of(t, kind->moments, kind->coded_moments ? CODING_SIGNED : CODING_NONE);
    t->adam_v = array_of(t, kind->moments, kind->coded_moments ? CODING_UNSIGNED : CODING_NONE);
    t->master.data = t->exchange.sharded ? arena_take(arena, bytes_of(t, &t->master), 1) : m->weights.data;
    t->adam_m.data = arena_take(arena, bytes_of(t, &t->adam_m), 1);
    t->adam_v.data = arena_take(arena, bytes_of(t, &t->adam_v), 1);
    if (kind->rounding == UPDATE_KAHAN) t->lost.data = arena_take(arena, bytes_of(t, &t->lost), 1);
    if (strcmp(t->settings->decay, "matrices") == 0)
        t->no_decay_mask = ARENA_ARRAY(arena, uint8_t, ceil_div(optimizer_count(t), 8) + 1);
    t->validation_loss_sum = ARENA_ARRAY(arena, double, 1);
    if (t->settings->trace_every > 0)
        t->histograms = ARENA_ARRAY(arena, HistogramBin, m->state.site_count * HISTOGRAM_BINS);
    t->feed = ARENA_ARRAY(arena, int32_t, trainer_feed_length(t));
}

// Sets up the host's side and measures the rest. `arena_bytes` leaves out the back end's scratch.
static bool measure(Trainer *t, int64_t *arena_bytes, const Experiment *e, const Settings *s,
                    const Recipe *recipe, Error *error) {
    *t = (Trainer){
        .experiment = e,
        .settings = s,
        .backend = e->backend,
        .exchange = exchange_of(e->backend, s, parameter_total(&e->config), recipe->optimizer.weights),
        .progress = progress_begin(),
        .batch_tokens = s->batch * s->context,
        .first_sequence = s->batch * ranks.rank / ranks.count,
        .parts = min_i64(s->grad_accum, s->batch / ranks.count),
    };
    t->sequences = s->batch * (ranks.rank + 1) / ranks.count - t->first_sequence;
    ModelOptions options = model_options_of(s, ceil_div(t->sequences, t->parts) * s->context);
    options.weights_format = exchange_weights_format(&t->exchange);
    options.padded_count = t->exchange.sharding.padded;
    model_create(&t->model, &e->config, recipe, &options);
    Arena arena = {0};
    plan(t, &arena);
    const Extents extents = model_extents(&t->model);
    *arena_bytes = arena.used;
    t->bytes = saturating_add(arena.used, t->backend->scratch_bytes(t->backend, &extents));
    if (t->bytes <= t->backend->memory_bytes) return true;
    const bool parameters_fit = t->model.parameter_count < t->backend->memory_bytes / 16;
    return BAD_INPUT(error,
                     "a model of %" PRId64 " parameters needs %s%" PRId64
                     " bytes (%.1f GiB) of memory in %s, and --device %s has %.1f GiB%s; %s",
                     t->model.parameter_count, t->bytes == INT64_MAX ? "more than " : "", t->bytes,
                     (double)t->bytes / 0x1p30, recipe->name, t->backend->device,
                     (double)t->backend->memory_bytes / 0x1p30, ranks.count > 1 ? " a rank" : "",
                     parameters_fit ? "raise --grad-accum, add --recompute, or lower --batch or --context"
                     : ranks.count > 1 && !t->exchange.sharded
                         ? "try --zero-stage 1, or lower --width or --layers"
                         : "lower --width or --layers");
}

bool trainer_check_memory(const Experiment *e, const Settings *s, const Recipe *recipe, Error *error) {
    if (!recipe_check(recipe, &e->config, error)) return false;
    Trainer t;
    int64_t arena_bytes;
    const bool fits = measure(&t, &arena_bytes, e, s, recipe, error);
    model_destroy(&t.model);
    return ranks_agree(fits, error);
}

static StepRules rules_of(const Settings *s, const Recipe *recipe) {
    return (StepRules){
        .schedule = {s->lr, s->min_lr, s->warmup, s->decay_steps, strcmp(s->schedule, "cosine") == 0},
        .scaler = {recipe->features & RECIPE_LOSS_SCALER, (float)s->growth_factor, (float)s->backoff_factor,
                   s->growth_interval},
        .weight_decay = s->weight_decay,
        .adam_epsilon = s->adam_eps,
        .clip_norm = s->grad_clip,
    };
}

static void exempt_vectors_from_decay(const Trainer *t) {
    const int64_t bytes = ceil_div(optimizer_count(t), 8);
    uint8_t *mask = allocate((size_t)bytes, 1);
    for (Parameter p = {0}; parameter_next(&p, &t->model.config);) {
        for (int64_t i = 0; p.rank == 1 && i < p.cols; i++) {
            const int64_t at = shard_place(t->master.sharding, p.offset + i);
            if (at >= 0) mask[at / 8] |= (uint8_t)(1 << at % 8);
        }
    }
    t->backend->upload(t->backend, t->no_decay_mask, mask, bytes);
    free(mask);
}

bool trainer_open(Trainer *t, const Experiment *e, const Settings *s, const Recipe *recipe, Error *error) {
    int64_t arena_bytes;
    const bool fits = measure(t, &arena_bytes, e, s, recipe, error);
    const Extents extents = model_extents(&t->model);
    void *memory = NULL;
    if (!ranks_agree(fits && t->backend->reserve(t->backend, &memory, arena_bytes, &extents, error), error))
        return false;
    plan(t, &(Arena){.base = memory});
    t->host_feed = allocate((size_t)trainer_feed_length(t), sizeof *t->host_feed);
    if (t->no_decay_mask) exempt_vectors_from_decay(t);
    t->rules = rules_of(s, recipe);
    const StepState first = {.scaler.scale = recipe->features & RECIPE_LOSS_SCALE ? (float)s->loss_scale : 1,
                             .lr_factor = 1};
    t->backend->upload(t->backend, t->model.state.step, &first, sizeof first);
    return true;
}

void trainer_close(Trainer *t) {
    t->backend->release(t->backend);
    model_destroy(&t->model);
    free(t->host_feed);
}

typedef struct {
    double master, moments, gradients, copies;
} BytesPerParameter;

static BytesPerParameter bytes_by_kind(const Trainer *t) {
    const Model *m = &t->model;
    const Exchange *x = &t->exchange;
    const double count = (double)m->parameter_count;
    const int64_t gathered_bytes = x->sharded ? m->weights.cols * format_bytes(m->weights.cast.format) : 0;
    return (BytesPerParameter){
        .master = (double)((t->lost.data ? 2 : 1) * bytes_of(t, &t->master)) / count,
        .moments = 2 * (double)bytes_of(t, &t->adam_m) / count,
        .gradients = 4 * (double)(m->weights.cols + (x->active ? shard_size(&x->sharding) : 0)) / count,
        .copies = (double)(m->cast_bytes + gathered_bytes) / count,
    };
}

double trainer_bytes_per_parameter(const Trainer *t) {
    const BytesPerParameter b = bytes_by_kind(t);
    return b.master + b.moments + b.gradients + b.copies;
}

void trainer_announce(const Trainer *t) {
    const BytesPerParameter b = bytes_by_kind(t);
    fprintf(stderr, "recipe  %s: its matmuls are %s\n", t->model.recipe->name,
            t->model.emulated_operands ? "emulated, with the same roundings" : "native");
    fprintf(stderr,
            "memory  %.0f MB%s; %.1f bytes a parameter: master weights %.1f, moments %.1f, gradients %.1f, "
            "working copies %.1f\n",
            (double)t->bytes / 1e6, ranks.count > 1 ? " a rank" : "", trainer_bytes_per_parameter(t),
            b.master, b.moments, b.gradients, b.copies);
}

bool trainer_initialize_weights(Trainer *t, Error *error) {
    const Experiment *e = t->experiment;
    const InitStyle style = {(uint64_t)t->settings->seed, strcmp(t->settings->weight_init, "gpt2") == 0};
    if (!e->init.header) weights_randomize(&t->master, &e->config, style);
    return ranks_agree(!e->init.header || weights_load(&t->master, &e->config, &e->init, "", error), error) &&
           trainer_apply_qk_gain(t, error) && trainer_refresh_weights(t, error);
}

bool trainer_refresh_weights(Trainer *t, Error *error) {
    if (t->exchange.sharded) exchange_weights(&t->exchange, t->model.weights.data, t->master.data);
    t->measuring = t->model.recipe->features & RECIPE_AMAX_HISTORY;
    model_cast_weights(&(Pass){.backend = t->backend, .model = &t->model}, false);
    return trainer_wait(t, error);
}

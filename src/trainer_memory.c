// A trainer's memory: its plan, its size and its first contents.
#include <inttypes.h>
#include <stdlib.h>

#include "src/ranks.h"
#include "src/trainer.h"

static int64_t optimizer_count(const Trainer *t) {
    return t->exchange.sharded ? shard_size(&t->exchange.sharding) : t->model.parameter_count;
}

static void plan(Trainer *t, Arena *arena) {
    Model *m = &t->model;
    model_plan(m, arena, t->backend);
    if (t->exchange.active) exchange_plan(&t->exchange, arena, m->gradients, model_state_bytes(m));
    t->master = t->exchange.sharded ? ARENA_ARRAY(arena, float, optimizer_count(t)) : m->weights.data;
    t->adam_m = ARENA_ARRAY(arena, float, optimizer_count(t));
    t->adam_v = ARENA_ARRAY(arena, float, optimizer_count(t));
    t->validation_loss_sum = ARENA_ARRAY(arena, double, 1);
    t->feed = ARENA_ARRAY(arena, int32_t, 2 * t->sequences * t->settings->context + 1);
}

// Sets up the host's side and measures the rest. `arena_bytes` leaves out the back end's scratch.
static bool measure(Trainer *t, int64_t *arena_bytes, const Experiment *e, const Settings *s,
                    const Recipe *recipe, Error *error) {
    *t = (Trainer){
        .experiment = e,
        .settings = s,
        .backend = e->backend,
        .exchange = exchange_of(e->backend, s, parameter_total(&e->config)),
        .course = course_begin(),
        .batch_tokens = s->batch * s->context,
        .first_sequence = s->batch * ranks.rank / ranks.count,
        .parts = min_i64(s->grad_accum, s->batch / ranks.count),
    };
    t->sequences = s->batch * (ranks.rank + 1) / ranks.count - t->first_sequence;
    model_create(&t->model, &e->config, recipe, ceil_div(t->sequences, t->parts),
                 exchange_weights_format(&t->exchange), t->exchange.sharding.padded);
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
                     parameters_fit ? "raise --grad-accum, or lower --batch or --context"
                     : ranks.count > 1 && !t->exchange.sharded
                         ? "try --zero-stage 1, or lower --width or --layers"
                         : "lower --width or --layers");
}

bool trainer_check_memory(const Experiment *e, const Settings *s, const Recipe *recipe, Error *error) {
    Trainer t;
    int64_t arena_bytes;
    const bool fits = measure(&t, &arena_bytes, e, s, recipe, error);
    model_destroy(&t.model);
    return ranks_agree(fits, error);
}

static StepRules rules_of(const Settings *s, const Recipe *recipe) {
    return (StepRules){
        .schedule = {s->lr, s->min_lr, s->warmup, s->decay_steps, strcmp(s->schedule, "cosine") == 0},
        .scaler = {recipe->loss_scaler, (float)s->growth_factor, (float)s->backoff_factor,
                   s->growth_interval},
        .weight_decay = s->weight_decay,
        .adam_epsilon = s->adam_eps,
        .clip_norm = s->grad_clip,
    };
}

bool trainer_open(Trainer *t, const Experiment *e, const Settings *s, const Recipe *recipe, Error *error) {
    int64_t arena_bytes;
    const bool fits = measure(t, &arena_bytes, e, s, recipe, error);
    const Extents extents = model_extents(&t->model);
    void *memory = NULL;
    if (!ranks_agree(fits && t->backend->reserve(t->backend, &memory, arena_bytes, &extents, error), error))
        return false;
    plan(t, &(Arena){.base = memory});
    t->host_feed = allocate((size_t)(2 * t->sequences * s->context + 1), sizeof *t->host_feed);
    t->rules = rules_of(s, recipe);
    const StepState first = {.scaler.scale = recipe->loss_scaler ? (float)s->loss_scale : 1, .lr_factor = 1};
    t->backend->upload(t->backend, t->model.state.step, &first, sizeof first);
    return true;
}

void trainer_close(Trainer *t) {
    t->backend->release(t->backend);
    model_destroy(&t->model);
    free(t->host_feed);
}

void trainer_announce_memory(const Trainer *t) {
    const Model *m = &t->model;
    const Exchange *x = &t->exchange;
    const double count = (double)m->parameter_count, master = 4 * (double)optimizer_count(t) / count;
    const double gradients =
        4 * (double)(m->weights.cols + (x->active ? shard_size(&x->sharding) : 0)) / count;
    const int64_t gathered_bytes = x->sharded ? m->weights.cols * format_bytes(m->weights.cast.format) : 0;
    const double copies = (double)(m->cast_bytes + gathered_bytes) / count;
    fprintf(stderr,
            "memory  %.0f MB%s; %.1f bytes a parameter: master weights %.1f, moments %.1f, gradients %.1f, "
            "working copies %.1f\n",
            (double)t->bytes / 1e6, ranks.count > 1 ? " a rank" : "", 3 * master + gradients + copies, master,
            2 * master, gradients, copies);
}

ParameterArray trainer_array(const Trainer *t, float *data) {
    return (ParameterArray){t->backend, data, t->exchange.sharded ? &t->exchange.sharding : NULL};
}

bool trainer_initialize_weights(Trainer *t, Error *error) {
    const Experiment *e = t->experiment;
    const ParameterArray master = trainer_array(t, t->master);
    if (!e->init.header) weights_randomize(&master, &e->config, (uint64_t)t->settings->seed);
    return ranks_agree(!e->init.header || weights_load(&master, &e->config, &e->init, "", error), error) &&
           trainer_refresh_weights(t, error);
}

bool trainer_refresh_weights(Trainer *t, Error *error) {
    if (t->exchange.sharded) exchange_weights(&t->exchange, t->model.weights.data, t->master);
    model_cast_weights(&(Pass){.backend = t->backend, .model = &t->model}, false);
    return trainer_wait(t, error);
}

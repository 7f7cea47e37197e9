#include "src/trainer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "src/injection.h"

static int64_t feed_length(const Trainer *t) { return 2 * t->batch_tokens + 1; }

static void plan(Trainer *t, Arena *arena) {
    model_plan(&t->model, arena, t->backend);
    t->adam_m = ARENA_ARRAY(arena, float, t->model.parameter_count);
    t->adam_v = ARENA_ARRAY(arena, float, t->model.parameter_count);
    t->validation_loss_sum = ARENA_ARRAY(arena, double, 1);
    t->feed = ARENA_ARRAY(arena, int32_t, feed_length(t));
}

// Sets up the host's side and measures the rest. `arena_bytes` leaves out the back end's scratch.
static bool measure(Trainer *t, int64_t *arena_bytes, const Experiment *e, const Settings *s,
                    const Recipe *recipe, Error *error) {
    *t = (Trainer){
        .experiment = e, .settings = s, .backend = e->backend, .batch_tokens = s->batch * s->context};
    model_create(&t->model, &e->config, recipe, ceil_div(s->batch, s->grad_accum));
    Arena arena = {0};
    plan(t, &arena);
    const Extents extents = model_extents(&t->model);
    *arena_bytes = arena.used;
    t->bytes = saturating_add(arena.used, t->backend->scratch_bytes(t->backend, &extents));
    if (t->bytes <= t->backend->memory_bytes) return true;
    const bool parameters_fit = t->model.parameter_count < t->backend->memory_bytes / 16;
    return BAD_INPUT(error,
                     "a model of %" PRId64 " parameters needs %s%" PRId64
                     " bytes (%.1f GiB) of memory in %s, and the %s has %.1f GiB; %s",
                     t->model.parameter_count, t->bytes == INT64_MAX ? "more than " : "", t->bytes,
                     (double)t->bytes / 0x1p30, recipe->name, t->backend->device,
                     (double)t->backend->memory_bytes / 0x1p30,
                     parameters_fit ? "raise --grad-accum, or lower --batch or --context"
                                    : "lower --width or --layers");
}

bool trainer_check_memory(const Experiment *e, const Settings *s, const Recipe *recipe, Error *error) {
    Trainer t;
    int64_t arena_bytes;
    const bool fits = measure(&t, &arena_bytes, e, s, recipe, error);
    model_destroy(&t.model);
    return fits;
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
    if (!measure(t, &arena_bytes, e, s, recipe, error)) return false;
    const Extents extents = model_extents(&t->model);
    void *memory;
    if (!t->backend->reserve(t->backend, &memory, arena_bytes, &extents, error)) return false;
    plan(t, &(Arena){.base = memory});
    t->host_feed = allocate((size_t)feed_length(t), sizeof *t->host_feed);
    t->rules = rules_of(s, recipe);
    const StepState first = {.scaler.scale = recipe->loss_scaler ? (float)s->loss_scale : 1, .lr_factor = 1};
    t->backend->upload(t->backend, t->model.state.step, &first, sizeof first);
    return weights_load(t->backend, t->model.weights, &e->config, e->init.header ? &e->init : NULL,
                        (uint64_t)s->seed, error);
}

void trainer_close(Trainer *t) {
    t->backend->release(t->backend);
    model_destroy(&t->model);
    free(t->host_feed);
}

static Batch host_batch(const Trainer *t, int64_t rows) {
    return (Batch){t->host_feed, t->host_feed + t->batch_tokens, rows};
}

static void send_feed(Trainer *t) {
    t->backend->upload(t->backend, t->feed, t->host_feed, feed_length(t) * (int64_t)sizeof *t->feed);
}

// A forward-only pass over `count` sequences of the feed.
static Pass pass_over(const Trainer *t, int64_t first, int64_t count, double *loss_sum) {
    const int32_t *inputs = t->feed + first * t->settings->context;
    return (Pass){
        .backend = t->backend,
        .model = &t->model,
        .inputs = inputs,
        .targets = inputs + t->batch_tokens,
        .rows = count * t->settings->context,
        .loss_sum = loss_sum,
    };
}

bool trainer_counts(const Trainer *t, int64_t step) {
    return step <= ALWAYS_COUNTED_STEPS || step % t->settings->count_every == 0;
}

void trainer_feed(Trainer *t, int64_t step) {
    t->counting = trainer_counts(t, step);
    dataset_train_batch(host_batch(t, t->settings->batch), &t->experiment->data, t->settings, step - 1);
    t->host_feed[2 * t->batch_tokens] = injection_hits(t->settings->inject, step);
    send_feed(t);
}

void trainer_compute_gradients(Trainer *t) {
    const Settings *s = t->settings;
    Model *m = &t->model;
    t->backend->zero(t->backend, m->gradients, m->parameter_count * (int64_t)sizeof *m->gradients);
    for (int64_t part = 0; part < s->grad_accum; part++) {
        const int64_t first = s->batch * part / s->grad_accum, end = s->batch * (part + 1) / s->grad_accum;
        Pass pass = pass_over(t, first, end - first, &m->state.step->loss_sum);
        pass.training = true;
        pass.counting = t->counting;
        pass.gradient_factor = (float)(s->loss_shrink / (double)t->batch_tokens);
        if (part == 0) model_cast_weights(&pass, !t->counting); // counting needs a cast of its own
        model_forward(&pass);
        model_backward(&pass);
    }
    if (*s->inject) t->backend->inject_overflow(t->backend, m->gradients, t->feed + 2 * t->batch_tokens);
}

void trainer_update(Trainer *t) {
    Backend *backend = t->backend;
    Model *m = &t->model;
    backend->gradient_stats(backend, &m->state.step->gradients, m->gradients, m->parameter_count);
    backend->finish_step(backend, &m->state, &t->rules);
    const AdamW update = {
        .weights = m->weights,
        .m = t->adam_m,
        .v = t->adam_v,
        .gradients = m->gradients,
        .count = m->parameter_count,
        .step = m->state.step,
        .copies = m->copies,
        .copy_count =
            t->settings->count_every > 1 ? m->copy_count : 0, // else the next step casts them anyway
    };
    backend->adamw(backend, &update);
}

static void compute_and_update(void *trainer) {
    trainer_compute_gradients(trainer);
    trainer_update(trainer);
}

void trainer_launch(Trainer *t, int64_t step) {
    trainer_feed(t, step);
    t->backend->replay(t->backend, t->counting, compute_and_update, t);
    t->backend->post(t->backend, (int)(step % MAILBOXES), &t->model.state.step->record);
}

bool trainer_collect(Trainer *t, int64_t step, StepRecord *record, Error *error) {
    return t->backend->collect(t->backend, (int)(step % MAILBOXES), record, error);
}

bool trainer_evaluate(Trainer *t, double *loss, Error *error) {
    const Dataset *data = &t->experiment->data;
    const int64_t windows = dataset_validation_windows(data), at_once = t->model.max_rows / data->context;
    t->backend->zero(t->backend, t->validation_loss_sum, sizeof(double));
    for (int64_t first = 0; first < windows; first += at_once) {
        const int64_t count = min_i64(at_once, windows - first);
        dataset_validation_batch(host_batch(t, count), data, first);
        send_feed(t);
        const Pass pass = pass_over(t, 0, count, t->validation_loss_sum);
        if (first == 0) model_cast_weights(&pass, false);
        model_forward(&pass);
    }
    if (!t->backend->download(t->backend, loss, t->validation_loss_sum, sizeof *loss, error)) return false;
    *loss /= (double)(windows * data->context);
    return true;
}

// A step and an evaluation.
#include "src/train/trainer.h"

#include "src/ranks/ranks.h"
#include "src/train/injection.h"

static int64_t own_tokens(const Trainer *t) { return t->sequences * t->settings->context; }

static int64_t part_start(const Trainer *t, int64_t part) { return t->sequences * part / t->parts; }

static Batch host_batch(const Trainer *t, int64_t rows) {
    return (Batch){t->host_feed, t->host_feed + own_tokens(t), rows};
}

static void send_feed(Trainer *t) {
    t->backend->upload(t->backend, t->feed, t->host_feed, trainer_feed_length(t) * (int64_t)sizeof *t->feed);
}

// A forward-only pass over `count` sequences of the feed.
static Pass pass_over(const Trainer *t, int64_t first, int64_t count, double *loss_sum) {
    const int32_t *inputs = t->feed + first * t->settings->context;
    return (Pass){
        .backend = t->backend,
        .model = &t->model,
        .inputs = inputs,
        .targets = inputs + own_tokens(t),
        .order = inputs + 2 * own_tokens(t),
        .rows = count * t->settings->context,
        .loss_sum = loss_sum,
    };
}

bool trainer_always_counts(const Trainer *t, int64_t step) {
    return step <= ALWAYS_COUNTED_STEPS || step % t->settings->count_every == 0;
}

bool trainer_counts(const Trainer *t, int64_t step) {
    return trainer_always_counts(t, step) || (t->settings->alarms && t->underflowing_steps > 0);
}

bool trainer_asks_for_amaxes(const Trainer *t) {
    return t->backend->collectives && (t->model.recipe->features & RECIPE_AMAX_HISTORY) &&
           t->progress.updates == 0;
}

void trainer_feed(Trainer *t, int64_t step) {
    const Settings *s = t->settings;
    t->counting = trainer_counts(t, step);
    const uint64_t first_row = (uint64_t)(step - 1) * (uint64_t)s->batch + (uint64_t)t->first_sequence;
    dataset_train_batch(host_batch(t, t->sequences), &t->experiment->data, s, first_row, t->progress.rewinds);
    for (int64_t part = 0; part < t->parts; part++) {
        int32_t *inputs = t->host_feed + part_start(t, part) * s->context;
        sort_by_token(inputs + 2 * own_tokens(t), inputs,
                      (part_start(t, part + 1) - part_start(t, part)) * s->context, t->model.config.vocab);
    }
    t->host_feed[3 * own_tokens(t)] = injection_hits(s->inject, INJECT_OVERFLOW, step, ranks.rank);
    send_feed(t);
}

// Counting needs a cast of its own, and a shard's update cannot write whole copies.
static bool adamw_writes_copies(const Trainer *t) {
    return t->settings->count_every > 1 && !t->exchange.sharded &&
           optimizer_is_plain(&t->model.recipe->optimizer);
}

// A probe's passes count everything, and keep to this rank.
static void run_passes(Trainer *t, bool probing, bool wide) {
    Model *m = &t->model;
    for (int64_t part = 0; part < t->parts; part++) {
        const int64_t first = part_start(t, part), end = part_start(t, part + 1);
        Pass pass = pass_over(t, first, end - first, &m->state.step->loss_sum);
        pass.training = true;
        pass.overwrites = part == 0;
        pass.scales_are_ready = !t->measuring && !probing;
        pass.counting = t->counting || probing;
        pass.counts_fp32_sites = wide;
        pass.gradient_factor = (float)(t->settings->loss_shrink / (double)t->batch_tokens);
        if (part == 0) model_cast_weights(&pass, adamw_writes_copies(t) && !pass.counting);
        if (t->backend->collectives && !probing) pass.amaxes_to = &t->exchange;
        pass.histories_are_empty = trainer_asks_for_amaxes(t);
        pass.salt = (uint64_t)(t->first_sequence + first);
        if (t->exchange.active && part == t->parts - 1 && !probing) pass.gradients_to = &t->exchange;
        model_run(&pass);
    }
}

void trainer_probe_passes(Trainer *t, bool wide) { run_passes(t, true, wide); }

void trainer_compute_gradients(Trainer *t) {
    const Settings *s = t->settings;
    const Model *m = &t->model;
    run_passes(t, false, false);
    if (*s->inject) t->backend->inject_overflow(t->backend, m->gradients, t->feed + 3 * own_tokens(t));
    if (t->exchange.active) exchange_finish_gradients(&t->exchange);
}

static void apply_adamw(const Trainer *t, const float *gradients, int64_t count) {
    const Model *m = &t->model;
    void *weights = t->master.data, *first = t->adam_m.data, *second = t->adam_v.data;
    if (count == 0) return;
    if (optimizer_is_plain(&m->recipe->optimizer)) {
        const int64_t copy_count = adamw_writes_copies(t) ? m->copy_count : 0;
        t->backend->adamw(t->backend, &(AdamW){weights, first, second, gradients, count, m->state.step,
                                               m->copies, copy_count, t->no_decay_mask});
        return;
    }
    // Whole copies must round alike on all ranks, and shards independently.
    const uint64_t key = random_key(random_key((uint64_t)t->settings->seed, STREAM_ROUNDING),
                                    t->exchange.sharded ? (uint64_t)ranks.rank : 0);
    t->backend->low_precision_adamw(
        t->backend, &(LowPrecisionAdamW){weights, first, second, t->lost.data, gradients, count,
                                         m->state.step, m->recipe->optimizer, key, t->no_decay_mask});
}

// Each rank counts its shard of the gradients. All decide from the same totals, and so decide alike.
void trainer_update(Trainer *t) {
    Backend *backend = t->backend;
    Model *m = &t->model;
    const Exchange *x = &t->exchange;
    const float *own = x->active ? x->reduced : m->gradients;
    const int64_t own_count = x->active ? shard_real_count(&x->sharding) : m->parameter_count;
    if (own_count > 0) backend->gradient_stats(backend, &m->state.step->gradients, own, own_count);
    const StepBlock block = x->active ? exchange_state(x, m->state, model_state_bytes(m)) : m->state;
    backend->finish_step(backend, &block, &t->rules);
    apply_adamw(t, x->sharded ? own : m->gradients, x->sharded ? own_count : m->parameter_count);
    if (x->sharded) exchange_weights(x, m->weights.data, t->master.data);
}

static void compute_and_update(void *trainer) {
    trainer_compute_gradients(trainer);
    trainer_update(trainer);
}

void trainer_launch(Trainer *t, int64_t step) {
    trainer_feed(t, step);
    if (trainer_asks_for_amaxes(t))
        compute_and_update(t);
    else
        t->backend->replay(t->backend, t->counting + 2 * t->measuring, compute_and_update, t);
    t->backend->post(t->backend, (int)(step % MAILBOXES), &t->model.state.step->record);
}

bool trainer_collect(Trainer *t, int64_t step, StepRecord *record, Error *error) {
    if (!t->backend->collect(t->backend, (int)(step % MAILBOXES), record, error)) return ranks_abort(error);
    t->measuring &= record->measured;
    return true;
}

bool trainer_wait(Trainer *t, Error *error) {
    return t->backend->synchronize(t->backend, error) || ranks_abort(error);
}

bool trainer_evaluate(Trainer *t, double *loss, Error *error) {
    const Dataset *data = &t->experiment->data;
    const int64_t windows = dataset_validation_windows(data), at_once = t->model.max_rows / data->context;
    const int64_t begin = windows * ranks.rank / ranks.count, end = windows * (ranks.rank + 1) / ranks.count;
    t->backend->zero(t->backend, t->validation_loss_sum, sizeof(double));
    for (int64_t first = begin; first < end; first += at_once) {
        const int64_t count = min_i64(at_once, end - first);
        dataset_validation_batch(host_batch(t, count), data, first);
        send_feed(t);
        const Pass pass = pass_over(t, 0, count, t->validation_loss_sum);
        if (first == begin) model_cast_weights(&pass, false);
        model_run(&pass);
    }
    if (!t->backend->download(t->backend, loss, t->validation_loss_sum, sizeof *loss, error))
        return ranks_abort(error);
    *loss = ranks_sum(*loss) / (double)(windows * data->context);
    return true;
}

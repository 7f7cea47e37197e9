// Warns of a setting that can have no effect, because of another setting's value or of where a resumed run
// stands. A setting that needs a feature which is turned off is refused instead, in settings.c.
#include <inttypes.h>

#include "src/ranks/ranks.h"
#include "src/settings/table.h"
#include "src/train/injection.h"

// A config that records a run has every key, so there only a value other than the default shows an intention.
static bool is_intended(const Settings *s, const Setting *row) {
    const Source source = s->sources[setting_index(row)];
    if (source != FROM_FILE) return source >= FROM_FLAG;
    if (row->field.fallback[0] == '[') return true;
    Settings usual = *s;
    field_set_default(&usual, &row->field);
    return !field_equal(s, &usual, &row->field);
}

static void warn_if(bool idle, const Settings *s, const void *member, const char *reason) {
    const Setting *row = setting_of(s, member);
    if (idle && ranks_leads() && is_intended(s, row))
        fprintf(stderr, "warning %s has no effect: %s\n", field_flag(&row->field).text, reason);
}

static void warn_of_schedule(const Settings *s, const TrainingProgress *from) {
    const Schedule *o = &s->train.optimizer.schedule;
    const int64_t last_update = from->updates + s->train.steps - from->step;
    const bool decays = o->kind != SCHEDULE_CONSTANT, warm = from->updates >= o->warmup;
    char ended[160];
    snprintf(ended, sizeof ended,
             "the decay ends at update %" PRId64
             ", so every step is at --min-lr %g; raise --decay-steps or --min-lr",
             o->decay_steps, o->min_lr);
    warn_if(decays && warm && from->updates + 1 >= o->decay_steps, s, &o->lr, ended);
    warn_if(!decays && warm && from->updates > 0, s, &o->warmup, "the run is already past it");
    warn_if(decays && last_update <= o->warmup, s, &o->min_lr, "the run ends within its warm-up");
    warn_if(decays && last_update <= o->warmup, s, &o->decay_steps, "the run ends within its warm-up");
}

void settings_warn_of_idle(const Settings *s, const TrainingProgress *from) {
    warn_if(s->inference.temperature == 0, s, &s->inference.top_k,
            "--temperature 0 always takes the likeliest token");
    warn_if(s->inference.temperature == 0 && !settings_given(s, s->recipe), s, &s->train.seed,
            "--temperature 0 draws nothing at random");
    if (!(s->command & RUNS)) return;
    const TrainOptions *t = &s->train;
    warn_of_schedule(s, from);
    warn_if(t->optimizer.adam.weight_decay == 0, s, &t->optimizer.decay, "--weight-decay is 0");
    warn_if(*s->init, s, &t->weight_init, "the weights come from --init");
    warn_if(*s->branch && from->step > t->branched_after, s, s->branch,
            "the run has a checkpoint of its own");
    warn_if(*s->init && from->step > 0, s, s->init, "the weights come from the checkpoint");
    warn_if(s->data.val_fraction == 0 && !*s->data.val_path && s->run.eval_every > 0, s, &s->run.eval_every,
            "--val-fraction 0 holds nothing out");
    warn_if(s->run.eval_every == 0, s, &s->data.eval_windows, "--eval-every 0 never validates");
    warn_if(*t->inject && !injection_hits_between(t->inject, from->step + 1, t->steps), s, t->inject,
            "it names no step that is still to run");
    warn_if(s->run.max_skips >= t->steps, s, &s->run.max_skips, "the run has no more steps than that");
}

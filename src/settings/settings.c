// Settings once parsed: how they bear on each other, and their record in run.json.
#include <inttypes.h>
#include <string.h>

#include "src/ranks/ranks.h"
#include "src/recipe/recipe.h"
#include "src/settings/presets.h"
#include "src/settings/table.h"
#include "src/train/injection.h"

Source settings_source(const Settings *settings, const void *member) {
    return settings->sources[setting_of(settings, member) - SETTINGS];
}

bool settings_single_wins(bool *wins, const Settings *s, const void *single, const void *list,
                          const char *names, Error *error) {
    *wins = settings_source(s, single) > settings_source(s, list);
    if (!settings_given(s, single) || settings_source(s, single) != settings_source(s, list)) return true;
    return BAD_INPUT(error, "give %s, not both", names);
}

static bool is_cosine(const Settings *settings) { return strcmp(settings->schedule, "cosine") == 0; }

// What the settings with a certain trait need in order to do anything.
typedef struct {
    unsigned trait;
    bool met;
    Source chosen; // where it was settled
    const char *text;
} Need;

enum { NEEDS = 11 };

static void list_needs(Need *needs, const Settings *s, unsigned features) {
    const Source one = settings_source(s, s->recipe), several = settings_source(s, s->recipes);
    const Source recipe = one > several ? one : several;
    const Need all[NEEDS] = {
        {NEEDS_LOSS_SCALE, features & RECIPE_LOSS_SCALE, recipe,
         "a recipe with a loss scaler, such as fp16_scaler or fp16_static"},
        {NEEDS_SCALER, features & RECIPE_LOSS_SCALER, recipe,
         "a recipe with a dynamic loss scaler, such as fp16_scaler"},
        {NEEDS_HISTORY, features & RECIPE_AMAX_HISTORY, recipe, "a recipe with delayed scales, such as fp8"},
        {NEEDS_BLOCKS, features & RECIPE_BLOCK_SCALES, recipe,
         "a recipe with a power of two per block, such as mxfp8"},
        {NEEDS_COSINE, is_cosine(s), settings_source(s, s->schedule), "--schedule cosine"},
        {NEEDS_REWINDS, s->rewind_on_spike, settings_source(s, &s->rewind_on_spike), "--rewind-on-spike"},
        {NEEDS_SHARDS, s->zero_stage == 1, settings_source(s, &s->zero_stage), "--zero-stage 1"},
        {NEEDS_ALARMS, s->alarms, settings_source(s, &s->alarms), "--alarms"},
        {NEEDS_SPIKES, s->alarms || s->rewind_on_spike, settings_source(s, &s->alarms),
         "--alarms or --rewind-on-spike"},
        {NEEDS_SUGGESTION, *s->suggest != 0, settings_source(s, s->suggest), "--suggest"},
        {NEEDS_TAIL, !*s->val_data, settings_source(s, s->val_data), "a run without --val-data"},
    };
    memcpy(needs, all, sizeof all);
}

// A setting that would do nothing is refused, unless a later source turned off what it belongs to.
static bool check_all_have_effect(const Settings *settings, unsigned features, Error *error) {
    Need needs[NEEDS];
    list_needs(needs, settings, features);
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++) {
        const Source source = settings->sources[s - SETTINGS];
        for (const Need *need = needs; source > FROM_SAVED && need < needs + NEEDS; need++)
            if ((s->traits & need->trait) && !need->met && source >= need->chosen)
                return BAD_INPUT(error, "%s%s needs %s", setting_flag(s).text,
                                 source == FROM_FILE ? ", set in the config file," : "", need->text);
    }
    return true;
}

bool settings_resolve(Settings *s, unsigned features, Error *error) {
    const int rank_count = settings_source(s, s->inject) == FROM_SAVED ? ANY_RANK : ranks.count;
    if (!presets_apply(s, error) || !check_all_have_effect(s, features, error) ||
        !injection_check(s->inject, rank_count, error))
        return false;
    if (s->rewind_on_spike && s->checkpoint_every == 0)
        return BAD_INPUT(error, "--rewind-on-spike needs checkpoints; raise --checkpoint-every");
    if (s->batch < ranks.count)
        return BAD_INPUT(error, "--batch %" PRId64 " is fewer sequences than the %d ranks", s->batch,
                         ranks.count);
    if (!settings_given(s, &s->decay_steps)) s->decay_steps = s->steps;
    if (!settings_given(s, &s->min_lr)) s->min_lr = s->lr / 10;
    if (is_cosine(s) && s->min_lr > s->lr)
        return BAD_INPUT(error, "--min-lr %g is above --lr %g", s->min_lr, s->lr);
    if (is_cosine(s) && settings_source(s, &s->decay_steps) == FROM_FLAG && s->decay_steps <= s->warmup)
        return BAD_INPUT(
            error, "--decay-steps %" PRId64 " ends the cosine before --warmup %" PRId64 " lets it begin",
            s->decay_steps, s->warmup);
    if (s->grad_accum > s->batch)
        return BAD_INPUT(error,
                         "--grad-accum %" PRId64 " is more parts than the %" PRId64 " sequences of --batch",
                         s->grad_accum, s->batch);
    return true;
}

static cJSON *value_to_json(const Setting *s, const void *member) {
    switch (s->kind) {
    case KIND_INTEGER: return json_exact_number((double)*(const int64_t *)member);
    case KIND_NUMBER: return json_exact_number(*(const double *)member);
    case KIND_BOOLEAN: return cJSON_CreateBool(*(const bool *)member);
    default: return *(const char *)member ? cJSON_CreateString(member) : cJSON_CreateNull();
    }
}

cJSON *settings_to_json(const Settings *settings, Command command, unsigned features) {
    Need needs[NEEDS];
    list_needs(needs, settings, features);
    unsigned left_out = UNRECORDED | (command == COMMAND_COMPARE ? PER_RUN : 0) |
                        (strcmp(settings->device, "cpu") == 0 ? 0 : CPU_ONLY);
    for (const Need *need = needs; need < needs + NEEDS; need++) left_out |= need->met ? 0 : need->trait;
    cJSON *json = cJSON_CreateObject();
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++)
        if (setting_in_command(s, command) && !(s->traits & left_out))
            cJSON_AddItemToObject(json, s->key, value_to_json(s, (const char *)settings + s->offset));
    return json;
}

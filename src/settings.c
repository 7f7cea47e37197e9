// Settings once parsed: how they bear on each other, and their record in run.json.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "src/injection.h"
#include "src/settings_table.h"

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

// A setting that would do nothing is refused, not ignored.
static bool check_all_have_effect(const Settings *settings, bool loss_scaler, Error *error) {
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++) {
        const Source source = settings->sources[s - SETTINGS];
        if (source == FROM_DEFAULT) continue;
        // A flag that turns a file's scaler or cosine off takes the file's settings for it along.
        if ((s->traits & NEEDS_SCALER) && !loss_scaler &&
            source >= settings_source(settings, settings->recipe) &&
            source >= settings_source(settings, settings->recipes))
            return BAD_INPUT(error, "%s%s needs a recipe with a loss scaler, such as fp16_scaler",
                             setting_flag(s).text, source == FROM_FILE ? ", set in the config file," : "");
        if ((s->traits & NEEDS_COSINE) && !is_cosine(settings) &&
            source >= settings_source(settings, settings->schedule))
            return BAD_INPUT(error, "%s needs --schedule cosine", setting_flag(s).text);
    }
    return true;
}

bool settings_resolve(Settings *s, bool loss_scaler, Error *error) {
    if (!check_all_have_effect(s, loss_scaler, error) || !injection_check(s->inject, error)) return false;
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

// cJSON settles for 15 digits when they are nearly right. A setting has to read back as the same bits.
static cJSON *exact_number(double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.15g", value);
    if (strtod(digits, NULL) != value) snprintf(digits, sizeof digits, "%.17g", value);
    return cJSON_CreateRaw(digits);
}

static cJSON *value_to_json(const Setting *s, const void *member) {
    switch (s->kind) {
    case KIND_INTEGER: return exact_number((double)*(const int64_t *)member);
    case KIND_NUMBER: return exact_number(*(const double *)member);
    case KIND_BOOLEAN: return cJSON_CreateBool(*(const bool *)member);
    default: return *(const char *)member ? cJSON_CreateString(member) : cJSON_CreateNull();
    }
}

cJSON *settings_to_json(const Settings *settings, Command command, bool loss_scaler) {
    const unsigned left_out = UNRECORDED | (command == COMMAND_COMPARE ? PER_RUN : 0) |
                              (loss_scaler ? 0 : NEEDS_SCALER) | (is_cosine(settings) ? 0 : NEEDS_COSINE) |
                              (strcmp(settings->device, "cpu") == 0 ? 0 : CPU_ONLY);
    cJSON *json = cJSON_CreateObject();
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++)
        if (setting_in_command(s, command) && !(s->traits & left_out))
            cJSON_AddItemToObject(json, s->key, value_to_json(s, (const char *)settings + s->offset));
    return json;
}

// From flags and config files to Settings.
#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "kernels/numerics/scalar.h"
#include "src/settings/table.h"

bool list_next(const char **cursor, Text item) {
    if (!*cursor) return false;
    const char *start = *cursor + strspn(*cursor, " ");
    size_t length = strcspn(start, ",");
    *cursor = start[length] ? start + length + 1 : NULL;
    while (length > 0 && start[length - 1] == ' ') length--;
    snprintf(item, sizeof(Text), "%.*s", (int)length, start);
    return true;
}

static void *member_of(Settings *settings, const Setting *s) { return (char *)settings + s->offset; }

// In the functions below, `where` is the flag, or the file and key, as an error should name it.
static bool set_number(Settings *settings, const Setting *s, double value, const char *where, Error *error) {
    const bool above = s->traits & ABOVE_MIN, below = s->traits & BELOW_MAX;
    if (!((above ? value > s->min : value >= s->min) && (below ? value < s->max : value <= s->max)))
        return BAD_INPUT(error, "%s must be %s %.15g and %s %.15g, not %.15g", where,
                         above ? "above" : "at least", s->min, below ? "below" : "at most", s->max, value);
    if (s->kind == KIND_NUMBER) {
        *(double *)member_of(settings, s) = value;
    } else {
        if (value != floor(value))
            return BAD_INPUT(error, "%s must be a whole number, not %.15g", where, value);
        *(int64_t *)member_of(settings, s) = (int64_t)value;
    }
    return true;
}

static bool set_choice(char *member, const Setting *s, const char *text, const char *where, Error *error) {
    for (const char *choice = s->value; *choice; choice += *choice == '|') {
        const size_t length = strcspn(choice, "|");
        if (strlen(text) == length && strncasecmp(text, choice, length) == 0) {
            snprintf(member, sizeof(Text), "%.*s", (int)length, choice);
            return true;
        }
        choice += length;
    }
    return BAD_INPUT(error, "%s must be one of %s, not '%s'", where, s->value, text);
}

static bool set_from_text(Settings *settings, const Setting *s, const char *text, const char *where,
                          Error *error) {
    switch (s->kind) {
    case KIND_INTEGER:
    case KIND_NUMBER: {
        char *end;
        const double value = strtod(text, &end);
        if (end == text || *end) return BAD_INPUT(error, "%s must be a number, not '%s'", where, text);
        return set_number(settings, s, value, where, error);
    }
    case KIND_BOOLEAN: *(bool *)member_of(settings, s) = strcmp(text, "on") == 0; return true;
    case KIND_CHOICE: return set_choice(member_of(settings, s), s, text, where, error);
    default:
        if (!*text && !(s->traits & OPTIONAL)) return BAD_INPUT(error, "%s must not be empty", where);
        if (snprintf(member_of(settings, s), sizeof(Text), "%s", text) < (int)sizeof(Text)) return true;
        return BAD_INPUT(error, "%s is longer than the limit of %zu bytes", where, sizeof(Text) - 1);
    }
}

bool settings_set_item(Settings *settings, double *member, const char *item, const char *flag, Error *error) {
    char where[64];
    snprintf(where, sizeof where, "each item of %s", flag);
    return set_from_text(settings, setting_of(settings, member), item, where, error);
}

// Levenshtein's distance to a short name, blind to letter case and to - against _.
static size_t edit_distance(const char *typed, const char *key) {
    size_t row[sizeof(Flag) + 1] = {0};
    const size_t length = strlen(key);
    for (size_t j = 0; j <= length; j++) row[j] = j;
    for (; *typed; typed++) {
        const int letter = *typed == '-' ? '_' : tolower((unsigned char)*typed);
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            const size_t replace = diagonal + (letter != key[j - 1]);
            const size_t skip = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = replace < skip ? replace : skip;
        }
    }
    return row[length];
}

// The cost of a name's difference, relative to its length: short names are not near everything.
static double distance(const char *typed, const char *key) {
    const bool contained =
        strlen(typed) >= 3 && (strstr(key, typed) || (strlen(key) >= 4 && strstr(typed, key)));
    return (double)edit_distance(typed, key) / (double)(strlen(typed) + strlen(key)) / (contained ? 2 : 1);
}

static const Setting *nearest_setting(const char *typed) {
    const Setting *nearest = SETTINGS;
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++)
        if (distance(typed, s->key) < distance(typed, nearest->key)) nearest = s;
    return nearest;
}

static bool check_command(const Setting *s, Command command, const char *where, Error *error) {
    Command owner = COMMAND_TRAIN;
    while (!setting_in_command(s, owner)) owner <<= 1;
    return setting_in_command(s, command) ||
           BAD_INPUT(error, "%s belongs to `train_gpt %s`", where, command_name(owner));
}

// A JSON array of names or numbers is the list that a flag spells with commas.
static bool set_from_array(Settings *settings, const Setting *s, const cJSON *array, const char *where,
                           Error *error) {
    char list[sizeof(Text) + 1] = ""; // one more than fits, so that too long a list is refused as such
    const cJSON *item;
    cJSON_ArrayForEach (item, array) {
        const size_t used = strlen(list);
        if (cJSON_IsString(item))
            snprintf(list + used, sizeof list - used, "%s%s", used ? "," : "", item->valuestring);
        else if (cJSON_IsNumber(item))
            snprintf(list + used, sizeof list - used, "%s%.15g", used ? "," : "", item->valuedouble);
        else
            return BAD_INPUT(error, "%s may hold only names and numbers", where);
    }
    return set_from_text(settings, s, list, where, error);
}

static bool set_from_json(Settings *settings, const Setting *s, const cJSON *value, const char *where,
                          Error *error) {
    if (s->kind == KIND_BOOLEAN) {
        if (!cJSON_IsBool(value)) return BAD_INPUT(error, "%s must be true or false", where);
        return set_from_text(settings, s, cJSON_IsTrue(value) ? "on" : "off", where, error);
    }
    if (s->kind == KIND_INTEGER || s->kind == KIND_NUMBER) {
        if (!cJSON_IsNumber(value)) return BAD_INPUT(error, "%s must be a number, without quotes", where);
        return set_number(settings, s, value->valuedouble, where, error);
    }
    if (s->kind == KIND_LIST && cJSON_IsArray(value)) return set_from_array(settings, s, value, where, error);
    if (s->kind == KIND_LIST && cJSON_IsNumber(value)) {
        char number[32];
        snprintf(number, sizeof number, "%.15g", value->valuedouble);
        return set_from_text(settings, s, number, where, error);
    }
    if (!cJSON_IsString(value))
        return BAD_INPUT(error, "%s must be %s", where,
                         s->kind == KIND_LIST ? "a list or a string" : "a string");
    return set_from_text(settings, s, value->valuestring, where, error);
}

static bool apply_config(Settings *settings, Command command, const cJSON *config, const char *path,
                         Error *error) {
    const cJSON *value;
    cJSON_ArrayForEach (value, config) {
        if (strcmp(value->string, "about") == 0) continue;
        const Setting *s = nearest_setting(value->string);
        if (strcmp(s->key, value->string) != 0)
            return BAD_INPUT(error, "%s: unknown key \"%.100s\"; did you mean \"%s\"?", path, value->string,
                             s->key);
        char where[PATH_SIZE];
        snprintf(where, sizeof where, "%s: \"%s\"", path, s->key);
        if (cJSON_GetObjectItemCaseSensitive(config, s->key) != value)
            return BAD_INPUT(error, "%s appears twice", where);
        // A run's config also serves the commands that train nothing.
        if (cJSON_IsNull(value) || (command >= COMMAND_BENCH && !setting_in_command(s, command))) continue;
        if (!check_command(s, command, where, error) || !set_from_json(settings, s, value, where, error))
            return false;
        settings->sources[s - SETTINGS] = FROM_FILE;
    }
    return true;
}

static bool read_config(Settings *settings, Command command, const char *path, Error *error) {
    cJSON *config;
    if (!json_read_object(&config, path, error)) return false;
    const bool applied = apply_config(settings, command, config, path, error);
    cJSON_Delete(config);
    return applied;
}

static size_t size_of(const Setting *s) {
    return s->kind == KIND_BOOLEAN ? sizeof(bool) : s->kind <= KIND_NUMBER ? sizeof(double) : sizeof(Text);
}

bool settings_adopt(Settings *settings, const cJSON *json, const char *path, Error *error) {
    Settings saved = {0};
    if (!apply_config(&saved, COMMAND_TRAIN, json, path, error)) return false;
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++) {
        if (saved.sources[s - SETTINGS] == FROM_DEFAULT || (s->traits & UNRECORDED)) continue;
        void *mine = member_of(settings, s);
        const void *theirs = member_of(&saved, s);
        if (settings->sources[s - SETTINGS] < FROM_SAVED) {
            memcpy(mine, theirs, size_of(s));
            settings->sources[s - SETTINGS] = FROM_SAVED;
        } else if ((s->traits & FIXED) &&
                   (s->kind > KIND_BOOLEAN ? strcmp(mine, theirs) : memcmp(mine, theirs, size_of(s))) != 0) {
            char *value = cJSON_PrintUnformatted(json_member(json, s->key));
            error_set(error, STATUS_BAD_INPUT,
                      "%s differs from the %.100s in %s, and a resumed run cannot change it",
                      setting_flag(s).text, value ? value : "value", path);
            cJSON_free(value);
            return false;
        }
    }
    return true;
}

void settings_fill(Settings *settings, const char *json) {
    cJSON *values = cJSON_Parse(json);
    Error never;
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++) {
        const cJSON *value = json_member(values, s->key);
        Source *source = &settings->sources[s - SETTINGS];
        if (value && *source == FROM_DEFAULT && set_from_json(settings, s, value, s->key, &never))
            *source = FROM_PRESET;
    }
    cJSON_Delete(values);
}

// One flag, with its value. `setting` is NULL for --config.
typedef struct {
    const Setting *setting;
    const char *value;
} Argument;

static bool find_flag(Argument *argument, const char *name, Error *error) {
    *argument = (Argument){0};
    if (strcmp(name, "--config") == 0) return true;
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++) {
        const Flag flag = setting_flag(s);
        const bool negated =
            s->kind == KIND_BOOLEAN && strncmp(name, "--no-", 5) == 0 && strcmp(name + 4, flag.text + 1) == 0;
        if (!negated && strcmp(name, flag.text) != 0) continue;
        *argument = (Argument){s, s->kind != KIND_BOOLEAN ? NULL : negated ? "off" : "on"};
        return true;
    }
    if (name[0] != '-')
        return BAD_INPUT(
            error, "unexpected argument '%s'; flags start with --, and a text or a pattern needs quotes",
            name);
    const char *typed = name + strspn(name, "-");
    const bool negated = strncmp(typed, "no-", 3) == 0;
    const Setting *nearest = nearest_setting(negated ? typed + 3 : typed);
    if (distance(typed, "config") < distance(typed, nearest->key))
        return BAD_INPUT(error, "unknown flag %s; did you mean --config?", name);
    return BAD_INPUT(error, "unknown flag %s; did you mean --%s%s?", name,
                     negated && nearest->kind == KIND_BOOLEAN ? "no-" : "", setting_flag(nearest).text + 2);
}

// Takes "--flag", "--flag VALUE" or "--flag=VALUE" from the front of the NULL-terminated list.
static bool next_argument(Argument *argument, char ***rest, Error *error) {
    const char *word = *(*rest)++, *equals = strchr(word, '=');
    char name[128];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    if (!find_flag(argument, name, error)) return false;
    if (argument->value)
        return !equals || BAD_INPUT(error, "%s takes no value; its opposite is the --no- form", name);
    if (!equals && (!**rest || strncmp(**rest, "--", 2) == 0))
        return BAD_INPUT(error, "%s needs a value", name);
    argument->value = equals ? equals + 1 : *(*rest)++;
    return true;
}

bool settings_parse(Settings *settings, Command command, char **arguments, Error *error) {
    memset(settings, 0, sizeof *settings);
    for (const Setting *s = SETTINGS; s < SETTINGS + SETTING_COUNT; s++)
        if (s->fallback[0] != '[' && !set_from_text(settings, s, s->fallback, s->key, error)) return false;

    Argument a;
    for (char **rest = arguments; *rest;) {
        if (!next_argument(&a, &rest, error)) return false;
        if (!a.setting && !read_config(settings, command, a.value, error)) return false;
    }
    for (char **rest = arguments; *rest && next_argument(&a, &rest, error);) {
        if (!a.setting) continue;
        const Flag flag = setting_flag(a.setting);
        if (!check_command(a.setting, command, flag.text, error)) return false;
        if (!set_from_text(settings, a.setting, a.value, flag.text, error)) return false;
        settings->sources[a.setting - SETTINGS] = FROM_FLAG;
    }
    return true;
}

#include "src/settings/sweep.h"

#include <stdlib.h>

#include "src/base/point.h"
#include "src/settings/recipe_list.h"
#include "src/settings/table.h"

enum { MAX_POINTS = 1024 };

static bool find_setting(const Setting **found, const Settings *s, char *key, Error *error) {
    key += strspn(key, "- ");
    for (char *c = key; *c; c++)
        if (*c == '-') *c = '_';
    const Setting *row = *found = setting_from_key(key), *nearest = nearest_setting(key, COMMAND_TRAIN);
    if (!row && nearest)
        return BAD_INPUT(error, "--sweep: unknown setting '%.100s'; did you mean %s?", key,
                         nearest->field.key);
    if (!row) return BAD_INPUT(error, "--sweep: unknown setting '%.100s'; --help-all lists them", key);
    if (row == setting_of(s, s->recipe) || row == setting_of(s, &s->train.seed))
        return BAD_INPUT(error, "--sweep cannot vary %s, since --%ss does", key, key);
    if (!(row->commands & COMMAND_TRAIN) || (row->traits & UNRECORDED) || row == setting_of(s, s->branch))
        return BAD_INPUT(error, "--sweep cannot vary %s, which is no setting of the training", key);
    return true;
}

static bool add_value(cJSON *axis, const Setting *row, const char *text, Error *error) {
    char where[96];
    snprintf(where, sizeof where, "each value of --sweep %s", row->field.key);
    Field alone = row->field;
    alone.offset = 0;
    alignas(double) Text member;
    if (!field_set_text(member, &alone, text, where, error)) return false;
    cJSON *value = alone.kind == FIELD_TEXT || alone.kind == FIELD_LIST ? cJSON_CreateString(member)
                                                                        : field_to_json(member, &alone);
    if (cJSON_IsRaw(value)) { // An exact number is held as its text.
        cJSON *number = cJSON_Parse(value->valuestring);
        cJSON_Delete(value);
        value = number;
    }
    cJSON_AddItemToArray(axis, value);
    for (const cJSON *earlier = axis->child; earlier != value; earlier = earlier->next)
        if (strcmp(point_value_name(earlier).text, point_value_name(value).text) == 0)
            return BAD_INPUT(error, "--sweep %s names %.100s twice", row->field.key, text);
    if (cJSON_GetArraySize(axis) <= MAX_ITEMS) return true;
    return BAD_INPUT(error, "--sweep %s takes at most %d values", row->field.key, MAX_ITEMS);
}

// Each row of a comparison has its loss shrink already, so that sweep is another spelling of --shrinks.
static bool sweep_shrinks(Settings *s, const char *values, Error *error) {
    Source *source = &s->sources[setting_index(setting_of(s, s->shrinks))];
    if (*source == settings_source(s, s->sweep) && strcmp(s->shrinks, values) != 0)
        return BAD_INPUT(error, "give --shrinks or --sweep loss_shrink, not both");
    if (*source > settings_source(s, s->sweep)) return true;
    snprintf(s->shrinks, sizeof s->shrinks, "%s", values);
    *source = settings_source(s, s->sweep);
    return true;
}

static bool add_axis(Sweep *sweep, Settings *s, char *line, Error *error) {
    char *values = strchr(line, '=');
    if (!values)
        return BAD_INPUT(error, "--sweep takes KEY=A,B,..., as in lr=1e-3,1e-2, and not '%.100s'", line);
    *values++ = '\0';
    const Setting *row;
    if (!find_setting(&row, s, line, error)) return false;
    if (row == setting_of(s, &s->train.loss_shrink)) return sweep_shrinks(s, values, error);
    const char *key = row->field.key;
    const Source single = s->sources[setting_index(row)], swept = settings_source(s, s->sweep);
    if (single == swept || (single > swept && *s->resume))
        return BAD_INPUT(error, "give %s or --sweep %s, not both", field_flag(&row->field).text, key);
    if (single > swept) return true; // A flag wins over a config file's sweep.
    if (json_member(sweep->axes, key)) return BAD_INPUT(error, "--sweep names %s twice", key);
    cJSON *axis = cJSON_AddArrayToObject(sweep->axes, key);
    Text item;
    for (const char *cursor = values; list_next_name(&cursor, item);)
        if (!add_value(axis, row, item, error)) return false;
    sweep->count *= cJSON_GetArraySize(axis);
    if (cJSON_GetArraySize(sweep->axes) <= MAX_SWEPT_KEYS && sweep->count <= MAX_POINTS) return true;
    return BAD_INPUT(error, "a sweep has at most %d settings and %d points", MAX_SWEPT_KEYS, MAX_POINTS);
}

int sweep_stride(const cJSON *axis) {
    int stride = 1;
    for (const cJSON *later = axis->next; later; later = later->next) stride *= cJSON_GetArraySize(later);
    return stride;
}

bool sweep_parse(Sweep *sweep, Settings *s, Error *error) {
    *sweep = (Sweep){.axes = cJSON_CreateObject(), .count = 1};
    Text line;
    for (const char *cursor = s->sweep; line_next(&cursor, line);)
        if (!add_axis(sweep, s, line, error)) return false;
    sweep->points = allocate((size_t)sweep->count, sizeof(cJSON *));
    for (int i = 0; i < sweep->count; i++) {
        sweep->points[i] = cJSON_CreateObject();
        for (const cJSON *axis = sweep->axes->child; axis; axis = axis->next) {
            const cJSON *value = cJSON_GetArrayItem(axis, i / sweep_stride(axis) % cJSON_GetArraySize(axis));
            cJSON_AddItemToObject(sweep->points[i], axis->string, cJSON_Duplicate(value, true));
        }
    }
    return true;
}

void sweep_free(Sweep *sweep) {
    for (int i = 0; sweep->points && i < sweep->count; i++) cJSON_Delete(sweep->points[i]);
    free(sweep->points);
    cJSON_Delete(sweep->axes);
}

void sweep_apply(Settings *s, const cJSON *point) {
    Error never; // The values have been checked.
    for (const cJSON *value = point->child; value; value = value->next) {
        const Setting *row = setting_from_key(value->string);
        field_set_json(s, &row->field, value, value->string, &never);
        s->sources[setting_index(row)] = FROM_SWEEP;
    }
}

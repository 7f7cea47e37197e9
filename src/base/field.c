#include "src/base/field.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static void *member_of(const void *record, const Field *f) { return (char *)record + f->offset; }

static size_t size_of(const Field *f) {
    switch (f->kind) {
    case FIELD_INTEGER: return sizeof(int64_t);
    case FIELD_NUMBER: return sizeof(double);
    case FIELD_BOOLEAN: return sizeof(bool);
    case FIELD_CHOICE: return sizeof(int);
    default: return sizeof(Text);
    }
}

static bool set_number(void *member, const Field *f, double value, const char *where, Error *error) {
    const bool high_enough = f->above_min ? value > f->min : value >= f->min;
    const bool low_enough = f->below_max ? value < f->max : value <= f->max;
    if (!high_enough || !low_enough)
        return BAD_INPUT(error, "%s must be %s %.15g and %s %.15g, not %.15g", where,
                         f->above_min ? "above" : "at least", f->min, f->below_max ? "below" : "at most",
                         f->max, value);
    if (f->kind == FIELD_INTEGER && value != floor(value))
        return BAD_INPUT(error, "%s must be a whole number, not %.15g", where, value);
    if (f->kind == FIELD_INTEGER)
        *(int64_t *)member = (int64_t)value;
    else
        *(double *)member = value;
    return true;
}

static bool set_choice(int *member, const Field *f, const char *text, const char *where, Error *error) {
    for (const Choice *c = f->choices; c->name; c++) {
        if (strcasecmp(text, c->name) != 0) continue;
        *member = c->value;
        return true;
    }
    return BAD_INPUT(error, "%s must be one of %s, not '%s'", where, choice_list(f->choices).text, text);
}

static bool set_boolean(bool *member, const char *text, const char *where, Error *error) {
    static const Choice WORDS[] = {{"on", 1}, {"off", 0}, {"true", 1}, {"false", 0}, {"1", 1}, {"0", 0}, {0}};
    int value = 0;
    if (!set_choice(&value, &(Field){.choices = WORDS}, text, where, error)) return false;
    *member = value;
    return true;
}

bool field_set_text(void *record, const Field *f, const char *text, const char *where, Error *error) {
    void *member = member_of(record, f);
    switch (f->kind) {
    case FIELD_INTEGER:
    case FIELD_NUMBER: {
        char *end;
        const double value = strtod(text, &end);
        if (end == text || *end) return BAD_INPUT(error, "%s must be a number, not '%s'", where, text);
        return set_number(member, f, value, where, error);
    }
    case FIELD_BOOLEAN: return set_boolean(member, text, where, error);
    case FIELD_CHOICE: return set_choice(member, f, text, where, error);
    default:
        if (!*text && !f->may_be_empty) return BAD_INPUT(error, "%s must not be empty", where);
        if (strlen(text) >= sizeof(Text))
            return BAD_INPUT(error, "%s is longer than the limit of %zu bytes", where, sizeof(Text) - 1);
        snprintf(member, sizeof(Text), "%s", text);
        return true;
    }
}

static bool append_item(char *list, size_t size, const cJSON *item, const Field *f) {
    const size_t used = strlen(list);
    const char *separator = !used ? "" : f->kind == FIELD_LINES ? "\n" : ",";
    if (cJSON_IsString(item)) snprintf(list + used, size - used, "%s%s", separator, item->valuestring);
    if (cJSON_IsNumber(item)) snprintf(list + used, size - used, "%s%.15g", separator, item->valuedouble);
    return cJSON_IsString(item) || cJSON_IsNumber(item);
}

static bool set_list(void *record, const Field *f, const cJSON *value, const char *where, Error *error) {
    char list[sizeof(Text) + 1] = ""; // The extra byte lets too long a list be refused as such.
    const cJSON *item;
    if (cJSON_IsArray(value)) {
        cJSON_ArrayForEach (item, value)
            if (!append_item(list, sizeof list, item, f))
                return BAD_INPUT(error, "%s may hold only names and numbers", where);
    } else if (!append_item(list, sizeof list, value, f)) {
        return BAD_INPUT(error, "%s must be a list or a string", where);
    }
    return field_set_text(record, f, list, where, error);
}

bool field_set_json(void *record, const Field *f, const cJSON *value, const char *where, Error *error) {
    switch (f->kind) {
    case FIELD_INTEGER:
    case FIELD_NUMBER:
        if (!cJSON_IsNumber(value)) return BAD_INPUT(error, "%s must be a number, without quotes", where);
        return set_number(member_of(record, f), f, value->valuedouble, where, error);
    case FIELD_BOOLEAN:
        if (!cJSON_IsBool(value)) return BAD_INPUT(error, "%s must be true or false", where);
        return field_set_text(record, f, cJSON_IsTrue(value) ? "on" : "off", where, error);
    case FIELD_LIST:
    case FIELD_LINES: return set_list(record, f, value, where, error);
    default:
        if (!cJSON_IsString(value)) return BAD_INPUT(error, "%s must be a string", where);
        return field_set_text(record, f, value->valuestring, where, error);
    }
}

void field_set_default(void *record, const Field *f) {
    if (f->fallback[0] == '[') return;
    Error error;
    const bool valid = field_set_text(record, f, f->fallback, f->key, &error);
    assert(valid);
    (void)valid;
}

static cJSON *text_or_null(const char *text) {
    return text && *text ? cJSON_CreateString(text) : cJSON_CreateNull();
}

static cJSON *lines_to_json(const char *text) {
    cJSON *lines = *text ? cJSON_CreateArray() : cJSON_CreateNull();
    Text line;
    while (line_next(&text, line)) cJSON_AddItemToArray(lines, cJSON_CreateString(line));
    return lines;
}

cJSON *field_to_json(const void *record, const Field *f) {
    const void *member = member_of(record, f);
    switch (f->kind) {
    case FIELD_INTEGER: return json_exact_number((double)*(const int64_t *)member);
    case FIELD_NUMBER: return json_exact_number(*(const double *)member);
    case FIELD_BOOLEAN: return cJSON_CreateBool(*(const bool *)member);
    case FIELD_CHOICE: return text_or_null(choice_name(f->choices, *(const int *)member));
    case FIELD_LINES: return lines_to_json(member);
    default: return text_or_null(member);
    }
}

bool field_equal(const void *record, const void *other, const Field *f) {
    const void *a = member_of(record, f), *b = member_of(other, f);
    return (size_of(f) == sizeof(Text) ? strcmp(a, b) : memcmp(a, b, size_of(f))) == 0;
}

void field_copy(void *to, const void *from, const Field *f) {
    memcpy(member_of(to, f), member_of(from, f), size_of(f));
}

Flag field_flag(const Field *f) {
    Flag flag;
    snprintf(flag.text, sizeof flag.text, "--%s", f->key);
    for (char *c = flag.text; *c; c++)
        if (*c == '_') *c = '-';
    return flag;
}

Flag flag_spelling(const cJSON *value) {
    Flag text;
    if (cJSON_IsNumber(value))
        snprintf(text.text, sizeof text.text, "%.15g", value->valuedouble);
    else
        snprintf(text.text, sizeof text.text, "%s",
                 value->valuestring    ? value->valuestring
                 : cJSON_IsTrue(value) ? "on"
                                       : "off");
    return text;
}

Flag field_value_text(const void *record, const Field *f) {
    cJSON *value = field_to_json(record, f);
    const Flag text = flag_spelling(value);
    cJSON_Delete(value);
    return text;
}

Flag field_flag_with_value(const void *record, const Field *f) {
    const Flag name = field_flag(f);
    Flag flag;
    if (f->kind == FIELD_BOOLEAN)
        snprintf(flag.text, sizeof flag.text, "--%s%.60s", *(const bool *)member_of(record, f) ? "" : "no-",
                 name.text + 2);
    else
        snprintf(flag.text, sizeof flag.text, "%.60s %.60s", name.text, field_value_text(record, f).text);
    return flag;
}

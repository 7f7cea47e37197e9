// JSON files, through cJSON. It prints a non-finite number as null, so all output is strict JSON.
#pragma once

#include <cjson/cJSON.h>

#include "src/base/outputs.h"

// A path may hold bytes that are not UTF-8. As in Python, the byte 0xE9 is then written \udce9, and read
// back. The caller frees the text.
char *json_to_text(const cJSON *, bool indented);
// Returns NULL if the text is NULL or not JSON.
cJSON *json_from_text(const char *);

// The file must hold one object, of at most 1 MB. The caller deletes it.
bool json_read_object(cJSON **, const char *path, Error *);
bool json_read_large_object(cJSON **, const char *path, size_t limit, const char *limit_text, Error *);

// These take the value over, and delete it.
bool json_write_file(const char *path, cJSON *, Error *);
bool json_write_new_file(const char *path, cJSON *, bool overwrite, Error *);
bool json_write_line(FILE *, cJSON *);
void json_print(cJSON *);

static inline cJSON *json_member(const cJSON *object, const char *key) {
    return cJSON_GetObjectItemCaseSensitive(object, key);
}

// Returns "" for a member that is there but is no string.
static inline const char *json_text_or(const cJSON *object, const char *key, const char *fallback) {
    const cJSON *member = json_member(object, key);
    return !member ? fallback : cJSON_IsString(member) ? member->valuestring : "";
}

static inline const char *json_text(const cJSON *object, const char *key) {
    return json_text_or(object, key, "");
}

// Returns NaN for a member that is missing or is no number. It also reads a `json_exact_number`.
static inline double json_number(const cJSON *object, const char *key) {
    const cJSON *member = json_member(object, key);
    return cJSON_IsRaw(member) ? member->valuedouble : cJSON_GetNumberValue(member);
}

static inline cJSON *json_append_object(cJSON *array) {
    cJSON *object = cJSON_CreateObject();
    cJSON_AddItemToArray(array, object);
    return object;
}

// cJSON settles for 15 digits when they are nearly right. This reads back as the same bits, or is null.
cJSON *json_exact_number(double);

// Returns the value of a whole number from 0 to 2^53, or -1 for anything else.
int64_t json_count(const cJSON *);

// JSON files, through cJSON. It prints a non-finite number as null, so all output is strict JSON.
#pragma once

#include <cjson/cJSON.h>

#include "src/files.h"

// The file must hold one object, of at most 1 MB. The caller deletes it.
bool json_read_object(cJSON **, const char *path, Error *);

// These take the value over, and delete it.
bool json_write_file(const char *path, cJSON *, Error *);
bool json_write_line(FILE *, cJSON *);
void json_print(cJSON *);

static inline cJSON *json_member(const cJSON *object, const char *key) {
    return cJSON_GetObjectItemCaseSensitive(object, key);
}

static inline cJSON *json_append_object(cJSON *array) {
    cJSON *object = cJSON_CreateObject();
    cJSON_AddItemToArray(array, object);
    return object;
}

// cJSON settles for 15 digits when they are nearly right. This reads back as the same bits, or is null.
cJSON *json_exact_number(double);

// The value of a whole number from 0 to 2^53, or -1 for anything else.
int64_t json_count(const cJSON *);

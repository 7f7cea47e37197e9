#include "src/base/json.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool parse_object(cJSON **json, Bytes bytes, const char *path, Error *error) {
    if (strlen(bytes.data) != bytes.size)
        return BAD_INPUT(error, "%s is not UTF-8 text; save it as UTF-8", path);
    if (!bytes.data[strspn(bytes.data, " \t\r\n")]) return BAD_INPUT(error, "%s is empty", path);
    const char *stop = bytes.data;
    *json = cJSON_ParseWithOpts(bytes.data, &stop, true);
    if (cJSON_IsObject(*json)) return true;
    if (*json) {
        cJSON_Delete(*json);
        *json = NULL;
        return BAD_INPUT(error, "%s must hold one JSON object, such as {\"steps\": 100}", path);
    }
    int line = 1;
    for (const char *c = bytes.data; c < stop; c++) line += *c == '\n';
    return BAD_INPUT(error,
                     "%s is not valid JSON, at line %d (JSON has no comments, single quotes or trailing "
                     "commas, and \\ is written \\\\)",
                     path, line);
}

bool json_read_object(cJSON **json, const char *path, Error *error) {
    return json_read_large_object(json, path, 1000000, "1 MB", error);
}

bool json_read_large_object(cJSON **json, const char *path, size_t limit, const char *limit_text,
                            Error *error) {
    Bytes bytes;
    if (!file_read(&bytes, path, limit, limit_text, error)) return false;
    const bool parsed = parse_object(json, bytes, path, error);
    free(bytes.data);
    return parsed;
}

static bool write_text(FILE *stream, cJSON *json, bool indented) {
    char *text = indented ? cJSON_Print(json) : cJSON_PrintUnformatted(json);
    const bool written = text && fprintf(stream, "%s\n", text) >= 0 && fflush(stream) == 0;
    cJSON_free(text);
    cJSON_Delete(json);
    return written;
}

bool json_write_file(const char *path, cJSON *json, Error *error) {
    AtomicFile file;
    if (!atomic_file_open(&file, path, error)) {
        cJSON_Delete(json);
        return false;
    }
    if (write_text(file.stream, json, true)) return atomic_file_commit(&file, error);
    write_failed(path, error);
    atomic_file_discard(&file);
    return false;
}

bool json_write_line(FILE *stream, cJSON *json) { return write_text(stream, json, false); }

void json_print(cJSON *json) { write_text(stdout, json, true); }

cJSON *json_exact_number(double value) {
    if (!isfinite(value)) return cJSON_CreateNull();
    char digits[32];
    snprintf(digits, sizeof digits, "%.15g", value);
    if (strtod(digits, NULL) != value) snprintf(digits, sizeof digits, "%.17g", value);
    return cJSON_CreateRaw(digits);
}

int64_t json_count(const cJSON *json) {
    if (!cJSON_IsNumber(json)) return -1;
    const double value = json->valuedouble;
    return value >= 0 && value <= 0x1p53 && value == floor(value) ? (int64_t)value : -1;
}

#include "src/base/point.h"

#include <ctype.h>
#include <string.h>

#include "src/base/sha256.h"

enum { LONGEST_VALUE = 24 };

Flag point_value_name(const cJSON *value) {
    Flag name = flag_spelling(value);
    bool plain = strlen(name.text) <= LONGEST_VALUE;
    for (const char *c = name.text; *c; c++) plain &= isalnum((unsigned char)*c) || strchr("+-._@", *c);
    if (plain) return name;
    Sha256 *hash = sha256_begin();
    sha256_add(hash, value->valuestring, strlen(value->valuestring));
    snprintf(name.text, sizeof name.text, "%.8s", sha256_end(hash).text);
    return name;
}

static Path join(const cJSON *point, const char *before, const char *between, Flag (*spell)(const cJSON *)) {
    Path all = {""};
    const cJSON *value;
    cJSON_ArrayForEach (value, point) {
        const size_t used = strlen(all.text);
        snprintf(all.text + used, PATH_SIZE - used, "%s%s%s%s", before, value->string, between,
                 spell(value).text);
    }
    return all;
}

Path point_words(const cJSON *point) { return join(point, ", ", " ", flag_spelling); }
Path point_suffix(const cJSON *point) { return join(point, "_", "=", point_value_name); }

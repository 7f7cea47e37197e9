#include "src/injection.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "src/settings.h"

#define KIND "overflow@"

static bool has_kind(const char *item) { return strncmp(item, KIND, strlen(KIND)) == 0; }

static bool parse_steps(int64_t *first, int64_t *last, const char *item) {
    if (has_kind(item)) item += strlen(KIND);
    char *end;
    *first = *last = strtoll(item, &end, 10);
    if (end[0] == '-' && isdigit((unsigned char)end[1])) *last = strtoll(end + 1, &end, 10);
    return *end == '\0' && *first >= 1 && *last >= *first;
}

bool injection_check(const char *list, Error *error) {
    Text item;
    int64_t first, last;
    for (const char *cursor = *list ? list : NULL; list_next(&cursor, item);)
        if (!has_kind(list) || !parse_steps(&first, &last, item))
            return BAD_INPUT(
                error, "--inject: '%.100s' is not " KIND "STEP or " KIND "FIRST-LAST, with steps from 1",
                item);
    return true;
}

bool injection_hits(const char *list, int64_t step) {
    Text item;
    int64_t first, last;
    for (const char *cursor = list; list_next(&cursor, item);)
        if (parse_steps(&first, &last, item) && first <= step && step <= last) return true;
    return false;
}

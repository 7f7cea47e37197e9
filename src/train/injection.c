#include "src/train/injection.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/text.h"

static const char *const PREFIXES[INJECT_KINDS] = {"overflow@", "spike@", "range@"};

typedef struct {
    InjectionKind kind; // INJECT_KINDS before the first item
    int64_t first, last, rank;
} Injection;

static bool parse_item(Injection *i, const char *item) {
    for (InjectionKind kind = 0; kind < INJECT_KINDS; kind++) {
        if (strncmp(item, PREFIXES[kind], strlen(PREFIXES[kind])) != 0) continue;
        i->kind = kind;
        item += strlen(PREFIXES[kind]);
        break;
    }
    char *end;
    i->first = strtoll(item, &end, 10);
    i->last = i->first;
    i->rank = ANY_RANK;
    if (end[0] == '-' && isdigit((unsigned char)end[1])) i->last = strtoll(end + 1, &end, 10);
    if (end[0] == '/' && isdigit((unsigned char)end[1]) && i->kind == INJECT_OVERFLOW)
        i->rank = strtoll(end + 1, &end, 10);
    return i->kind != INJECT_KINDS && *end == '\0' && i->first >= 1 && i->last >= i->first;
}

bool injection_check(const char *list, int rank_count, Error *error) {
    Text item;
    Injection i = {.kind = INJECT_KINDS};
    for (const char *cursor = *list ? list : NULL; list_next(&cursor, item);) {
        if (!parse_item(&i, item))
            return BAD_INPUT(
                error,
                "--inject: '%.100s' is not overflow@STEP, overflow@STEP/RANK, spike@STEP or range@STEP, "
                "where STEP counts from 1 and may be FIRST-LAST",
                item);
        if (rank_count != ANY_RANK && i.rank >= rank_count)
            return BAD_INPUT(error, "--inject: there is no rank %" PRId64 "; the last is %d", i.rank,
                             rank_count - 1);
    }
    return true;
}

bool injection_hits(const char *list, InjectionKind kind, int64_t step, int rank) {
    Text item;
    Injection i = {.kind = INJECT_KINDS};
    for (const char *cursor = list; list_next(&cursor, item);)
        if (parse_item(&i, item) && i.kind == kind && i.first <= step && step <= i.last &&
            (i.rank == ANY_RANK || rank == ANY_RANK || i.rank == rank))
            return true;
    return false;
}

bool injection_hits_between(const char *list, int64_t first, int64_t last) {
    Text item;
    Injection i = {.kind = INJECT_KINDS};
    for (const char *cursor = list; list_next(&cursor, item);)
        if (parse_item(&i, item) && i.first <= last && first <= i.last) return true;
    return false;
}

// --inject causes faults on purpose, to show and test the safeguards. It takes a list of KIND@STEP,
// KIND@FIRST-LAST or overflow@STEP/RANK. An item without a kind has that of the item before.
#pragma once

#include <stdint.h>

#include "kernels/error.h"

typedef enum { INJECT_OVERFLOW, INJECT_SPIKE, INJECT_RANGE, INJECT_KINDS } InjectionKind;
enum { ANY_RANK = -1 };

// `rank_count` is ANY_RANK where a rank that is not there is no mistake.
bool injection_check(const char *list, int rank_count, Error *);
bool injection_hits(const char *list, InjectionKind, int64_t step, int rank);
bool injection_hits_between(const char *list, int64_t first_step, int64_t last_step);

// The list of --inject: "overflow@4,overflow@9", or "overflow@4,9", or with ranges, "overflow@4-9".
#pragma once

#include <stdint.h>

#include "kernels/error.h"

bool injection_check(const char *list, Error *);

// For a list that has passed the check.
bool injection_hits(const char *list, int64_t step);

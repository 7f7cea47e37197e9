// cmocka, with the headers that it wants before it.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/numerics/scalar.h"

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define TEST(name) static void name(__attribute__((unused)) void **state)

// Unlike cmocka's own, it is in double and fails on a NaN.
#define assert_near(got, want, tolerance)                                                                    \
    do {                                                                                                     \
        const double got_ = (got), want_ = (want);                                                           \
        if (!(got_ == want_ || fabs(got_ - want_) <= (tolerance)))                                           \
            fail_msg("%s is %.17g, not %.17g", #got, got_, want_);                                           \
    } while (0)
#define assert_exactly(got, want) assert_near(got, want, 0)

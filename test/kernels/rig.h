// Runs a group of tests on every back end at hand, through the table of operations alone.
// Tensors have guard zones on both sides, checked after each test, and start out as NaN.
// The variable ONLY_TESTS picks tests by name, with * as a wildcard.
#pragma once

#include "kernels/backend.h"
#include "test/unit.h"

// The back end under test.
extern Backend *backend;

int rig_run(const char *group, const struct CMUnitTest *tests, size_t count);
int rig_setup(void **);
int rig_teardown(void **);
#define RIG_TEST(name) cmocka_unit_test_setup_teardown(name, rig_setup, rig_teardown)

// Frees everything, after checking the guards. For loops over many cases.
void rig_reset(void);

// Host memory that lasts until the reset.
double *host_zeros(int64_t count);
// Seeded values: uniform in [-bound, bound], and exact in `format`.
double *host_random(int64_t count, double bound, Format format);
uint64_t rig_random_below(uint64_t limit);

void *device_copy(const void *host, int64_t bytes);
void device_read(void *host, const void *from, int64_t bytes);

// With counts of its own.
Cast counted_cast(Format);
CastCounts counts_of(Cast);

// `values` may be NULL.
Tensor device_tensor(const double *values, int64_t rows, int64_t cols, Format);
float *device_floats(const double *values, int64_t count);
double *tensor_values(const Tensor *);
double *float_values(const float *from, int64_t count);

// Each element is within `slack`, plus half a gap of the tensor's format, of the wanted one.
void assert_tensor_near(const char *what, const Tensor *, const double *want, double slack);
void assert_floats_near(const char *what, const float *from, int64_t count, const double *want, double slack);

// The gap between 1 and the next value.
static inline double epsilon_of(Format f) { return ldexp(1, -format_mantissa_bits(f)); }
static inline double rounded(Format f, double value) { return format_round(f, (float)value, false); }

static const Format STORAGE_FORMATS[] = {FORMAT_FP32, FORMAT_FP16, FORMAT_BF16};
static const Format NARROW_FORMATS[] = {FORMAT_FP16, FORMAT_BF16, FORMAT_E4M3, FORMAT_E5M2};

// The back ends to test, defined by whichever file the test is linked with. False past the last.
// One that this machine cannot run comes back as NULL, with its name.
bool test_backend_open(int index, Backend **, const char **name);

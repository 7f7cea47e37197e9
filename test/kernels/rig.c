#include "test/kernels/rig.h"

#include <stdlib.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
#endif

#include "kernels/numerics/random.h"

enum { GUARD = ARENA_ALIGNMENT, GUARD_BYTE = 0xA5, MAX_BLOCKS = 512 };

Backend *backend;

static struct {
    char *arena;
    int64_t used;
    char *guards[2 * MAX_BLOCKS];
    void *host[MAX_BLOCKS];
    int guard_count, host_count;
    uint64_t draws;
    int index; // the index of the back end under test
} rig;

// The second term is for a test with several tensors of the back end's large size.
static int64_t arena_bytes(void) { return (48 << 20) + 18 * test_backend_large_tensor(); }

static void *host_bytes(int64_t bytes) {
    assert_true(rig.host_count < MAX_BLOCKS);
    return rig.host[rig.host_count++] = calloc((size_t)bytes + 1, 1);
}

double *host_zeros(int64_t count) { return host_bytes(count * (int64_t)sizeof(double)); }

uint64_t rig_random_below(uint64_t limit) { return random_bits(1, rig.draws++) % limit; }

double *host_random(int64_t count, double bound, Format format) {
    double *values = host_zeros(count);
    for (int64_t i = 0; i < count; i++)
        values[i] = rounded(format, (2 * random_uniform(1, rig.draws++) - 1) * bound);
    return values;
}

static void place_guard(char *at) {
    char pattern[GUARD];
    memset(pattern, GUARD_BYTE, GUARD);
    backend->upload(backend, at, pattern, GUARD);
    device_read(pattern, at, 1);          // the upload has to happen first
    ASAN_POISON_MEMORY_REGION(at, GUARD); // the poison catches reads too
    assert_true(rig.guard_count < 2 * MAX_BLOCKS);
    rig.guards[rig.guard_count++] = at;
}

void *device_copy(const void *host, int64_t bytes) {
    char *block = rig.arena + rig.used + GUARD;
    rig.used += round_up(bytes, ARENA_ALIGNMENT) + 2 * GUARD;
    assert_true(rig.used <= arena_bytes());
    place_guard(block - GUARD);
    place_guard(block + bytes);
    backend->upload(backend, block, host, bytes);
    return block;
}

void device_read(void *host, const void *from, int64_t bytes) {
    Error error;
    if (!backend->download(backend, host, from, bytes, &error)) fail_msg("%s", error.message);
}

static void free_all(void) {
    ASAN_UNPOISON_MEMORY_REGION(rig.arena, (size_t)rig.used);
    while (rig.host_count > 0) free(rig.host[--rig.host_count]);
    rig.used = rig.guard_count = 0;
}

void rig_reset(void) {
    ASAN_UNPOISON_MEMORY_REGION(rig.arena, (size_t)rig.used);
    for (int i = 0; i < rig.guard_count; i++) {
        unsigned char found[GUARD];
        device_read(found, rig.guards[i], GUARD);
        for (int b = 0; b < GUARD; b++)
            if (found[b] != GUARD_BYTE) fail_msg("written %s block %d", i % 2 ? "past" : "before", i / 2);
    }
    free_all();
}

Cast counted_cast(Format format) {
    const CastCounts zero = {0};
    return (Cast){format, device_copy(&zero, sizeof zero)};
}

CastCounts counts_of(Cast cast) {
    CastCounts counts;
    device_read(&counts, cast.counts, sizeof counts);
    return counts;
}

Tensor device_tensor(const double *values, int64_t rows, int64_t cols, Format format) {
    const int64_t bytes = rows * cols * format_bytes(format);
    void *codes = host_bytes(bytes);
    for (int64_t i = 0; i < rows * cols; i++) {
        const float value = values ? (float)values[i] : NAN;
        if (format_bytes(format) == 4)
            ((float *)codes)[i] = value;
        else
            format_store_code(format, codes, i, format_encode(format, value, false));
    }
    return tensor_of(device_copy(codes, bytes), rows, cols, counted_cast(format));
}

float *device_floats(const double *values, int64_t count) {
    return device_tensor(values, 1, count, FORMAT_FP32).data;
}

double *tensor_values(const Tensor *t) {
    const int64_t count = t->rows * t->cols, bytes = count * format_bytes(t->cast.format);
    void *codes = host_bytes(bytes);
    device_read(codes, t->data, bytes);
    double *values = host_zeros(count);
    for (int64_t i = 0; i < count; i++) values[i] = format_load(t->cast.format, codes, i);
    return values;
}

double *float_values(const float *from, int64_t count) {
    const Tensor t = fp32_tensor((float *)from, 1, count);
    return tensor_values(&t);
}

void assert_tensor_near(const char *what, const Tensor *t, const double *want, double slack) {
    const Format f = t->cast.format;
    const double *got = tensor_values(t), min_normal = float_from_bits(format_min_normal_bits(f));
    for (int64_t i = 0; i < t->rows * t->cols; i++) {
        const double half_ulp = ldexp(epsilon_of(f) / 2, ilogb(fmax(fabs(want[i]) + slack, min_normal)));
        if (got[i] != want[i] && !(fabs(got[i] - want[i]) <= slack + half_ulp))
            fail_msg("%s [%d, %d] in format %x: element (%d, %d) is %.9g, not %.9g", what, (int)t->rows,
                     (int)t->cols, f, (int)(i / t->cols), (int)(i % t->cols), got[i], want[i]);
    }
}

void assert_floats_near(const char *what, const float *from, int64_t count, const double *want,
                        double slack) {
    const Tensor t = fp32_tensor((float *)from, 1, count);
    assert_tensor_near(what, &t, want, slack);
}

static bool reserve_arena(void) {
    const Extents extents = {.rows = 2100,
                             .context = 200,
                             .width = 320,
                             .heads = 2,
                             .head_size = 160,
                             .vocab = 1500,
                             .widest_layer = 1100};
    Error error;
    if (backend->reserve(backend, (void **)&rig.arena, arena_bytes(), &extents, &error)) return true;
    puts(error.message);
    return false;
}

// A back end stays failed, so the test after a failure gets a new one.
int rig_setup(__attribute__((unused)) void **state) {
    free_all(); // a failed test may have left its memory
    rig.draws = 0;
    char any;
    Error error;
    if (backend->download(backend, &any, rig.arena, 1, &error)) return 0;
    const char *name;
    backend->close(backend);
    return !(test_backend_open(rig.index, &backend, &name) && reserve_arena());
}

int rig_teardown(__attribute__((unused)) void **state) {
    rig_reset();
    return 0;
}

int rig_run(const char *group, const struct CMUnitTest *tests, size_t count) {
    setvbuf(stdout, NULL, _IOLBF, 0); // so that a crash or a hang shows where it was
    if (getenv("ONLY_TESTS")) cmocka_set_test_filter(getenv("ONLY_TESTS"));
    int failures = 0;
    const char *name;
    for (rig.index = 0; test_backend_open(rig.index, &backend, &name); rig.index++) {
        printf("%s on %s%s\n", group, name, backend ? "" : ": skipped, this machine cannot run it");
        if (!backend) continue;
        failures += reserve_arena() ? _cmocka_run_group_tests(group, tests, count, NULL, NULL) : 1;
        free_all();
        backend->close(backend);
    }
    return failures != 0;
}

// These tests compare a back end's casts with the scalar ones, bit for bit and count for count.
// With --exhaustive, they cover all 2^32 inputs.
#include "test/kernels/rig.h"

static DelayedScale *device_scale(Format format, float scale) {
    const DelayedScale s = {.ceiling = format_largest(format), .length = AMAX_HISTORY, .scale = scale};
    return device_copy(&s, sizeof s);
}

// A scale of 0 stands for an unscaled cast.
static void check_cast(Format f, const float *values, int64_t count, float scale) {
    const Tensor in = fp32_tensor(device_copy(values, count * 4), 1, count);
    void *codes = host_zeros(count);
    Tensor out = tensor_of(device_copy(codes, count * format_bytes(f)), 1, count, counted_cast(f));
    out.scale = scale != 0 ? device_scale(f, scale) : NULL;
    backend->cast_tensor(backend, &out, &in);
    device_read(codes, out.data, count * format_bytes(f));

    const float factor = scale != 0 ? scale : 1;
    const CastLimits limits = cast_limits(f);
    CastCounts want = {0};
    for (int64_t i = 0; i < count; i++) {
        const uint32_t code = format_encode(f, values[i] * factor, scale != 0);
        const uint32_t got = format_bytes(f) == 2 ? ((uint16_t *)codes)[i] : ((uint8_t *)codes)[i];
        if (got != code)
            fail_msg("format %x, scale %g: %a became code %x, not %x", f, scale, values[i], got, code);
        cast_count(&want, limits, values[i], factor);
    }
    const CastCounts got = counts_of(out.cast);
    assert_memory_equal(&got, &want, offsetof(CastCounts, amax_bits) + sizeof got.amax_bits);
}

TEST(every_code_every_midpoint_and_their_neighbours) {
    for (int i = 0; i < LENGTH(LOW_PRECISION_FORMATS); i++, rig_reset()) {
        const Format f = LOW_PRECISION_FORMATS[i];
        float *values = (float *)host_zeros(8 << format_bits(f));
        int64_t count = 0;
        for (uint32_t code = 0; code <= format_largest_code(f); code++) {
            const float value = format_decode(f, code);
            const float midpoint =
                code < format_largest_code(f) ? value + (format_decode(f, code + 1) - value) / 2 : value;
            const float points[] = {value, nextafterf(midpoint, 0), midpoint, nextafterf(midpoint, INFINITY)};
            for (int p = 0; p < 2 * LENGTH(points); p++)
                values[count++] = p % 2 ? -points[p / 2] : points[p / 2];
        }
        check_cast(f, values, count, 0);
        check_cast(f, values, count, 1);
    }
}

// Each special value is alone among ordinary ones, so that no other sends the block down a slower path.
TEST(the_edge_of_the_range_infinity_and_nan) {
    for (int i = 0; i < LENGTH(LOW_PRECISION_FORMATS); i++) {
        const Format f = LOW_PRECISION_FORMATS[i];
        const uint32_t edge = cast_limits(f).finite;
        const uint32_t specials[] = {edge,
                                     edge + 1,
                                     float_bits(448),
                                     float_bits(464),
                                     float_bits(465),
                                     float_bits(FLT_MAX),
                                     F32_INFINITY,
                                     F32_INFINITY + 1,
                                     0x7FC00000,
                                     F32_MAGNITUDE,
                                     1,
                                     0};
        for (int s = 0; s < 2 * LENGTH(specials); s++, rig_reset()) {
            float values[37];
            for (int v = 0; v < LENGTH(values); v++) values[v] = (float)v / 7;
            values[(5 * s + 1) % LENGTH(values)] = float_from_bits(specials[s / 2] | (s % 2 ? F32_SIGN : 0));
            check_cast(f, values, LENGTH(values), 0);
            check_cast(f, values, LENGTH(values), 1);
        }
    }
}

TEST(random_values_of_any_length_under_any_scale) {
    for (int trial = 0; trial < 120; trial++, rig_reset()) {
        const int64_t count = trial < 80 ? trial / 2 + 1 : 1 + (int64_t)rig_random_below(20000);
        const double *draws = host_random(count, 1, FORMAT_FP32);
        float *values = (float *)host_zeros(count);
        for (int64_t i = 0; i < count; i++) values[i] = (float)ldexp(draws[i], 4 - (int)rig_random_below(40));
        check_cast(LOW_PRECISION_FORMATS[trial % 4], values, count,
                   trial % 3 ? 1.37f * (float)(1 + rig_random_below(40)) : 0);
    }
}

TEST(every_code_converts_exactly_to_fp32) {
    for (int i = 0; i < LENGTH(LOW_PRECISION_FORMATS); i++, rig_reset()) {
        const Format f = LOW_PRECISION_FORMATS[i];
        const int64_t count = 1 << format_bits(f);
        void *codes = host_zeros(count);
        for (int64_t code = 0; code < count; code++) format_store_code(f, codes, code, (uint32_t)code);
        const Tensor in = tensor_of(device_copy(codes, count * format_bytes(f)), 1, count, (Cast){f, NULL});
        const Tensor out = device_tensor(NULL, 1, count, FORMAT_FP32);
        backend->cast_tensor(backend, &out, &in);
        const double *got = tensor_values(&out);
        for (int64_t code = 0; code < count; code++) {
            const float want = format_decode(f, (uint32_t)code);
            assert_true(isnan(want) ? isnan(got[code]) : float_bits((float)got[code]) == float_bits(want));
        }
    }
}

TEST(without_a_history_the_scale_comes_from_the_finite_values_of_the_tensor) {
    enum { ROWS = 85, COLS = 108 };
    double *values = host_random(ROWS * COLS, 1e-6, FORMAT_BF16);
    values[9000] = -0x1p-16;
    values[17] = INFINITY;
    const Tensor in = device_tensor(values, ROWS, COLS, FORMAT_BF16);
    Tensor out = device_tensor(NULL, ROWS, COLS, FORMAT_E4M3);
    out.scale = device_scale(FORMAT_E4M3, 0);
    backend->cast_tensor(backend, &out, &in);

    DelayedScale scale;
    device_read(&scale, out.scale, sizeof scale);
    assert_exactly(scale.inverse_scale, 1 / (448 * 0x1p16f));
    assert_false(delayed_scale_ready(&scale));
    for (int i = 0; i < ROWS * COLS; i++)
        values[i] = format_round(FORMAT_E4M3, (float)values[i] * 448 * 0x1p16f, true);
    assert_tensor_near("cast", &out, values, 0);
    assert_int_equal(counts_of(out.cast).overflowed, 0);
    assert_int_equal(counts_of(out.cast).nonfinite, 1);
}

static void all_inputs(__attribute__((unused)) void **state) {
    enum { CHUNK = 1 << 16 };
    static float values[CHUNK];
    for (uint64_t first = 0; first < 1ull << 32; first += CHUNK, rig_reset()) {
        for (uint32_t i = 0; i < CHUNK; i++) values[i] = float_from_bits((uint32_t)first + i);
        for (int i = 0; i < LENGTH(LOW_PRECISION_FORMATS); i++)
            check_cast(LOW_PRECISION_FORMATS[i], values, CHUNK,
                       format_bytes(LOW_PRECISION_FORMATS[i]) == 1 ? 1 : 0);
    }
}

TEST(a_histogram_has_the_inputs_of_a_cast_even_one_that_changes_nothing) {
    enum { COUNT = 5003 };
    const Format formats[] = {FORMAT_FP16, format_in_fp32(FORMAT_FP32)};
    double *values = host_random(COUNT, 1, FORMAT_FP32), squares = 0;
    uint64_t want[HISTOGRAM_BINS] = {0};
    values[0] = 0;
    values[1] = INFINITY;
    values[2] = NAN;
    values[3] = -0x1p-140;
    want[0] = 1;
    for (int i = 4; i < COUNT; i++) {
        values[i] = ldexp(values[i], 20 - i % 60);
        want[ilogb(values[i]) + F32_BIAS]++;
        squares += values[i] * values[i];
    }
    for (int f = 0; f < LENGTH(formats); f++) {
        HistogramBin got[HISTOGRAM_BINS] = {{0}};
        const CastCounts counts = {.histogram = device_copy(got, sizeof got)};
        const Tensor in = device_tensor(values, 1, COUNT, FORMAT_FP32);
        Tensor out = device_tensor(NULL, 1, COUNT, formats[f]);
        out.cast.counts = device_copy(&counts, sizeof counts);
        backend->cast_tensor(backend, &out, &in);
        device_read(got, counts.histogram, sizeof got);
        for (int b = 0; b < HISTOGRAM_BINS; b++) assert_int_equal(got[b].count, want[b]);
        assert_near(histogram_sum_of_squares(got), squares, squares * 0x1p-12);
        const double *cast = tensor_values(&out);
        for (int i = 3; i < COUNT; i++) assert_exactly(cast[i], rounded(formats[f], values[i]));
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest exhaustive[] = {RIG_TEST(all_inputs)};
    if (argc > 1 && strcmp(argv[1], "--exhaustive") == 0) return rig_run("all inputs", exhaustive, 1);
    const struct CMUnitTest tests[] = {
        RIG_TEST(every_code_every_midpoint_and_their_neighbours),
        RIG_TEST(the_edge_of_the_range_infinity_and_nan),
        RIG_TEST(random_values_of_any_length_under_any_scale),
        RIG_TEST(every_code_converts_exactly_to_fp32),
        RIG_TEST(without_a_history_the_scale_comes_from_the_finite_values_of_the_tensor),
        RIG_TEST(a_histogram_has_the_inputs_of_a_cast_even_one_that_changes_nothing),
    };
    return rig_run("casts", tests, LENGTH(tests));
}

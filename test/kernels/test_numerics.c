// These tests compare the scalar rules of kernels/numerics/ with worked values and with their definitions.
#include "kernels/numerics/random.h"
#include "kernels/numerics/step.h"
#include "test/unit.h"

static const Format FORMATS[] = {FORMAT_FP16, FORMAT_BF16, FORMAT_E4M3, FORMAT_E5M2};

TEST(worked_roundings) { // the values were checked with ml_dtypes
    static const struct {
        float input;
        double want[4];
    } CASES[] = {
        {3.14159265f, {3.140625, 3.140625, 3.25, 3}},
        {9.4f, {9.39844, 9.375, 9, 10}},
        {0.02f, {0.0200043, 0.0200195, 0.01953125, 0.01953125}},
        {257, {257, 256, 256, 256}},
        {1000.1f, {1000, 1000, NAN, 1024}},
        {70000, {INFINITY, 70144, NAN, INFINITY}},
        {4.5e-6f, {4.47035e-6, 4.50015e-6, 0, 0}},
        {1e-6f, {1.01328e-6, 9.98378e-7, 0, 0}},
        {3e-8f, {0x1p-24, 3.00352e-8, 0, 0}},
        {2e-8f, {0, 2.00234e-8, 0, 0}},
        {1e-9f, {0, 9.96806e-10, 0, 0}},
    };
    for (int i = 0; i < LENGTH(CASES); i++) {
        for (int f = 0; f < LENGTH(FORMATS); f++) {
            const double got = format_round(FORMATS[f], CASES[i].input, false), want = CASES[i].want[f];
            if (isnan(want))
                assert_true(isnan(got));
            else
                assert_near(got, want, isinf(want) ? 0 : 5e-6 * want); // the table has six digits
        }
    }
    assert_int_equal(format_encode(FORMAT_FP32, -2.5f, false), 0xC0200000);
    assert_int_equal(format_encode(FORMAT_FP16, 0.1f, false), 0x2E66);
    assert_int_equal(format_encode(FORMAT_BF16, 0.1f, false), 0x3DCD);
}

TEST(limits) {
    static const double WANT[][3] = {{65504, 0x1p-14, 0x1p-24},
                                     {0x1.FEp127, 0x1p-126, 0x1p-133},
                                     {448, 0x1p-6, 0x1p-9},
                                     {57344, 0x1p-14, 0x1p-16}};
    for (int f = 0; f < LENGTH(FORMATS); f++) {
        assert_exactly(format_largest(FORMATS[f]), WANT[f][0]);
        assert_exactly(float_from_bits(format_min_normal_bits(FORMATS[f])), WANT[f][1]);
        assert_exactly(format_decode(FORMATS[f], 1), WANT[f][2]);
    }
}

static double by_definition(Format f, uint32_t magnitude) {
    const int m = format_mantissa_bits(f), exponent = (int)(magnitude >> m);
    const double fraction = ldexp(magnitude & ((1u << m) - 1), -m);
    return exponent ? ldexp(1 + fraction, exponent - format_bias(f)) : ldexp(fraction, 1 - format_bias(f));
}

TEST(every_code_decodes_by_definition_and_encodes_back) {
    static const int WANT[][3] = {
        {63488, 2, 2046}, {65280, 2, 254}, {254, 0, 2}, {248, 2, 6}}; // finite, inf, NaN
    for (int i = 0; i < LENGTH(FORMATS); i++) {
        const Format f = FORMATS[i];
        int kinds[3] = {0};
        for (uint32_t code = 0; code < 1u << format_bits(f); code++) {
            const float value = format_decode(f, code);
            kinds[isnan(value) ? 2 : isinf(value) ? 1 : 0]++;
            assert_int_equal(format_encode(f, value, false), isnan(value) ? format_nan_code(f) : code);
            assert_int_equal(signbit(value) != 0, code > format_nan_code(f));
            if (isfinite(value)) assert_exactly(fabsf(value), by_definition(f, code & format_nan_code(f)));
        }
        assert_memory_equal(kinds, WANT[i], sizeof kinds);
    }
}

TEST(every_midpoint_goes_to_the_even_code_and_its_neighbours_to_the_nearer) {
    for (int i = 0; i < LENGTH(FORMATS); i++) {
        const Format f = FORMATS[i];
        for (uint32_t code = 0; code <= format_largest_code(f); code++) {
            const float midpoint = (float)((by_definition(f, code) + by_definition(f, code + 1)) / 2);
            assert_int_equal(format_encode(f, nextafterf(midpoint, 0), false), code);
            assert_int_equal(format_encode(f, midpoint, false), code + (code & 1));
            assert_int_equal(format_encode(f, nextafterf(midpoint, INFINITY), false), code + 1);
        }
    }
}

TEST(saturation_clips_infinity_but_keeps_nan) {
    assert_exactly(format_round(FORMAT_E4M3, 464, false), 448);
    assert_true(isnan(format_round(FORMAT_E4M3, 465, false)));
    assert_exactly(format_round(FORMAT_E4M3, 465, true), 448);
    assert_exactly(format_round(FORMAT_E4M3, -INFINITY, true), -448);
    assert_exactly(format_round(FORMAT_E5M2, 61440, false), INFINITY);
    assert_exactly(format_round(FORMAT_E5M2, 61440, true), 57344);
    assert_int_equal(format_encode(FORMAT_E4M3, -NAN, true), 0x7F);
}

// For random bit patterns, no code is nearer, the sign is symmetric, and the counts agree with the result.
TEST(random_inputs_round_to_the_nearest_and_are_counted_as_what_they_became) {
    for (int i = 0; i < LENGTH(FORMATS); i++) {
        const Format f = FORMATS[i];
        for (uint64_t draw = 0; draw < 200000; draw++) {
            const float x = float_from_bits((uint32_t)random_bits(7, draw) & F32_MAGNITUDE);
            const uint32_t code = format_encode(f, x, false);
            CastCounts counts = {0};
            cast_count(&counts, cast_limits(f), x, 1);
            assert_int_equal(counts.nonfinite, !isfinite(x));
            assert_int_equal(counts.overflowed, isfinite(x) && code > format_largest_code(f));
            assert_int_equal(counts.flushed, x != 0 && code == 0);
            assert_int_equal(counts.subnormal, code > 0 && code >> format_mantissa_bits(f) == 0);
            if (code > format_largest_code(f)) continue;
            const double error = fabs(by_definition(f, code) - x);
            assert_true(error <= fabs(by_definition(f, code + 1) - x));
            assert_true(code == 0 || error <= fabs(by_definition(f, code - 1) - x));
            assert_int_equal(format_encode(f, -x, false), code | (format_nan_code(f) + 1));
        }
    }
}

static float running_sum(Format f, float sum, float addend, int count) {
    for (int i = 0; i < count; i++) sum = format_round(f, sum + format_round(f, addend, false), false);
    return sum;
}

TEST(running_sums_stall) {
    assert_exactly(running_sum(FORMAT_BF16, 0, 0.01f, 1000), 4);
    assert_exactly(running_sum(FORMAT_FP16, 0, 0.01f, 10000), 32);
    assert_exactly(running_sum(FORMAT_FP16, 1, 1e-4f, 10000), 1);
}

TEST(a_loss_scale_rescues_tiny_normal_values) {
    enum { DRAWS = 100000 };
    CastCounts plain = {0}, scaled = {0};
    for (uint64_t i = 0; i < DRAWS; i++) {
        const float x = (float)(random_normal(3, i) * 1e-7);
        cast_count(&plain, cast_limits(FORMAT_FP16), x, 1);
        cast_count(&scaled, cast_limits(FORMAT_FP16), x, 65536);
    }
    assert_near((double)plain.flushed / DRAWS, 0.234, 0.005);
    assert_true(scaled.flushed < 5);
}

TEST(the_scaler_follows_gradscaler) {
    static const float WANT[][7] = {{1024, 1024, 1024, 2048, 1024, 1024, 1024},
                                    {1024, 1024, 1024, 1024, 512, 512, 512}};
    for (int i = 0; i < 2; i++) {
        const ScalerRule rule = {true, 2, 0.5f, i ? 5 : 3};
        LossScaler scaler = {1024, 0};
        for (int step = 1; step <= 7; step++) {
            assert_exactly(scaler.scale, WANT[i][step - 1]);
            loss_scaler_update(&scaler, &rule, step == 4);
        }
    }
}

TEST(the_scale_stays_within_its_bounds) {
    const ScalerRule rule = {true, 2, 0.5f, 1};
    LossScaler scaler = {1, 0};
    for (int i = 0; i < 300; i++) loss_scaler_update(&scaler, &rule, true);
    assert_exactly(scaler.scale, 0x1p-14);
    for (int i = 0; i < 300; i++) loss_scaler_update(&scaler, &rule, false);
    assert_exactly(scaler.scale, 0x1p40);
}

TEST(a_delayed_scale_remembers_1024_steps) {
    DelayedScale s = {.ceiling = format_largest(FORMAT_E4M3), .length = AMAX_HISTORY};
    assert_exactly(delayed_scale_choose(&s, 0), 1);
    delayed_scale_record(&s, 0);
    assert_exactly(delayed_scale_choose(&s, float_bits(7)), 64); // with no history, the tensor's amax counts
    delayed_scale_record(&s, float_bits(448));
    for (int i = 0; i < 1023; i++) delayed_scale_record(&s, float_bits(14));
    assert_exactly(delayed_scale_choose(&s, float_bits(7)), 1);
    delayed_scale_record(&s, float_bits(14));
    assert_exactly(s.scale, 32);
    for (int i = 0; i < 2000; i++) delayed_scale_record(&s, 0);
    assert_exactly(s.scale, 32);
    delayed_scale_record(&s, 1); // the smallest subnormal
    assert_true(isnormal(s.scale) && isnormal(1 / s.scale));
}

TEST(the_linear_schedules_reach_their_end_at_the_last_update) {
    Schedule s = {
        .kind = SCHEDULE_LINEAR, .lr = 1, .min_lr = 0.2, .warmup = 4, .decay_steps = 14, .cooldown = 4};
    assert_near(schedule_lr(&s, 5), 0.92, 1e-15);
    assert_near(schedule_lr(&s, 9), 0.6, 1e-15);
    assert_exactly(schedule_lr(&s, 14), 0.2);
    s.kind = SCHEDULE_WSD;
    const double want[] = {1, 1, 0.8, 0.6, 0.4, 0.2, 0.2};
    for (int i = 0; i < LENGTH(want); i++) assert_near(schedule_lr(&s, 9 + i), want[i], 1e-15);
}

TEST(the_schedule_warms_up_then_falls_and_stays) {
    const Schedule s = {.lr = 1, .min_lr = 0.1, .warmup = 4, .decay_steps = 14, .kind = SCHEDULE_COSINE};
    assert_exactly(schedule_lr(&s, 1), 0.25);
    assert_exactly(schedule_lr(&s, 4), 1);
    assert_near(schedule_lr(&s, 9), 0.55, 1e-15);
    assert_exactly(schedule_lr(&s, 14), 0.1);
    assert_exactly(schedule_lr(&s, 1000), 0.1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(worked_roundings),
        cmocka_unit_test(limits),
        cmocka_unit_test(every_code_decodes_by_definition_and_encodes_back),
        cmocka_unit_test(every_midpoint_goes_to_the_even_code_and_its_neighbours_to_the_nearer),
        cmocka_unit_test(saturation_clips_infinity_but_keeps_nan),
        cmocka_unit_test(random_inputs_round_to_the_nearest_and_are_counted_as_what_they_became),
        cmocka_unit_test(running_sums_stall),
        cmocka_unit_test(a_loss_scale_rescues_tiny_normal_values),
        cmocka_unit_test(the_scaler_follows_gradscaler),
        cmocka_unit_test(the_scale_stays_within_its_bounds),
        cmocka_unit_test(a_delayed_scale_remembers_1024_steps),
        cmocka_unit_test(the_linear_schedules_reach_their_end_at_the_last_update),
        cmocka_unit_test(the_schedule_warms_up_then_falls_and_stays),
    };
    return cmocka_run_group_tests_name("numerics", tests, NULL, NULL);
}

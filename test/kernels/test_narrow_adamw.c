// AdamW on narrow state: what each kind keeps of updates that are far below a gap of the weights.
#include "test/kernels/rig.h"

enum { COUNT = 1000, STEPS = 100, BLOCKS = (COUNT + MOMENT_BLOCK - 1) / MOMENT_BLOCK };

// Weights of 1 and steady gradients, so that each step is exactly lr: they should end at 1 - STEPS * lr.
static double *train(OptimizerKind kind, double lr, double epsilon, const double *gradients) {
    double *ones = host_zeros(COUNT);
    const double *zeros = host_zeros(COUNT);
    for (int i = 0; i < COUNT; i++) ones[i] = 1;
    const Tensor weights = device_tensor(ones, 1, COUNT, kind.weights);
    const int64_t moment_bytes =
        kind.coded_moments ? BLOCKS * (int64_t)sizeof(MomentBlock) : COUNT * format_bytes(kind.moments);
    StepState state = {0}, *on_device = device_copy(&state, sizeof state);
    const NarrowAdamW op = {weights.data,
                            device_copy(zeros, moment_bytes),
                            device_copy(zeros, moment_bytes),
                            kind.rounding == UPDATE_KAHAN ? device_tensor(zeros, 1, COUNT, kind.weights).data
                                                          : NULL,
                            device_floats(gradients, COUNT),
                            COUNT,
                            on_device,
                            kind,
                            5,
                            NULL};
    for (int step = 0; step <= STEPS; step++) {
        state.record.skipped = step == 0;
        state.adam = adam_step(state.updates = max_i64(step, 1), lr, 0, epsilon);
        backend->upload(backend, on_device, &state, sizeof state);
        backend->narrow_adamw(backend, &op);
    }
    return tensor_values(&weights);
}

static double *steady(double size) {
    double *g = host_zeros(COUNT);
    for (int i = 0; i < COUNT; i++) g[i] = size;
    return g;
}

TEST(small_updates_are_lost_to_nearest_and_kept_by_both_cures) {
    OptimizerKind kind = {FORMAT_BF16, FORMAT_FP32, FORMAT_FP32, UPDATE_NEAREST, false};
    const double *nearest = train(kind, 1e-3, 1e-8, steady(0.01));
    kind.rounding = UPDATE_KAHAN;
    const double *kahan = train(kind, 1e-3, 1e-8, steady(0.01));
    kind.rounding = UPDATE_STOCHASTIC;
    const double *stochastic = train(kind, 1e-3, 1e-8, steady(0.01));
    double mean = 0, variance = 0;
    for (int i = 0; i < COUNT; i++) {
        assert_exactly(nearest[i], 1);
        assert_near(kahan[i], 0.9, 0x1p-8);
        mean += stochastic[i] / COUNT, variance += pow(stochastic[i] - 0.9, 2) / COUNT;
    }
    // Each step moves a gap with probability p, independently: a binomial's mean and spread.
    const double p = 1e-3 / 0x1p-8, deviation = 0x1p-8 * sqrt(STEPS * p * (1 - p));
    assert_near(mean, 0.9, 5 * deviation / sqrt(COUNT));
    assert_near(sqrt(variance), deviation, 0.15 * deviation);
}

TEST(in_fp16_epsilon_and_a_small_second_moment_are_zero) {
    const OptimizerKind pure = {FORMAT_FP16, FORMAT_FP16, FORMAT_FP16, UPDATE_NEAREST, false};
    double *g = steady(1);
    g[1] = 0, g[2] = 1e-3;
    const double *w = train(pure, 0x1p-8, 1e-8, g);
    assert_near(w[0], 1 - STEPS * 0x1p-8, 0.01);
    assert_true(isnan(w[1]) && !isfinite(w[2]));
    assert_exactly(train(pure, 0x1p-8, 1e-4, g)[1], 1);
}

TEST(eight_bit_moments_follow_the_exact_ones) {
    double *g = host_random(COUNT, 1, FORMAT_FP32);
    for (int i = 0; i < COUNT; i++) g[i] = ldexp(copysign(0.5, g[i]) + g[i] / 2, -(i / MOMENT_BLOCK));
    const double *w =
        train((OptimizerKind){FORMAT_FP32, FORMAT_FP32, FORMAT_FP32, UPDATE_NEAREST, true}, 1e-3, 1e-8, g);
    // A steady moment stalls within a few of its codes' steps, which are 1.4% of the block's amax.
    for (int i = 0; i < COUNT; i++) assert_near(w[i], 1 - copysign(0.1, g[i]), 0.02);
}

// A checkpoint holds the values, so they have to give their own codes back.
TEST(moment_codes_ascend_and_encode_to_themselves) {
    for (int is_signed = 0; is_signed < 2; is_signed++) {
        const int top = is_signed ? 127 : 255;
        assert_exactly(moment_decode((uint8_t)top, 3.7f, is_signed), 3.7f);
        for (int code = 1; code <= top; code++) {
            const float value = moment_decode((uint8_t)code, 3.7f, is_signed);
            assert_true(value > moment_decode((uint8_t)(code - 1), 3.7f, is_signed));
            assert_int_equal(moment_encode(value, 3.7f, is_signed), code);
            if (is_signed)
                assert_exactly(moment_decode(moment_encode(-value, 3.7f, true), 3.7f, true), -value);
        }
    }
    assert_int_equal(moment_encode(1e-20f, 1, false), 1);
    assert_int_equal(moment_encode(1e-20f, 1, true), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(small_updates_are_lost_to_nearest_and_kept_by_both_cures),
        RIG_TEST(in_fp16_epsilon_and_a_small_second_moment_are_zero),
        RIG_TEST(eight_bit_moments_follow_the_exact_ones),
        RIG_TEST(moment_codes_ascend_and_encode_to_themselves),
    };
    return rig_run("narrow adamw", tests, LENGTH(tests));
}

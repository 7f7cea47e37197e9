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
    const LowPrecisionAdamW op = {
        weights.data,
        device_copy(zeros, moment_bytes),
        device_copy(zeros, moment_bytes),
        kind.rounding == UPDATE_KAHAN ? device_tensor(zeros, 1, COUNT, kind.weights).data : NULL,
        device_floats(gradients, COUNT),
        COUNT,
        on_device,
        kind,
        5,
        {0}};
    for (int step = 0; step <= STEPS; step++) {
        state.record.skipped = step == 0;
        state.adam = adam_step(&(AdamRule){0.9, 0.999, epsilon, 0}, state.updates = max_i64(step, 1), lr);
        backend->upload(backend, on_device, &state, sizeof state);
        backend->low_precision_adamw(backend, &op);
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
    // A steady moment stays within a few of its codes' steps, which are 1.4% of the block's amax.
    for (int i = 0; i < COUNT; i++) assert_near(w[i], 1 - copysign(0.1, g[i]), 0.02);
}

// One block has rows of 32 weights. The first row has gradients of 1 throughout. The others have theirs in
// step 1, and from then on those of `later`.
enum { ROW = 32, SETTLED = 100, LAST = 400 };

// Returns how many learning rates each weight moves after step SETTLED, less what it moves in exact AdamW.
static double *excess_movement(const double *first, const double *later) {
    const double lr = 0x1p-10, epsilon = 1e-8, *zeros = host_zeros(MOMENT_BLOCK);
    StepState state = {0}, *on_device = device_copy(&state, sizeof state);
    const float *gradients[] = {device_floats(first, MOMENT_BLOCK), device_floats(later, MOMENT_BLOCK)};
    LowPrecisionAdamW op = {.weights = device_floats(zeros, MOMENT_BLOCK),
                            .m = device_copy(zeros, sizeof(MomentBlock)),
                            .v = device_copy(zeros, sizeof(MomentBlock)),
                            .count = MOMENT_BLOCK,
                            .step = on_device,
                            .kind = {FORMAT_FP32, FORMAT_FP32, FORMAT_FP32, UPDATE_NEAREST, true}};
    double *m = host_zeros(MOMENT_BLOCK), *v = host_zeros(MOMENT_BLOCK), *excess = host_zeros(MOMENT_BLOCK);
    for (int step = 1; step <= LAST; step++) {
        state.adam = adam_step(&(AdamRule){0.9, 0.999, epsilon, 0}, state.updates = step, lr);
        backend->upload(backend, on_device, &state, sizeof state);
        op.gradients = gradients[step > 1];
        backend->low_precision_adamw(backend, &op);
        const double *weights =
            step == SETTLED || step == LAST ? float_values(op.weights, MOMENT_BLOCK) : zeros;
        for (int i = 0; i < MOMENT_BLOCK; i++) {
            const double g = (step > 1 ? later : first)[i];
            m[i] = 0.9 * m[i] + 0.1 * g, v[i] = 0.999 * v[i] + 0.001 * g * g;
            const double exact =
                m[i] / (1 - pow(0.9, step)) / (sqrt(v[i] / (1 - pow(0.999, step))) + epsilon);
            excess[i] += (step == SETTLED ? weights[i] : -weights[i]) / lr - (step > SETTLED ? exact : 0);
        }
    }
    return excess;
}

static double *rows_of(double second, double third, double fourth) {
    const double sizes[] = {1, second, third, fourth};
    double *g = host_zeros(MOMENT_BLOCK);
    for (int i = 0; i < MOMENT_BLOCK; i++) g[i] = sizes[i / ROW];
    return g;
}

static double mean_of_row(const double *values, int row) {
    double sum = 0;
    for (int i = 0; i < ROW; i++) sum += values[row * ROW + i];
    return sum / ROW;
}

TEST(a_row_without_gradients_stands_still_beside_a_busy_one) {
    const double *excess = excess_movement(rows_of(1, -0.1, 0.01), rows_of(0, 0, 0));
    for (int i = ROW; i < MOMENT_BLOCK; i++) assert_near(excess[i], 0, 0.05);
}

// These rows' moments change by less than a code's gap in every step. The first row of them should nearly
// stop, and the other two need their second moments to keep growing.
TEST(moments_follow_changes_that_are_smaller_than_their_codes_gaps) {
    const double *excess = excess_movement(rows_of(0.1, 0.01, 0.003), rows_of(1e-6, 0.3, 0.05));
    assert_near(mean_of_row(excess, 1), 0, 0.05);
    for (int row = 2; row < 4; row++) assert_near(mean_of_row(excess, row), 0, 0.02 * (LAST - SETTLED));
}

enum { ODD_COUNT = 2 * MOMENT_BLOCK + 11, ODD_BLOCKS = 3 };

// One of the optimizer's arrays: on the device, and as the scalar definition has it.
typedef struct {
    Tensor tensor;
    double *want;
} Array;

static Array random_array(double bound, Format f, bool is_signed) {
    double *values = host_random(ODD_COUNT, bound, f);
    for (int i = 0; i < ODD_COUNT && !is_signed; i++) values[i] = fabs(values[i]);
    return (Array){device_tensor(values, 1, ODD_COUNT, f), values};
}

// Rounds the values to their codes, as an update with this key does.
static void encode_moments(MomentBlock *blocks, double *values, bool is_signed, uint64_t key) {
    for (int b = 0; b < ODD_BLOCKS; b++, values += MOMENT_BLOCK) {
        float floats[MOMENT_BLOCK];
        const int count = (int)min_i64(MOMENT_BLOCK, ODD_COUNT - b * MOMENT_BLOCK);
        for (int i = 0; i < count; i++) floats[i] = (float)values[i];
        moment_block_update(blocks + b, floats, count, is_signed, key, (uint32_t)b * MOMENT_BLOCK);
        for (int i = 0; i < count; i++)
            values[i] = moment_decode(blocks[b].codes[i], blocks[b].amax, is_signed);
    }
}

static void assert_stored(const Array *array) {
    const double *got = tensor_values(&array->tensor);
    for (int i = 0; i < ODD_COUNT; i++)
        if (!isnan(got[i]) || !isnan(array->want[i]))
            assert_exactly(got[i], rounded(array->tensor.cast.format, array->want[i]));
}

// One rounding to nearest changes `x` by at most this much, which is half of its ULP.
static double rounding_bound(Format f, double x) {
    const int lowest_exponent = 2 - (1 << (format_exponent_bits(f) - 1));
    return ldexp(epsilon_of(f) / 2, (int)max_i64(ilogb(x), lowest_exponent));
}

// Like rounding_bound, for the result of one of AdamW's operations, which first computes in fp32.
static double operation_bound(OptimizerKind kind, double x) {
    return rounding_bound(kind.arithmetic, x) + 4 * rounding_bound(FORMAT_FP32, x);
}

static const double LR = 0.05, DECAY = 0.5, EPSILON = 1e-3, UNSCALE = 0.5, CLIP = 0.75;
enum { UPDATE = 3 };

// Checks one weight and its moments against AdamW as its paper writes it, in double and with no rounding.
// Each tolerance adds up the bounds of the roundings that `kind` allows on the way to that value.
static void assert_adamw(OptimizerKind kind, AdamElement before, AdamElement after, double gradient,
                         bool decays) {
    const double g = gradient * UNSCALE * CLIP, g_error = operation_bound(kind, g);
    const double m = 0.9 * before.m + 0.1 * g, v = 0.999 * before.v + 0.001 * g * g;
    const double m_hat = m / (1 - pow(0.9, UPDATE)), v_hat = v / (1 - pow(0.999, UPDATE));
    const double decayed = before.weight * (decays ? 1 - LR * DECAY : 1);
    const double change = LR * m_hat / (sqrt(v_hat) + EPSILON);

    const double m_error =
        0.1 * (g_error + 4 * rounding_bound(FORMAT_FP32, g - before.m)) + operation_bound(kind, m);
    const double v_error = 0.002 * fabs(g) * g_error + 2 * operation_bound(kind, v);
    if (!kind.coded_moments) {
        assert_near(after.m, m, m_error + rounding_bound(kind.moments, after.m));
        assert_near(after.v, v, v_error + rounding_bound(kind.moments, after.v));
    }

    // The root halves the relative error of v. Three more operations make the denominator.
    const double relative_error = m_error / fabs(m) + v_error / v / 2 + 3 * operation_bound(kind, 1);
    const double error = operation_bound(kind, decayed) + fabs(change) * relative_error;
    const double weight_rounding = rounding_bound(kind.weights, after.weight);
    if (kind.rounding == UPDATE_KAHAN) // the compensation keeps what the weight's rounding drops
        assert_near((double)after.weight + after.compensation, decayed - change + before.compensation,
                    error + rounding_bound(kind.weights, after.compensation));
    else
        assert_near(after.weight, decayed - change,
                    error + (kind.rounding == UPDATE_STOCHASTIC ? 2 : 1) * weight_rounding);
}

static void check_one_update(OptimizerKind kind) {
    const Array weights = random_array(1, kind.weights, true),
                compensation = random_array(0x1p-10, kind.weights, true),
                gradients = random_array(2, FORMAT_FP32, true),
                moments[] = {random_array(1, kind.moments, true), random_array(1, kind.moments, false)};
    MomentBlock blocks[2][ODD_BLOCKS] = {0}, got[ODD_BLOCKS];
    void *stored[] = {moments[0].tensor.data, moments[1].tensor.data};
    for (int k = 0; k < 2 && kind.coded_moments; k++) {
        encode_moments(blocks[k], moments[k].want, k == 0, 0);
        stored[k] = device_copy(blocks[k], sizeof blocks[k]);
    }
    uint8_t no_decay_mask[(ODD_COUNT + 7) / 8];
    for (size_t i = 0; i < sizeof no_decay_mask; i++) no_decay_mask[i] = (uint8_t)rig_random_below(256);
    StepState state = {.updates = UPDATE,
                       .adam = adam_step(&(AdamRule){0.9, 0.999, EPSILON, DECAY}, UPDATE, LR)};
    state.adam.unscale = (float)UNSCALE;
    state.adam.clip = (float)CLIP;
    const bool kahan = kind.rounding == UPDATE_KAHAN;
    backend->low_precision_adamw(
        backend, &(LowPrecisionAdamW){weights.tensor.data,
                                      stored[0],
                                      stored[1],
                                      kahan ? compensation.tensor.data : NULL,
                                      gradients.tensor.data,
                                      ODD_COUNT,
                                      device_copy(&state, sizeof state),
                                      kind,
                                      5,
                                      {.no_decay = device_copy(no_decay_mask, sizeof no_decay_mask)}});

    const double *new_weights = tensor_values(&weights.tensor), *new_m = tensor_values(&moments[0].tensor),
                 *new_v = tensor_values(&moments[1].tensor),
                 *new_compensation = tensor_values(&compensation.tensor);
    for (int i = 0; i < ODD_COUNT; i++) {
        AdamElement e = {(float)weights.want[i], (float)moments[0].want[i], (float)moments[1].want[i],
                         (float)compensation.want[i]};
        const AdamElement after = {(float)new_weights[i], (float)new_m[i], (float)new_v[i],
                                   (float)new_compensation[i]};
        assert_adamw(kind, e, after, gradients.want[i], !(no_decay_mask[i / 8] >> i % 8 & 1));
        low_precision_adam_update(&e, (float)gradients.want[i],
                                  adam_step_of(state.adam, (ParameterGroups){.no_decay = no_decay_mask}, i),
                                  &kind, random_word(random_key(5, UPDATE), (uint32_t)i));
        weights.want[i] = e.weight, moments[0].want[i] = e.m, moments[1].want[i] = e.v,
        compensation.want[i] = e.compensation;
    }
    assert_stored(&weights);
    assert_stored(&compensation);
    for (int k = 0; k < 2; k++) {
        if (kind.coded_moments) {
            encode_moments(blocks[k], moments[k].want, k == 0, random_key(5, UPDATE));
            device_read(got, stored[k], sizeof got);
            assert_memory_equal(got, blocks[k], sizeof got);
        } else {
            assert_stored(&moments[k]);
        }
    }
}

static void check_every_kind(void (*check)(OptimizerKind)) {
    for (int i = 0; i < 3 * 3 * 3; i++, rig_reset()) {
        const int moments = i % 4; // the three formats, and then codes
        check((OptimizerKind){STORAGE_FORMATS[i % 3], STORAGE_FORMATS[moments % 3],
                              STORAGE_FORMATS[i / 3 % 3], (UpdateRounding)(i / 9), moments == 3});
    }
}

TEST(every_kind_is_adamw_and_gives_the_bits_of_the_scalar_definition) { check_every_kind(check_one_update); }

// The first block's gradients span every decade of the 8-bit codes, and the others' all of fp32.
static double *extreme_gradients(void) {
    double *g = host_random(ODD_COUNT, 1, FORMAT_FP32);
    for (int i = 0; i < ODD_COUNT; i++)
        g[i] = (float)ldexp(g[i], i < MOMENT_BLOCK ? -(i % 30) : 2 * (i % 128) - 130);
    g[5] = 0, g[ODD_COUNT - 1] = INFINITY, g[ODD_COUNT - 2] = NAN;
    return g;
}

static void check_extremes(OptimizerKind kind) {
    const double *g = extreme_gradients();
    double *w = host_random(ODD_COUNT, 1, kind.weights);
    w[7] = format_largest(kind.weights), w[8] = -w[7], w[9] = format_decode(kind.weights, 1);
    const Array weights = {device_tensor(w, 1, ODD_COUNT, kind.weights), w},
                compensation = random_array(0, kind.weights, false),
                moments[] = {random_array(0, kind.moments, false), random_array(0, kind.moments, false)};
    MomentBlock blocks[2][ODD_BLOCKS] = {0}, got[ODD_BLOCKS];
    uint8_t muon[(ODD_COUNT + 7) / 8];
    for (size_t i = 0; i < sizeof muon; i++) muon[i] = (uint8_t)rig_random_below(256);
    const StepState state = {.updates = UPDATE,
                             .adam = adam_step(&(AdamRule){0.9, 0.999, 1e-8, DECAY}, UPDATE, LR)};
    const LowPrecisionAdamW op = {
        .weights = weights.tensor.data,
        .m = kind.coded_moments ? device_copy(blocks[0], sizeof got) : moments[0].tensor.data,
        .v = kind.coded_moments ? device_copy(blocks[1], sizeof got) : moments[1].tensor.data,
        .compensation = kind.rounding == UPDATE_KAHAN ? compensation.tensor.data : NULL,
        .gradients = device_floats(g, ODD_COUNT),
        .count = ODD_COUNT,
        .step = device_copy(&state, sizeof state),
        .kind = kind,
        .groups.muon = device_copy(muon, sizeof muon)};
    backend->low_precision_adamw(backend, &op);
    for (int i = 0; i < ODD_COUNT; i++) {
        AdamElement e = {.weight = (float)w[i]};
        low_precision_adam_update(&e, (float)g[i],
                                  adam_step_of(state.adam, (ParameterGroups){.muon = muon}, i), &kind,
                                  random_word(random_key(0, UPDATE), (uint32_t)i));
        w[i] = e.weight, moments[0].want[i] = e.m, moments[1].want[i] = e.v,
        compensation.want[i] = e.compensation;
    }
    assert_stored(&weights);
    assert_stored(&compensation);
    for (int k = 0; k < 2; k++) {
        if (!kind.coded_moments) {
            assert_stored(&moments[k]);
            continue;
        }
        encode_moments(blocks[k], moments[k].want, k == 0, random_key(0, UPDATE));
        device_read(got, k == 0 ? op.m : op.v, sizeof got);
        for (int b = 0; b < ODD_BLOCKS; b++)
            assert_memory_equal(got[b].codes, blocks[k][b].codes, MOMENT_BLOCK);
    }
}

TEST(so_it_does_under_muon_and_where_values_underflow_overflow_or_are_nan) {
    check_every_kind(check_extremes);
}

// A checkpoint holds the values, so they have to give their own codes back.
TEST(moment_codes_ascend_and_encode_to_themselves) {
    for (int is_signed = 0; is_signed < 2; is_signed++) {
        const int top = is_signed ? 127 : 255;
        assert_exactly(moment_decode((uint8_t)top, 3.7f, is_signed), 3.7f);
        for (int code = 1; code <= top; code++) {
            const float value = moment_decode((uint8_t)code, 3.7f, is_signed);
            assert_true(value > moment_decode((uint8_t)(code - 1), 3.7f, is_signed));
            assert_int_equal(moment_encode(value, 3.7f, is_signed, DITHER_TO_NEAREST), code);
            if (is_signed)
                assert_exactly(
                    moment_decode(moment_encode(-value, 3.7f, true, DITHER_TO_NEAREST), 3.7f, true), -value);
        }
    }
    assert_int_equal(moment_encode(1e-20f, 1, false, 0.99f), 1);
    assert_int_equal(moment_encode(1e-20f, 1, true, 0.01f), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(small_updates_are_lost_to_nearest_and_kept_by_both_cures),
        RIG_TEST(in_fp16_epsilon_and_a_small_second_moment_are_zero),
        RIG_TEST(eight_bit_moments_follow_the_exact_ones),
        RIG_TEST(a_row_without_gradients_stands_still_beside_a_busy_one),
        RIG_TEST(moments_follow_changes_that_are_smaller_than_their_codes_gaps),
        RIG_TEST(every_kind_is_adamw_and_gives_the_bits_of_the_scalar_definition),
        RIG_TEST(so_it_does_under_muon_and_where_values_underflow_overflow_or_are_nan),
        RIG_TEST(moment_codes_ascend_and_encode_to_themselves),
    };
    return rig_run("low-precision AdamW", tests, LENGTH(tests));
}

// These tests cover the end of a step: the gradient statistics, the decision to skip, and AdamW.
// AdamW is compared with its formula in double.
#include "test/kernels/rig.h"

static GradientStats stats_of(const double *gradients, int64_t count) {
    GradientStats stats = {1, 2, 3, 4}, *on_device = device_copy(&stats, sizeof stats);
    backend->gradient_stats(backend, on_device, device_floats(gradients, count), count);
    device_read(&stats, on_device, sizeof stats);
    return stats;
}

TEST(statistics_count_negative_zero_but_no_subnormal_and_no_padding) {
    enum { COUNT = 30011 };
    double *g = host_random(COUNT, 1, FORMAT_FP32);
    g[0] = g[COUNT - 1] = 0;
    g[5] = -0.0;
    g[6] = 1e-45;
    g[9000] = NAN;
    g[9001] = INFINITY;
    g[COUNT - 2] = -INFINITY;
    const GradientStats stats = stats_of(g, COUNT);
    assert_int_equal(stats.zeros, 3);
    assert_int_equal(stats.nans, 1);
    assert_int_equal(stats.infinities, 2);
    assert_true(isnan(stats.sum_squares));
}

TEST(the_norm_survives_squares_outside_fp32) {
    static const double BOUNDS[] = {1e-30, 1, 1e30};
    for (int b = 0; b < LENGTH(BOUNDS); b++) {
        const double *g = host_random(9001, BOUNDS[b], FORMAT_FP32);
        double want = 0;
        for (int i = 0; i < 9001; i++) want += g[i] * g[i];
        assert_near(stats_of(g, 9001).sum_squares, want, 1e-12 * want);
    }
}

static const StepRules RULES = {
    .schedule = {.lr = 0.01, .warmup = 4},
    .scaler = {true, 2, 0.5f, 1000},
    .adam = {.beta1 = 0.92, .beta2 = 0.9992, .epsilon = 1e-3, .weight_decay = 0.1},
    .clip_norm = 20,
};

static StepBlock step_block(const SiteState *sites, int count) {
    const StepState first = {.scaler.scale = 8, .lr_factor = 1};
    const DelayedScale scale = {.ceiling = format_largest(FORMAT_E4M3), .length = AMAX_HISTORY};
    return (StepBlock){.step = device_copy(&first, sizeof first),
                       .sites = device_copy(sites, count * (int64_t)sizeof *sites),
                       .scales = device_copy(&scale, sizeof scale),
                       .site_count = count};
}

static StepRecord finish(const StepBlock *block) {
    StepRecord record;
    backend->finish_step(backend, block, &RULES);
    device_read(&record, &block->step->record, sizeof record);
    return record;
}

TEST(adamw_unscales_clips_and_leaves_no_trace_of_a_skipped_step) {
    enum { COUNT = 20003 };
    const StepBlock block = step_block(&(SiteState){.scale_index = -1}, 1);
    double *w = host_random(COUNT, 1, FORMAT_FP32), *m = host_zeros(COUNT), *v = host_zeros(COUNT), scale = 8;
    float *got_w = device_floats(w, COUNT), *got_m = device_floats(m, COUNT),
          *got_v = device_floats(v, COUNT);
    const Tensor low_precision[] = {device_tensor(NULL, 1, 3, FORMAT_BF16),
                                    device_tensor(NULL, 1, 4099, FORMAT_FP16),
                                    device_tensor(NULL, 1, 12003, FORMAT_BF16)};
    const WeightCopy copies[] = {{2, 3, low_precision[0].data, FORMAT_BF16},
                                 {5, 4099, low_precision[1].data, FORMAT_FP16},
                                 {8000, 12003, low_precision[2].data, FORMAT_BF16}};
    for (int step = 1, update = 0; step <= 4; step++) {
        const int32_t overflow = step == 2;
        const double *g = host_random(COUNT, step, FORMAT_FP32); // only the later ones are clipped
        float *gradients = device_floats(g, COUNT);
        backend->inject_overflow(backend, gradients + 77, device_copy(&overflow, sizeof overflow));
        backend->gradient_stats(backend, &block.step->gradients, gradients, COUNT);
        const StepRecord record = finish(&block);
        backend->adamw(backend, &(AdamW){.weights = got_w,
                                         .m = got_m,
                                         .v = got_v,
                                         .gradients = gradients,
                                         .count = COUNT,
                                         .step = block.step,
                                         .copies = device_copy(copies, sizeof copies),
                                         .copy_count = LENGTH(copies)});
        assert_int_equal(record.skipped, overflow);
        assert_exactly(record.loss_scale, scale);
        if (overflow) {
            scale /= 2;
            continue;
        }
        double norm = 0;
        for (int i = 0; i < COUNT; i++) norm = hypot(norm, g[i] / scale);
        assert_near(record.grad_norm, norm, 1e-9);
        const double lr = 0.01 * ++update / 4, factor = fmin(1, 20 / (norm + 1e-6)) / scale;
        for (int i = 0; i < COUNT; i++) {
            m[i] = 0.92 * m[i] + 0.08 * g[i] * factor;
            v[i] = 0.9992 * v[i] + 0.0008 * pow(g[i] * factor, 2);
            w[i] -= lr * (0.1 * w[i] +
                          m[i] / (1 - pow(0.92, update)) / (sqrt(v[i] / (1 - pow(0.9992, update))) + 1e-3));
        }
    }
    assert_floats_near("weights", got_w, COUNT, w, 3e-7);
    for (int i = 0; i < LENGTH(copies); i++)
        assert_tensor_near("16-bit copy", &low_precision[i], float_values(got_w, COUNT) + copies[i].first, 0);
    assert_floats_near("m", got_m, COUNT, m, 2e-8);
    assert_floats_near("v", got_v, COUNT, v, 1e-10);
}

TEST(the_weights_in_the_mask_do_not_decay) {
    enum { COUNT = 20003 };
    static uint8_t mask[COUNT / 8 + 1];
    const StepBlock block = step_block(&(SiteState){.scale_index = -1}, 1);
    const double *w = host_random(COUNT, 1, FORMAT_FP32), *zeros = host_zeros(COUNT);
    double *want = host_zeros(COUNT);
    for (int i = 0; i < COUNT; i++) {
        const bool exempt = i == 2 || (i >= 29 && i < 9001) || i >= COUNT - 5;
        mask[i / 8] |= (uint8_t)(exempt << i % 8);
        want[i] = exempt ? w[i] : w[i] * (1 - 0.01 / 4 * 0.1);
    }
    finish(&block);
    float *plain = device_floats(w, COUNT), *low_precision = device_floats(w, COUNT),
          *m = device_floats(zeros, COUNT), *v = device_floats(zeros, COUNT),
          *g = device_floats(zeros, COUNT);
    const uint8_t *no_decay_mask = device_copy(mask, sizeof mask);
    const OptimizerKind kind = {FORMAT_FP32, FORMAT_FP32, FORMAT_FP32, UPDATE_NEAREST, false};
    backend->adamw(backend, &(AdamW){.weights = plain,
                                     .m = m,
                                     .v = v,
                                     .gradients = g,
                                     .count = COUNT,
                                     .step = block.step,
                                     .copy_count = 0,
                                     .groups.no_decay = no_decay_mask});
    backend->low_precision_adamw(backend, &(LowPrecisionAdamW){.weights = low_precision,
                                                               .m = m,
                                                               .v = v,
                                                               .gradients = g,
                                                               .count = COUNT,
                                                               .step = block.step,
                                                               .kind = kind,
                                                               .key = 0,
                                                               .groups.no_decay = no_decay_mask});
    assert_floats_near("plain", plain, COUNT, want, 6e-8);
    assert_floats_near("low precision", low_precision, COUNT, want, 6e-8);
}

TEST(a_saturated_infinity_skips_the_step_and_stays_out_of_the_history) {
    for (uint64_t nonfinite = 0; nonfinite < 2; nonfinite++) {
        const SiteState sites[] = {
            {.counts = {.nonzero = 100, .flushed = 10, .overflowed = 7},
             .of_gradient = true,
             .scale_index = -1,
             .format = FORMAT_FP16},
            {.counts = {.nonzero = 50,
                        .flushed = 5,
                        .overflowed = 3,
                        .nonfinite = nonfinite,
                        .amax_bits = float_bits(7)},
             .saturates = true,
             .scale_index = 0,
             .format = FORMAT_E4M3},
        };
        const StepBlock block = step_block(sites, 2);
        const StepRecord record = finish(&block);
        assert_int_equal(record.skipped, nonfinite);
        assert_int_equal(record.gradient_casts, 100);
        assert_int_equal(record.gradient_flushes, 10);
        assert_int_equal(record.saturations, 3);
        DelayedScale scale;
        device_read(&scale, block.scales, sizeof scale);
        assert_exactly(scale.scale, nonfinite ? 0 : 64);
        assert_int_equal(finish(&block).gradient_casts, 0); // the counts were cleared
    }
}

static SiteState gradient_site(uint64_t flushed, float amax) {
    return (SiteState){.counts = {.nonzero = 10000, .flushed = flushed, .amax_bits = float_bits(amax)},
                       .of_gradient = true,
                       .scale_index = -1,
                       .format = FORMAT_FP16};
}

TEST(the_record_names_the_first_of_the_worst_sites) {
    enum { SITES = 600 }; // more than a GPU's block has threads
    static SiteState sites[SITES];
    for (int i = 0; i < SITES; i++) sites[i] = gradient_site(9100, 1e-6f);
    sites[3] = gradient_site(9900, 16376); // this site flushes only a tail
    sites[300] = sites[599] = gradient_site(9375, 1e-6f);
    sites[301] = gradient_site(9900, 1e-6f);
    sites[301].has_blocks = true;
    sites[302] = gradient_site(9900, 1e-6f);
    sites[302].of_gradient = false;
    for (int i = 400; i < 402; i++) // the first clips more, but only a little
        sites[i] = (SiteState){.counts = {.nonzero = 100,
                                          .overflowed = i == 400 ? 50 : 25,
                                          .amax_bits = float_bits(i == 400 ? 500 : 5000)},
                               .saturates = true,
                               .scale_index = -1,
                               .format = FORMAT_E4M3};
    const StepBlock block = step_block(sites, SITES);
    const Suspects s = finish(&block).suspects;
    assert_int_equal(s.underflow, suspect_of(0.9375f, 300));
    assert_int_equal(s.saturation, suspect_of(0.25f, 401));
    assert_int_equal(suspect_site(s.fullest), 3);
    assert_exactly(suspect_figure(s.fullest), 0.25);
    assert_int_equal(finish(&block).suspects.underflow, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(statistics_count_negative_zero_but_no_subnormal_and_no_padding),
        RIG_TEST(the_norm_survives_squares_outside_fp32),
        RIG_TEST(adamw_unscales_clips_and_leaves_no_trace_of_a_skipped_step),
        RIG_TEST(the_weights_in_the_mask_do_not_decay),
        RIG_TEST(a_saturated_infinity_skips_the_step_and_stays_out_of_the_history),
        RIG_TEST(the_record_names_the_first_of_the_worst_sites),
    };
    return rig_run("optimizer", tests, LENGTH(tests));
}

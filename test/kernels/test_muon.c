// Muon's element-wise operations. test/crosscheck compares the whole optimizer with PyTorch's.
#include "test/kernels/rig.h"

enum { FIRST = 131, COUNT = 9001, TOTAL = FIRST + COUNT + 77 };
#define LR 0.01
#define DECAY 0.1
#define UNSCALE 0.125

static const StepState *step_state(bool skipped) {
    StepState state = {.updates = 1, .record = {.lr = LR, .skipped = skipped}};
    state.adam = adam_step(&(AdamRule){0.9, 0.999, 1e-8, DECAY}, 1, LR);
    state.adam.unscale = (float)UNSCALE;
    return device_copy(&state, sizeof state);
}

static bool is_muons(int i) { return i >= FIRST && i < FIRST + COUNT; }

TEST(adamw_keeps_muons_momentum_and_leaves_its_weights) {
    static uint8_t mask[TOTAL / 8 + 1];
    for (int i = 0; i < TOTAL; i++) mask[i / 8] |= (uint8_t)(is_muons(i) << i % 8);
    const double *w = host_random(TOTAL, 1, FORMAT_FP32), *g = host_random(TOTAL, 8, FORMAT_FP32);
    const ParameterGroups groups = {.muon = device_copy(mask, sizeof mask)};
    double *want_w = host_zeros(TOTAL), *want_m = host_zeros(TOTAL);
    for (int i = 0; i < TOTAL; i++) {
        want_w[i] = is_muons(i) ? w[i] : w[i] * (1 - LR * DECAY) - copysign(LR, g[i]);
        want_m[i] = (is_muons(i) ? 0.05 : 0.1) * UNSCALE * g[i];
    }
    for (int plain = 0; plain < 2; plain++) {
        float *weights = device_floats(w, TOTAL), *m = device_floats(host_zeros(TOTAL), TOTAL),
              *v = device_floats(host_zeros(TOTAL), TOTAL), *gradients = device_floats(g, TOTAL);
        const OptimizerKind kind = {FORMAT_FP32, FORMAT_FP32, FORMAT_FP32, UPDATE_NEAREST, false};
        if (plain)
            backend->adamw(backend, &(AdamW){.weights = weights,
                                             .m = m,
                                             .v = v,
                                             .gradients = gradients,
                                             .count = TOTAL,
                                             .step = step_state(false),
                                             .groups = groups});
        else
            backend->low_precision_adamw(backend, &(LowPrecisionAdamW){.weights = weights,
                                                                       .m = m,
                                                                       .v = v,
                                                                       .gradients = gradients,
                                                                       .count = TOTAL,
                                                                       .step = step_state(false),
                                                                       .kind = kind,
                                                                       .groups = groups});
        assert_floats_near("weights", weights, TOTAL, want_w, 2e-7);
        assert_floats_near("m", m, TOTAL, want_m, 1e-8);
    }
}

static void check_stages(Format stored, Format iterated, bool skipped) {
    const double *w = host_random(TOTAL, 1, stored), *m = host_random(TOTAL, 1, stored),
                 *g = host_random(TOTAL, 8, FORMAT_FP32);
    const Tensor weights = device_tensor(w, 1, TOTAL, stored), x = device_tensor(NULL, 1, COUNT, iterated);
    const Tensor direction = device_tensor(NULL, 1, COUNT, FORMAT_FP32);
    const MuonMatrix op = {.first = FIRST,
                           .count = COUNT,
                           .weights = weights.data,
                           .momentum = device_tensor(m, 1, TOTAL, stored).data,
                           .gradients = device_floats(g, TOTAL),
                           .kind = {stored, stored, FORMAT_FP32, UPDATE_NEAREST, false},
                           .step = step_state(skipped),
                           .direction = direction.data,
                           .norm = device_copy(&(GradientStats){.sum_squares = 9}, sizeof(GradientStats)),
                           .x = x.data,
                           .format = iterated,
                           .lr_factor = 40};
    double *want = host_zeros(TOTAL);
    backend->muon(backend, &op, MUON_DIRECTION);
    for (int i = 0; i < COUNT && !skipped; i++) want[i] = 0.95 * m[FIRST + i] + 0.05 * UNSCALE * g[FIRST + i];
    assert_tensor_near("direction", &direction, want, 2e-7 + (iterated == FORMAT_BF16 ? 0x1p-9 : 0));

    backend->muon(backend, &op, MUON_NORMALIZE);
    const double *blend = tensor_values(&direction);
    for (int i = 0; i < COUNT; i++) want[i] = blend[i] / 3;
    assert_tensor_near("x", &x, want, 3e-8);

    backend->muon(backend, &op, MUON_UPDATE);
    const double *update = tensor_values(&x);
    for (int i = 0; i < TOTAL; i++)
        want[i] = is_muons(i) && !skipped ? w[i] * (1 - LR * DECAY) - LR * 40 * update[i - FIRST] : w[i];
    assert_tensor_near("weights", &weights, want, 2e-7);
    rig_reset();
}

TEST(the_stages_blend_normalize_and_update_one_matrix) {
    check_stages(FORMAT_FP32, FORMAT_FP32, false);
    check_stages(FORMAT_FP32, FORMAT_BF16, false);
    check_stages(FORMAT_BF16, FORMAT_FP16, false);
    check_stages(FORMAT_FP16, format_in_fp32(FORMAT_E4M3), false);
    check_stages(FORMAT_FP32, FORMAT_BF16, true);
}

TEST(combine_rounds_once_and_works_in_place) {
    enum { ROWS = 37, COLS = 301, SIZE = ROWS * COLS };
    for (int f = 0; f < LENGTH(STORAGE_FORMATS); f++) {
        const double *x = host_random(SIZE, 1, STORAGE_FORMATS[f]), *y = host_random(SIZE, 1, FORMAT_FP32);
        const Tensor out = device_tensor(x, ROWS, COLS, STORAGE_FORMATS[f]),
                     other = device_tensor(y, ROWS, COLS, FORMAT_FP32);
        double *want = host_zeros(SIZE);
        for (int i = 0; i < SIZE; i++) want[i] = -4.75 * x[i] + 2.5 * y[i];
        backend->combine(backend, &out, -4.75f, &out, 2.5f, &other);
        assert_tensor_near("out", &out, want, 6e-7);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(adamw_keeps_muons_momentum_and_leaves_its_weights),
        RIG_TEST(the_stages_blend_normalize_and_update_one_matrix),
        RIG_TEST(combine_rounds_once_and_works_in_place),
    };
    return rig_run("Muon", tests, LENGTH(tests));
}

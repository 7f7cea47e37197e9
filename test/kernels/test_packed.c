// These tests compare products, embeddings and rounding of packed weights with references in double.
#include "test/kernels/rig.h"

static const CodeKind KINDS[] = {CODES_INT8, CODES_INT4, CODES_E4M3, CODES_E2M1};

static double value_of(CodeKind kind, uint32_t code) {
    static const double E2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    if (kind == CODES_E2M1) return (code & 8 ? -1 : 1) * E2M1[code & 7];
    return kind == CODES_E4M3 ? (double)format_decode(FORMAT_E4M3, code) : code;
}

typedef struct {
    PackedMatrix on_device;
    double *levels;       // [inputs, outputs]: the weights without their input scales
    double *input_scales; // [inputs]
} Weights;

// The weights are laid out as the manual says, without the index functions that are under test.
static Weights random_weights(int64_t K, int64_t N, Packing p) {
    const int bits = p.kind == CODES_INT4 || p.kind == CODES_E2M1 ? 4 : 8, per_word = 32 / bits;
    const int64_t group = p.group ? p.group : K, groups = ceil_div(K, group),
                  span = ceil_div(group, per_word);
    const int64_t count = round_up(N, 32) * groups;
    uint32_t *words = (uint32_t *)host_zeros(count * span);
    uint16_t *scales = (uint16_t *)host_zeros(count);
    uint8_t *zeros = (uint8_t *)host_zeros(count);
    const double *steps = host_random(count, p.kind == CODES_E4M3 ? 1e-2 : ldexp(1, -bits), FORMAT_BF16);
    Weights w = {.levels = host_zeros(K * N), .input_scales = host_random(K, 2, FORMAT_FP32)};
    for (int64_t i = 0; i < count; i++) {
        scales[i] = (uint16_t)format_encode(FORMAT_BF16, (float)steps[i], false);
        zeros[i] = (uint8_t)(p.zero_point           ? rig_random_below(1u << bits)
                             : p.kind <= CODES_INT4 ? 1u << (bits - 1)
                                                    : 0);
    }
    for (int64_t i = 0; i < K * N; i++) {
        const int64_t k = i / N, n = i % N, strip = n / 32 * groups + k / group, level = strip * 32 + n % 32;
        uint32_t code = (uint32_t)rig_random_below(1u << bits);
        if (isnan(value_of(p.kind, code))) code = 0;
        words[(strip * span + k % group / per_word) * 32 + n % 32] |= code << k % group % per_word * bits;
        w.levels[i] = steps[level] * (value_of(p.kind, code) - zeros[level]);
    }
    w.on_device = (PackedMatrix){.words = device_copy(words, 4 * count * span),
                                 .scales = device_copy(scales, 2 * count),
                                 .zeros = p.zero_point ? device_copy(zeros, count) : NULL,
                                 .input_scales = device_floats(w.input_scales, K),
                                 .inputs = K,
                                 .outputs = N,
                                 .group = group,
                                 .kind = p.kind};
    return w;
}

// Multiplies a row by its input scales. For an integer product, it also rounds the row as INT8 does.
static void scale_row(double *row, const Weights *w) {
    const int64_t K = w->on_device.inputs;
    float amax = 0;
    for (int64_t k = 0; k < K; k++)
        amax = fmaxf(amax, fabsf((float)(row[k] = (float)(row[k] * w->input_scales[k]))));
    for (int64_t k = 0; w->on_device.integer_inputs && amax > 0 && k < K; k++)
        row[k] = (double)rintf((float)row[k] / (amax / 127)) * (amax / 127);
}

static void check_product(int64_t M, int64_t K, int64_t N, Packing p, bool integer_inputs) {
    Weights w = random_weights(K, N, p);
    w.on_device.integer_inputs = integer_inputs;
    double *a = host_random(M * K, 1, FORMAT_FP32), *want = host_random(M * N, 1, FORMAT_FP32);
    if (M > 1) memset(a + K, 0, (size_t)K * sizeof *a); // one row has an amax of 0
    const Matmul m = {.out = device_tensor(NULL, M, N, FORMAT_FP32),
                      .aux = device_tensor(want, M, N, FORMAT_FP32),
                      .a = operand_along(device_tensor(a, M, K, FORMAT_FP32), SUM_OVER_COLS),
                      .b = operand_along(fp32_tensor(NULL, K, N), SUM_OVER_ROWS),
                      .product.format = FORMAT_FP32,
                      .epilogue = EPILOGUE_ADD,
                      .packed = w.on_device};
    backend->matmul(backend, &m);
    for (int64_t r = 0; r < M; r++) {
        scale_row(a + r * K, &w);
        for (int64_t i = 0; i < K * N; i++) want[r * N + i % N] += a[r * K + i / N] * w.levels[i];
    }
    assert_tensor_near("out", &m.out, want, 2e-6 * sqrt((double)K));
    rig_reset();
}

// A shape is rows, inputs, outputs and group size.
// Most are no multiple of a word, a group or a panel, and one is a multiple of all three.
static const int64_t SHAPES[][4] = {{1, 1, 1, 0},    {1, 77, 45, 13},   {1, 290, 33, 128}, {3, 50, 7, 0},
                                    {13, 77, 45, 9}, {1, 256, 64, 128}, {9, 530, 35, 100}};

TEST(products_of_every_kind) {
    for (int s = 0; s < LENGTH(SHAPES); s++) {
        const int64_t *n = SHAPES[s];
        for (int k = 0; k < LENGTH(KINDS); k++)
            check_product(n[0], n[1], n[2], (Packing){KINDS[k], n[3], false}, false);
        check_product(n[0], n[1], n[2], (Packing){s % 2 ? CODES_INT4 : CODES_INT8, n[3], true}, false);
    }
}

TEST(integer_products) {
    for (int s = 0; s < LENGTH(SHAPES); s++)
        check_product(SHAPES[s][0], SHAPES[s][1], SHAPES[s][2], (Packing){CODES_INT8, SHAPES[s][3], s % 2},
                      true);
}

TEST(a_row_that_is_split_into_tasks) {
    check_product(1, 40, 2100, (Packing){CODES_INT4, 16, false}, false);
    check_product(1, 40, 2100, (Packing){CODES_INT8, 0, false}, true);
}

TEST(embeddings) {
    enum { WIDTH = 21, VOCAB = 37, CONTEXT = 2, ROWS = 4 };
    static const int32_t TOKENS[ROWS] = {36, 0, 32, 31};
    for (int k = 0; k < LENGTH(KINDS); k++) {
        const Weights w = random_weights(WIDTH, VOCAB, (Packing){KINDS[k], 10, KINDS[k] == CODES_INT4});
        double *positions = host_random(CONTEXT * WIDTH, 1, FORMAT_FP32), *want = host_zeros(ROWS * WIDTH);
        for (int i = 0; i < ROWS * WIDTH; i++)
            want[i] = 2 * (w.levels[i % WIDTH * VOCAB + TOKENS[i / WIDTH]] * w.input_scales[i % WIDTH] +
                           positions[i % (CONTEXT * WIDTH)]);
        float *out = device_floats(NULL, ROWS * WIDTH);
        const Embedding e = {.tokens = device_copy(TOKENS, sizeof TOKENS),
                             .rows = ROWS,
                             .context = CONTEXT,
                             .width = WIDTH,
                             .vocab = VOCAB,
                             .gain = 2,
                             .packed = w.on_device};
        backend->embed_forward(backend, out, NULL, device_floats(positions, CONTEXT * WIDTH), &e);
        assert_floats_near("out", out, ROWS * WIDTH, want, 2e-6);
    }
}

// Rounds each weight to its nearest level by trying every code.
static void round_by_search(double *w, int64_t count, int64_t step, Packing p) {
    const int codes = p.kind == CODES_INT4 || p.kind == CODES_E2M1 ? 16 : 256;
    double low = 0, high = 0;
    for (int64_t i = 0; i < count; i++) {
        low = fmin(low, w[i * step]);
        high = fmax(high, w[i * step]);
    }
    const double largest = high > -low ? high : low;
    const double scale =
        rounded(FORMAT_BF16, p.zero_point           ? (high - low) / (codes - 1)
                             : p.kind == CODES_INT4 ? largest / -8
                                                    : fabs(largest) / (p.kind == CODES_INT8   ? 127
                                                                       : p.kind == CODES_E4M3 ? 448
                                                                                              : 6));
    const double zero = p.zero_point && scale > 0 ? fmin(rint(-low / scale), codes - 1)
                        : p.kind <= CODES_INT4    ? codes / 2.0
                                                  : 0;
    for (int64_t i = 0; i < count; i++) {
        double best = INFINITY;
        for (int code = 0; code < codes; code++) {
            const double level = scale * (value_of(p.kind, (uint32_t)code) - zero);
            if (fabs(level - w[i * step]) < fabs(best - w[i * step])) best = level;
        }
        w[i * step] = best;
    }
}

TEST(weights_go_to_their_nearest_levels) {
    enum { K = 43, N = 5 };
    for (int i = 0; i < 12; i++) {
        const Packing p = {KINDS[i % 4], i % 3 ? 16 : 0, i >= 8 && i % 4 < 2};
        const int64_t input_step = i < 4 ? 1 : N, output_step = i < 4 ? K : 1, group = p.group ? p.group : K;
        double *w = host_random(K * N, 0.3, FORMAT_FP32);
        // Output 0 has weights that are all zero, and output 1 has weights of one sign.
        for (int k = 0; k < K; k++) {
            w[k * input_step] = 0;
            w[k * input_step + output_step] += 0.5;
        }
        const WeightRounding op = {.out = device_floats(NULL, K * N),
                                   .in = device_floats(w, K * N),
                                   .inputs = K,
                                   .outputs = N,
                                   .input_step = input_step,
                                   .output_step = output_step,
                                   .packing = p};
        backend->round_weights(backend, &op);
        for (int64_t k = 0; k < K; k += group)
            for (int n = 0; n < N; n++)
                round_by_search(w + k * input_step + n * output_step, min_i64(group, K - k), input_step, p);
        assert_floats_near("levels", op.out, K * N, w, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {RIG_TEST(products_of_every_kind), RIG_TEST(integer_products),
                                       RIG_TEST(a_row_that_is_split_into_tasks), RIG_TEST(embeddings),
                                       RIG_TEST(weights_go_to_their_nearest_levels)};
    return rig_run("packed weights", tests, LENGTH(tests));
}

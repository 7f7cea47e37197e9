// These tests compare the rotary positions and SwiGLU with plain loops in double.
#include "test/kernels/reference_norm.h"
#include "test/kernels/rig.h"

typedef struct {
    int64_t B, T, H, G, size;
    enum { NO_NORM, PLAIN_NORM, LEARNED_NORM } norm;
} Shape;

static void rotate(double *out, const double *x, const double *table, int64_t size, double sign) {
    for (int64_t i = 0, n = size / 2; i < n; i++) {
        out[i] = x[i] * table[i] - x[i + n] * table[i + n] * sign;
        out[i + n] = x[i + n] * table[i] + x[i] * table[i + n] * sign;
    }
}

typedef struct {
    double *out, *din, *dweight;
    const double *in, *dout, *weight, *table;
} Head;

static void reference_head(Head h, Shape s) {
    double y[160], dy[160], weighted[160];
    rotate(dy, h.dout, h.table, s.size, -1);
    for (int64_t i = 0; i < s.size; i++) weighted[i] = dy[i] * (h.weight ? h.weight[i] : 1);
    memcpy(y, h.in, (size_t)s.size * sizeof *y);
    memcpy(h.din, dy, (size_t)s.size * sizeof *dy);
    if (s.norm) reference_norm(y, h.din, h.in, weighted, s.size, false, 0.125);
    for (int64_t i = 0; h.weight && i < s.size; i++) {
        h.dweight[i] += dy[i] * y[i];
        y[i] *= h.weight[i];
    }
    rotate(h.out, y, h.table, s.size, 1);
}

static void assert_column_sums(const ColumnSums *sums, const Tensor *of) {
    const double *values = tensor_values(of);
    double *want = host_zeros(of->cols);
    for (int64_t i = 0; i < of->rows * of->cols; i++) want[i % of->cols] += values[i];
    assert_floats_near("column sums", sums->data, of->cols, want, 2e-6 * (double)of->rows);
}

static Byproducts with_sums(int64_t cols) {
    return (Byproducts){.sums = {.data = device_floats(NULL, cols),
                                 .count = cols,
                                 .cast = {FORMAT_FP32, NULL},
                                 .overwrite = true}};
}

// The three projections have `formats`, and the output has the first.
static void check_rotary(Shape s, const Format *formats, bool overwrite) {
    const int64_t R = s.B * s.T, heads[] = {s.H, s.G, s.G}, cols = (s.H + 2 * s.G) * s.size;
    const double *table = host_random(s.T * s.size, 1, FORMAT_FP32),
                 *dout = host_random(R * cols, 1, formats[0]);
    Rotary op = {.out = device_tensor(NULL, R, cols, formats[0]),
                 .table = device_floats(table, s.T * s.size),
                 .context = s.T,
                 .head_size = s.size,
                 .norm_epsilon = s.norm ? 0.125f : 0,
                 .normalized = {{FORMAT_FP32, NULL}, {FORMAT_FP32, NULL}}};
    RotaryGradients g = {.dout = device_tensor(dout, R, cols, formats[0]), .overwrite = overwrite};
    double *out = host_zeros(R * cols), *din[HEAD_KINDS], *dweights[HEAD_KINDS] = {0};
    for (int64_t kind = HEAD_Q, first = 0; kind < HEAD_KINDS; first += heads[kind++] * s.size) {
        const int64_t width = heads[kind] * s.size;
        const double *in = host_random(R * width, 2, formats[kind]), *weight = NULL;
        op.in[kind] = device_tensor(in, R, width, formats[kind]);
        g.din[kind] = device_tensor(NULL, R, width, formats[kind]);
        g.also[kind] = with_sums(width);
        din[kind] = host_zeros(R * width);
        if (s.norm == LEARNED_NORM && kind != HEAD_V) {
            weight = host_random(s.size, 1, FORMAT_FP32);
            dweights[kind] = overwrite ? host_zeros(s.size) : host_random(s.size, 1, FORMAT_FP32);
            op.weights[kind] = device_floats(weight, s.size);
            g.dweights[kind] = device_floats(overwrite ? NULL : dweights[kind], s.size);
        }
        for (int64_t at = 0; at < R * width; at += s.size) {
            const int64_t row = at / width, packed = row * cols + first + at % width;
            memcpy(out + packed, in + at, (size_t)s.size * sizeof *out);
            memcpy(din[kind] + at, dout + packed, (size_t)s.size * sizeof *out);
            if (kind != HEAD_V)
                reference_head((Head){.out = out + packed,
                                      .din = din[kind] + at,
                                      .dweight = dweights[kind],
                                      .in = in + at,
                                      .dout = dout + packed,
                                      .weight = weight,
                                      .table = table + row % s.T * s.size},
                               s);
        }
    }
    backend->rotary_forward(backend, &op);
    backend->rotary_backward(backend, &g, &op);
    backend->finish_sums(backend);
    assert_tensor_near("out", &op.out, out, 1e-6);
    for (int kind = HEAD_Q; kind < HEAD_KINDS; kind++) {
        assert_tensor_near("din", &g.din[kind], din[kind], 1e-6);
        assert_column_sums(&g.also[kind].sums, &g.din[kind]);
        if (dweights[kind])
            assert_floats_near("dweight", g.dweights[kind], s.size, dweights[kind],
                               2e-6 * sqrt((double)(R * s.H)));
    }
    rig_reset();
}

TEST(rotary) {
    static const Shape SHAPES[] = {
        {5, 17, 3, 1, 12, NO_NORM},      {2, 40, 4, 2, 64, NO_NORM},     {1, 1, 1, 1, 2, NO_NORM},
        {3, 9, 2, 2, 10, PLAIN_NORM},    {7, 31, 6, 2, 6, LEARNED_NORM}, {2, 35, 4, 1, 128, LEARNED_NORM},
        {1, 5, 2, 1, 150, LEARNED_NORM}, {2, 19, 7, 3, 48, NO_NORM},     {1, 9, 3, 3, 96, LEARNED_NORM}};
    for (int i = 0; i < 3 * LENGTH(SHAPES); i++) {
        const Format f = STORAGE_FORMATS[i % 3];
        check_rotary(SHAPES[i / 3], (Format[]){f, f, f}, i % 2);
    }
    check_rotary((Shape){2, 9, 4, 2, 32, LEARNED_NORM}, STORAGE_FORMATS, true);
}

static void assert_same_bits(const Tensor *a, const Tensor *b) {
    assert_memory_equal(tensor_values(a), tensor_values(b), (size_t)(a->rows * a->cols) * sizeof(double));
}

static Tensor random_tensor(int64_t rows, int64_t cols, Format f) {
    return device_tensor(host_random(rows * cols, 2, f), rows, cols, f);
}

// Replaces a tensor that has been written and counted by a new one that is not counted, and returns the old
// one.
static Tensor renew_uncounted(Tensor *t) {
    const Tensor old = *t;
    *t = device_tensor(NULL, old.rows, old.cols, old.cast.format);
    t->cast.counts = NULL;
    return old;
}

// A GPU has other kernels for a step that counts nothing.
static void check_uncounted_rotary(Shape s, Format f) {
    const int64_t R = s.B * s.T, heads[] = {s.H, s.G, s.G}, cols = (s.H + 2 * s.G) * s.size;
    Rotary op = {.out = device_tensor(NULL, R, cols, f),
                 .table = random_tensor(s.T, s.size, FORMAT_FP32).data,
                 .context = s.T,
                 .head_size = s.size,
                 .norm_epsilon = s.norm ? 0.125f : 0,
                 .normalized = {counted_cast(f), counted_cast(f)}};
    RotaryGradients g = {.dout = random_tensor(R, cols, f), .overwrite = true};
    Tensor dweights[2], *results[HEAD_KINDS + 3] = {&op.out}, counted[HEAD_KINDS + 3];
    int count = 1;
    for (int kind = HEAD_Q; kind < HEAD_KINDS; kind++) {
        op.in[kind] = random_tensor(R, heads[kind] * s.size, f);
        *(results[count++] = &g.din[kind]) = device_tensor(NULL, R, op.in[kind].cols, f);
        if (s.norm != LEARNED_NORM || kind == HEAD_V) continue;
        op.weights[kind] = random_tensor(1, s.size, FORMAT_FP32).data;
        *(results[count++] = &dweights[kind]) = device_tensor(NULL, 1, s.size, FORMAT_FP32);
    }
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; pass == 1 && i < count; i++) counted[i] = renew_uncounted(results[i]);
        for (int kind = HEAD_Q; kind < HEAD_V; kind++) {
            if (op.weights[kind]) g.dweights[kind] = dweights[kind].data;
            if (pass == 0) continue;
            assert_int_equal(counts_of(op.normalized[kind]).nonzero, s.norm ? R * op.in[kind].cols : 0);
            op.normalized[kind].counts = NULL;
        }
        backend->rotary_forward(backend, &op);
        backend->rotary_backward(backend, &g, &op);
        backend->finish_sums(backend);
    }
    assert_int_equal(counts_of(counted[0].cast).nonzero, R * cols);
    for (int i = 0; i < count; i++) assert_same_bits(results[i], &counted[i]);
    rig_reset();
}

TEST(counting_changes_no_bit_of_the_rotary_positions) {
    static const Shape SHAPES[] = {{3, 13, 5, 3, 128, LEARNED_NORM},
                                   {2, 35, 9, 3, 32, PLAIN_NORM},
                                   {1, 7, 2, 1, 256, LEARNED_NORM},
                                   {2, 19, 7, 3, 48, NO_NORM},
                                   {1, 9, 3, 1, 96, LEARNED_NORM}};
    for (int i = 0; i < LENGTH(SHAPES); i++)
        check_uncounted_rotary(SHAPES[i], i % 2 ? FORMAT_FP16 : FORMAT_BF16);
}

// The normalized values are 1, 1, 1 and sqrt(1 / 4), times sqrt(16 / 13), which E5M2 rounds to 1, 1, 1 and
// 0.5.
TEST(a_qk_norm_rounds_before_its_weight_and_counts_once) {
    const double x[] = {8, 8, 8, 4}, weight[] = {3, 3, 3, 3}, unturned[] = {1, 1, 0, 0},
                 ones[12] = {1, 1, 1, 1};
    const Tensor in = device_tensor(x, 1, 4, FORMAT_FP32);
    const Rotary op = {.out = device_tensor(NULL, 1, 12, FORMAT_FP32),
                       .in = {in, in, in},
                       .table = device_floats(unturned, 4),
                       .context = 1,
                       .head_size = 4,
                       .norm_epsilon = 1e-6f,
                       .normalized = {counted_cast(format_in_fp32(FORMAT_E5M2)), counted_cast(FORMAT_BF16)},
                       .weights = {device_floats(weight, 4), device_floats(weight, 4)}};
    RotaryGradients g = {.dweights = {device_floats(NULL, 4), device_floats(NULL, 4)},
                         .overwrite = true,
                         .dout = device_tensor(ones, 1, 12, FORMAT_FP32)};
    for (int kind = HEAD_Q; kind < HEAD_KINDS; kind++) g.din[kind] = device_tensor(NULL, 1, 4, FORMAT_FP32);
    backend->rotary_forward(backend, &op);
    backend->rotary_backward(backend, &g, &op);
    backend->finish_sums(backend);
    const double key = 3 * rounded(FORMAT_BF16, sqrt(16.0 / 13));
    assert_tensor_near("out", &op.out, (double[]){3, 3, 3, 1.5, key, key, key, key / 2, 8, 8, 8, 4}, 0);
    assert_floats_near("dweight", g.dweights[HEAD_Q], 4, (double[]){1, 1, 1, 0.5}, 0);
    for (int kind = HEAD_Q; kind < HEAD_V; kind++)
        assert_int_equal(counts_of(op.normalized[kind]).nonzero, 4);
}

// The two inner roundings have the format `inner`. A tie in one of them may fall either way, by one of its
// ULPs.
static void check_swiglu(int64_t R, int64_t F, Format f, Format inner, double bound) {
    const double *gate = host_random(R * F, bound, f), *up = host_random(R * F, 1, f),
                 *dout = host_random(R * F, 1, f);
    const SwiGlu op = {.out = device_tensor(NULL, R, F, f),
                       .gate = device_tensor(gate, R, F, f),
                       .up = device_tensor(up, R, F, f),
                       .activation = counted_cast(inner)};
    const SwiGluGradients g = {.dgate = device_tensor(NULL, R, F, f),
                               .dup = device_tensor(NULL, R, F, f),
                               .dout = device_tensor(dout, R, F, f),
                               .dactivation = counted_cast(inner),
                               .of_dgate = with_sums(F),
                               .of_dup = with_sums(F)};
    backend->swiglu_forward(backend, &op);
    backend->swiglu_backward(backend, &g, &op);
    backend->finish_sums(backend);
    const double *got_out = tensor_values(&op.out), *got_dup = tensor_values(&g.dup);
    double *dgate = host_zeros(R * F);
    int64_t ties = 0;
    for (int64_t i = 0; i < R * F; i++) {
        const double sigmoid = 1 / (1 + exp(-gate[i])), silu = rounded(inner, gate[i] * sigmoid);
        const double slack = (1e-6 + epsilon_of(f) / 2) * fabs(silu) + 4e-8,
                     tie = epsilon_of(inner) * fabs(silu) + 6e-8;
        ties += fabs(got_out[i] - silu * up[i]) > slack || fabs(got_dup[i] - silu * dout[i]) > slack;
        assert_near(got_out[i], silu * up[i], slack + tie);
        assert_near(got_dup[i], silu * dout[i], slack + tie);
        dgate[i] = rounded(inner, dout[i] * up[i]) * sigmoid * (1 + gate[i] * (1 - sigmoid));
    }
    assert_true(ties <= R * F / 200);
    assert_tensor_near("dgate", &g.dgate, dgate, 1e-6);
    assert_column_sums(&g.of_dgate.sums, &g.dgate);
    if (bound < 10) assert_column_sums(&g.of_dup.sums, &g.dup);
    if (inner != FORMAT_FP32 && bound < 10)
        assert_near((double)counts_of(op.activation).nonzero, (double)(R * F), 2);
    rig_reset();
}

TEST(swiglu) {
    for (int i = 0; i < LENGTH(STORAGE_FORMATS); i++) {
        const Format f = STORAGE_FORMATS[i];
        check_swiglu(85, 96, f, f, 4);
        check_swiglu(37, 531, f, f, 4);
        check_swiglu(1, 1, f, f, 4);
        check_swiglu(9, 40, f, f, 300); // exp(300) overflows fp32.
    }
    check_swiglu(30, 64, FORMAT_FP32, FORMAT_BF16, 4);
}

TEST(swiglu_overflows_in_fp16_and_passes_a_nan_on) {
    const SwiGlu op = {.out = device_tensor(NULL, 1, 3, FORMAT_FP16),
                       .gate = device_tensor((double[]){300, NAN, -300}, 1, 3, FORMAT_FP16),
                       .up = device_tensor((double[]){300, 1, 300}, 1, 3, FORMAT_FP16),
                       .activation = {FORMAT_FP16, NULL}};
    backend->swiglu_forward(backend, &op);
    const double *out = tensor_values(&op.out);
    assert_true(isinf(out[0]) && isnan(out[1]) && out[2] == 0);
    assert_int_equal(counts_of(op.out.cast).overflowed, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(rotary), RIG_TEST(counting_changes_no_bit_of_the_rotary_positions),
        RIG_TEST(a_qk_norm_rounds_before_its_weight_and_counts_once), RIG_TEST(swiglu),
        RIG_TEST(swiglu_overflows_in_fp16_and_passes_a_nan_on)};
    return rig_run("Llama's layers", tests, LENGTH(tests));
}

// These tests compare matmul and its epilogues with a plain loop in double. The operands lie on a grid on
// which every sum is exact in fp32, so the rounded product must match to the bit.
#include <stdlib.h>

#include "test/kernels/rig.h"

typedef struct {
    int64_t M, N, K;
    SummedAxis a_axis, b_axis;
    Format a, b, product;
    Epilogue epilogue;
    bool bias;
} Case;

// fp8 tensor cores keep 14 bits of a sum of up to 128 products. fp8 values get a coarse grid, on which such a
// sum is at most 128 x 9 steps.
static double *grid_values(int64_t count, Format format) {
    const uint64_t steps = format_bytes(format) == 1 ? 3 : 90;
    double *values = host_zeros(count);
    for (int64_t i = 0; i < count; i++)
        values[i] = rounded(format, ((double)rig_random_below(2 * steps + 1) - (double)steps) /
                                        (steps == 3 ? 4 : 128));
    return values;
}

static Operand make_operand(double **values, int64_t outer, int64_t depth, SummedAxis axis, Format format,
                            float inverse_scale) {
    *values = grid_values(outer * depth, format); // as [outer, depth]
    double *stored = host_zeros(outer * depth);
    for (int64_t i = 0; i < outer; i++)
        for (int64_t k = 0; k < depth; k++)
            stored[axis == SUM_OVER_COLS ? i * depth + k : k * outer + i] = (*values)[i * depth + k];
    Operand operand = operand_along(axis == SUM_OVER_COLS ? device_tensor(stored, outer, depth, format)
                                                          : device_tensor(stored, depth, outer, format),
                                    axis);
    if (format_bytes(format) == 1) {
        const DelayedScale scale = {.inverse_scale = inverse_scale};
        operand.tensor.scale = device_copy(&scale, sizeof scale);
        for (int64_t i = 0; i < outer * depth; i++) (*values)[i] *= inverse_scale;
    }
    return operand;
}

static double normal_cdf(double x) { return erfc(-x / sqrt(2)) / 2; }
static double tanh_of(double x) { return tanh(sqrt(2 / PI) * (x + 0.044715 * x * x * x)); }
static double gelu(double x, bool by_tanh) { return x * (by_tanh ? (1 + tanh_of(x)) / 2 : normal_cdf(x)); }
static double gelu_slope(double x, bool by_tanh) {
    if (!by_tanh) return normal_cdf(x) + x * exp(-x * x / 2) / sqrt(2 * PI);
    return (1 + tanh_of(x) + x * (1 - pow(tanh_of(x), 2)) * sqrt(2 / PI) * (1 + 3 * 0.044715 * x * x)) / 2;
}

static void check_with_gelu(Case c, bool by_tanh) {
    const int64_t size = c.M * c.N;
    double *a, *b, *product = host_zeros(size), *want = host_zeros(size);
    const double *bias = c.bias ? grid_values(c.N, c.product) : host_zeros(c.N);
    const Format out_format = c.epilogue == EPILOGUE_ADD ? FORMAT_FP32 : c.product;
    // A residual lies on the grid too, since the library adds it before the bias.
    const double *aux =
        c.epilogue == EPILOGUE_ADD ? grid_values(size, out_format) : host_random(size, 3, out_format);
    Matmul m = {.epilogue = c.epilogue, .product = counted_cast(c.product), .tanh_gelu = by_tanh};
    m.a = make_operand(&a, c.M, c.K, c.a_axis, c.a, 0.25f);
    m.b = make_operand(&b, c.N, c.K, c.b_axis, c.b, 8);
    if (c.bias) m.bias = device_tensor(bias, 1, c.N, c.product);
    if (c.epilogue != EPILOGUE_STORE)
        m.aux = device_tensor(c.epilogue == EPILOGUE_GELU ? NULL : aux, c.M, c.N, out_format);
    const bool in_place = c.epilogue == EPILOGUE_ADD && c.a_axis == SUM_OVER_ROWS; // as a weight gradient is
    m.out = in_place ? m.aux : device_tensor(NULL, c.M, c.N, out_format);
    backend->matmul(backend, &m);

    double largest = 0;
    uint64_t nonzero = 0;
    for (int64_t i = 0; i < size; i++) {
        double sum = bias[i % c.N];
        for (int64_t k = 0; k < c.K; k++) sum += a[i / c.N * c.K + k] * b[i % c.N * c.K + k];
        const double p = product[i] = rounded(c.product, sum);
        largest = fmax(largest, fabs(p));
        nonzero += sum != 0;
        want[i] = c.epilogue == EPILOGUE_STORE  ? p
                  : c.epilogue == EPILOGUE_ADD  ? (float)(aux[i] + p)
                  : c.epilogue == EPILOGUE_GELU ? gelu(p, by_tanh)
                                                : p * gelu_slope(aux[i], by_tanh);
    }
    const double slack = c.epilogue == EPILOGUE_GELU            ? 3e-7
                         : c.epilogue == EPILOGUE_GELU_BACKWARD ? 4e-7 * largest
                                                                : 0;
    assert_tensor_near("out", &m.out, want, slack);
    if (c.epilogue == EPILOGUE_GELU) assert_tensor_near("aux", &m.aux, product, 0);
    if (c.product != FORMAT_FP32) assert_int_equal(counts_of(m.product).nonzero, nonzero);
    rig_reset();
}

static void check_matmul(Case c) { check_with_gelu(c, false); }

// Checks the three products of a linear layer, in the formats of one recipe.
static void check_linear(int64_t rows, int64_t in, int64_t out, Format input, Format gradient,
                         Format product) {
    for (Epilogue e = EPILOGUE_STORE; e <= EPILOGUE_GELU; e++)
        check_matmul((Case){rows, out, in, SUM_OVER_COLS, SUM_OVER_ROWS, input, input, product, e, true});
    check_matmul(
        (Case){rows, in, out, SUM_OVER_COLS, SUM_OVER_COLS, gradient, input, product, EPILOGUE_STORE, false});
    check_matmul((Case){rows, in, out, SUM_OVER_COLS, SUM_OVER_COLS, gradient, input, product,
                        EPILOGUE_GELU_BACKWARD, false});
    const Format weight_gradient = product == FORMAT_FP16 ? product : FORMAT_FP32;
    check_matmul((Case){in, out, rows, SUM_OVER_ROWS, SUM_OVER_ROWS, input, gradient, weight_gradient,
                        EPILOGUE_ADD, false});
}

TEST(linear_layers_of_the_odd_model_and_of_a_round_one) {
    static const int64_t SHAPES[][3] = {
        {85, 36, 108}, {85, 144, 36}, {85, 36, 65}, {7, 40, 257}, {64, 32, 96}};
    for (int s = 0; s < LENGTH(SHAPES); s++) {
        const int64_t *n = SHAPES[s];
        for (int i = 0; i < LENGTH(STORAGE_FORMATS); i++)
            check_linear(n[0], n[1], n[2], STORAGE_FORMATS[i], STORAGE_FORMATS[i], STORAGE_FORMATS[i]);
        check_linear(n[0], n[1], n[2], FORMAT_E4M3, FORMAT_E5M2, FORMAT_BF16);
    }
}

TEST(sizes_around_the_register_tile_in_every_layout) {
    static const int64_t COLS[] = {1, 3, 8, 15, 16, 17, 31, 32, 33, 65};
    int trial = 0;
    for (int64_t M = 1; M <= 19; M++) {
        for (int n = 0; n < LENGTH(COLS); n++, trial++) {
            const Format f = STORAGE_FORMATS[trial % 3];
            const SummedAxis a_axis = (SummedAxis)rig_random_below(2),
                             b_axis = (SummedAxis)rig_random_below(2);
            check_matmul((Case){M, COLS[n], 1 + trial % 11, a_axis, b_axis, f, f, f,
                                (Epilogue)rig_random_below(4), trial % 7 < 3});
        }
    }
}

TEST(gpt_2_s_gelu_and_its_slope) {
    for (Epilogue e = EPILOGUE_GELU; e <= EPILOGUE_GELU_BACKWARD; e++)
        for (int i = 0; i < LENGTH(STORAGE_FORMATS); i++) {
            const Format f = STORAGE_FORMATS[i];
            check_with_gelu((Case){19, 150, 30, SUM_OVER_COLS, SUM_OVER_ROWS, f, f, f, e, true}, true);
        }
}

TEST(one_row_in_several_tasks) {
    for (SummedAxis axis = SUM_OVER_COLS; axis <= SUM_OVER_ROWS; axis++) {
        check_matmul((Case){1, 1003, 77, SUM_OVER_COLS, axis, FORMAT_BF16, FORMAT_BF16, FORMAT_BF16,
                            EPILOGUE_ADD, true});
        check_matmul((Case){1, 1003, 77, SUM_OVER_COLS, axis, FORMAT_FP32, FORMAT_FP32, FORMAT_FP32,
                            EPILOGUE_ADD, true});
        check_matmul((Case){1, 1003, 77, SUM_OVER_COLS, axis, FORMAT_E4M3, FORMAT_E4M3, FORMAT_BF16,
                            EPILOGUE_GELU, true});
    }
}

TEST(sizes_past_the_cache_blocks) {
    check_matmul((Case){101, 70, 1030, SUM_OVER_COLS, SUM_OVER_ROWS, FORMAT_FP32, FORMAT_FP32, FORMAT_FP32,
                        EPILOGUE_ADD, true});
    check_matmul((Case){13, 1100, 520, SUM_OVER_COLS, SUM_OVER_COLS, FORMAT_BF16, FORMAT_BF16, FORMAT_BF16,
                        EPILOGUE_GELU, true});
    check_matmul((Case){9, 1030, 60, SUM_OVER_COLS, SUM_OVER_ROWS, FORMAT_FP16, FORMAT_FP16, FORMAT_FP16,
                        EPILOGUE_STORE, true});
    check_matmul((Case){200, 270, 101, SUM_OVER_ROWS, SUM_OVER_ROWS, FORMAT_FP16, FORMAT_FP16, FORMAT_FP16,
                        EPILOGUE_ADD, false});
    check_matmul((Case){20, 35, 1999, SUM_OVER_ROWS, SUM_OVER_ROWS, FORMAT_E4M3, FORMAT_E5M2, FORMAT_FP32,
                        EPILOGUE_ADD, false});
}

// On a GPU these go in slices, since the product is larger than the scratch memory that the rig asks for.
TEST(a_product_of_many_slices) {
    check_matmul((Case){1700, 1450, 2, SUM_OVER_COLS, SUM_OVER_COLS, FORMAT_FP16, FORMAT_FP16, FORMAT_FP16,
                        EPILOGUE_STORE, true});
    check_matmul((Case){1700, 1450, 3, SUM_OVER_ROWS, SUM_OVER_ROWS, FORMAT_E4M3, FORMAT_E5M2, FORMAT_BF16,
                        EPILOGUE_STORE, false});
}

// The head's weight gradient has fewer rows than its first operand has columns. The others hold NaN here.
static void check_padded_gradient(int64_t M, int64_t stride, Format f, Format product, bool overwrites) {
    enum { N = 24, K = 5 };
    double *a = grid_values(K * stride, f), *want = overwrites ? host_zeros(M * N) : grid_values(M * N, f);
    const double *b = grid_values(K * N, f);
    for (int64_t i = 0; i < K * stride; i++) a[i] = i % stride < M ? a[i] : NAN;
    Matmul m = {.out = device_tensor(overwrites ? NULL : want, M, N, FORMAT_FP32),
                .a = operand_along(device_tensor(a, K, stride, f), SUM_OVER_ROWS),
                .b = operand_along(device_tensor(b, K, N, f), SUM_OVER_ROWS),
                .product = counted_cast(product),
                .epilogue = EPILOGUE_ADD};
    if (!overwrites) m.aux = m.out;
    backend->matmul(backend, &m);
    uint64_t nonzero = 0;
    for (int64_t i = 0; i < M * N; i++) {
        double sum = 0;
        for (int64_t k = 0; k < K; k++) sum += a[k * stride + i / N] * b[k * N + i % N];
        want[i] = (float)(want[i] + rounded(product, sum));
        nonzero += sum != 0;
    }
    assert_tensor_near("dweight", &m.out, want, 0);
    if (product != FORMAT_FP32) assert_int_equal(counts_of(m.product).nonzero, nonzero);
    rig_reset();
}

TEST(a_weight_gradient_ignores_the_padding_of_its_operand) {
    static const int64_t SHAPES[][2] = {{65, 128}, {257, 264}, {339, 384}, {131, 133}};
    for (int i = 0; i < 2 * LENGTH(SHAPES); i++) {
        const int64_t M = SHAPES[i / 2][0], stride = SHAPES[i / 2][1];
        check_padded_gradient(M, stride, FORMAT_BF16, FORMAT_FP32, i % 2);
        check_padded_gradient(M, stride, FORMAT_FP16, FORMAT_FP16, i % 2);
        check_padded_gradient(M, stride, FORMAT_TF32, FORMAT_FP32, i % 2);
    }
}

// Only the simulator heeds SIMULATED_REFUSAL. A shape's answer is cached, so each setting has its own shapes.
TEST(products_that_the_library_has_no_algorithm_for) {
    static const char *const REFUSALS[] = {"1", "2", "3"};
    for (int i = 0; i < LENGTH(REFUSALS); i++) {
        setenv("SIMULATED_REFUSAL", REFUSALS[i], 1);
        check_linear(21 + i, 12, 18, FORMAT_FP32, FORMAT_FP32, FORMAT_FP32);
        check_linear(21 + i, 12, 18, FORMAT_FP16, FORMAT_FP16, FORMAT_FP16);
        check_linear(21 + i, 16, 32, FORMAT_E4M3, FORMAT_E5M2, FORMAT_BF16);
        check_padded_gradient(137, 144 + 8 * i, FORMAT_BF16, FORMAT_FP32, false);
    }
    unsetenv("SIMULATED_REFUSAL");
}

// In three splits, these depths leave a remainder after whole stages, where cuBLASLt's algorithm 66 is wrong.
TEST(depths_that_a_split_sum_could_cut_short) {
    static const int64_t DEPTHS[] = {97, 194, 385};
    for (int i = 0; i < LENGTH(DEPTHS); i++)
        check_matmul((Case){24, 24, DEPTHS[i], SUM_OVER_ROWS, SUM_OVER_ROWS, FORMAT_BF16, FORMAT_BF16,
                            FORMAT_FP32, EPILOGUE_ADD, false});
}

TEST(operands_of_unlike_formats) {
    static const Format PAIRS[][2] = {{FORMAT_E5M2, FORMAT_E5M2},
                                      {FORMAT_BF16, FORMAT_FP16},
                                      {FORMAT_E4M3, FORMAT_BF16},
                                      {FORMAT_TF32, FORMAT_TF32}};
    for (int i = 0; i < LENGTH(PAIRS); i++)
        check_matmul((Case){19, 32, 48, SUM_OVER_COLS, SUM_OVER_COLS, PAIRS[i][0], PAIRS[i][1], FORMAT_FP32,
                            EPILOGUE_STORE, true});
}

// The product is large enough for a library to want its tensor cores, where 1 + 2^-12 would become 1.
TEST(fp32_is_not_tf32) {
    enum { SIZE = 256 };
    double *values = host_zeros(SIZE * SIZE), *identity = host_zeros(SIZE * SIZE);
    for (int i = 0; i < SIZE * SIZE; i++) {
        values[i] = 1 + 0x1p-12;
        identity[i] = i % (SIZE + 1) == 0;
    }
    const Matmul m = {
        .out = device_tensor(NULL, SIZE, SIZE, FORMAT_FP32),
        .a = operand_along(device_tensor(values, SIZE, SIZE, FORMAT_FP32), SUM_OVER_COLS),
        .b = operand_along(device_tensor(identity, SIZE, SIZE, FORMAT_FP32), SUM_OVER_ROWS),
        .product = {FORMAT_FP32, NULL},
    };
    backend->matmul(backend, &m);
    assert_tensor_near("out", &m.out, values, 0);
}

// Returns a tensor that `cast_tensor` made, with its transposed copy if the back end wants one.
static Tensor scaled_cast(const double *values, int64_t rows, int64_t cols, Format format, float scale) {
    const DelayedScale state = {.ceiling = format_largest(format), .length = AMAX_HISTORY, .scale = scale};
    const Tensor source = device_tensor(values, rows, cols, FORMAT_BF16);
    Tensor t = device_tensor(NULL, rows, cols, format);
    t.scale = device_copy(&state, sizeof state);
    if (backend->transposes_fp8) t.transposed = device_tensor(NULL, cols, padded_depth(rows), format).data;
    backend->cast_tensor(backend, &t, &source);
    return t;
}

TEST(fp8_operands_are_summed_along_either_axis_with_their_own_scales) {
    static const int64_t SHAPES[][3] = {
        {85, 36, 108}, {64, 32, 96}, {130, 80, 7}, {48, 144, 85}, {400, 16, 390}};
    for (int trial = 0; trial < 4 * LENGTH(SHAPES); trial++, rig_reset()) {
        const int64_t M = SHAPES[trial / 4][0], N = SHAPES[trial / 4][1], K = SHAPES[trial / 4][2];
        const bool a_rows = trial & 1, b_rows = trial & 2; // summed over rows
        const double *a = grid_values(M * K, FORMAT_E5M2), *b = grid_values(N * K, FORMAT_E4M3);
        const Matmul m = {
            .out = device_tensor(NULL, M, N, FORMAT_FP32),
            .a = operand_along(scaled_cast(a, a_rows ? K : M, a_rows ? M : K, FORMAT_E5M2, 1024),
                               (SummedAxis)a_rows),
            .b = operand_along(scaled_cast(b, b_rows ? K : N, b_rows ? N : K, FORMAT_E4M3, 8),
                               (SummedAxis)b_rows),
            .product = {FORMAT_FP32, NULL},
        };
        backend->matmul(backend, &m);
        double *want = host_zeros(M * N);
        for (int64_t i = 0; i < M * N; i++)
            for (int64_t k = 0; k < K; k++)
                want[i] +=
                    a[a_rows ? k * M + i / N : i / N * K + k] * b[b_rows ? k * N + i % N : i % N * K + k];
        assert_tensor_near("out", &m.out, want, 0);
    }
}

TEST(a_norm_that_rides_on_the_sum_gives_the_bits_of_a_separate_one) {
    enum { R = 21, K = 9, D = 300 };
    for (int i = 0; i < LENGTH(STORAGE_FORMATS); i++, rig_reset()) {
        const Format f = STORAGE_FORMATS[i];
        const double *weight = host_random(D, 1, FORMAT_FP32);
        Matmul m = {
            .aux = device_tensor(host_random(R * D, 1, FORMAT_FP32), R, D, FORMAT_FP32),
            .a = operand_along(device_tensor(grid_values(R * K, f), R, K, f), SUM_OVER_COLS),
            .b = operand_along(device_tensor(grid_values(K * D, f), K, D, f), SUM_OVER_ROWS),
            .product = {f, NULL},
            .epilogue = EPILOGUE_ADD,
        };
        LayerNorm norms[2];
        for (int fused = 0; fused < 2; fused++) {
            m.out = device_tensor(NULL, R, D, FORMAT_FP32);
            norms[fused] = (LayerNorm){.out = device_tensor(NULL, R, D, f),
                                       .mean = device_floats(NULL, R),
                                       .rstd = device_floats(NULL, R),
                                       .input = m.out.data,
                                       .weight = device_floats(weight, D),
                                       .bias = device_floats(weight, D),
                                       .epsilon = 1e-5f};
            m.norm = fused ? &norms[fused] : NULL;
            backend->matmul(backend, &m);
            if (!fused) backend->layernorm_forward(backend, &norms[fused]);
        }
        assert_tensor_near("sum", &m.out, float_values(norms[0].input, R * D), 0);
        assert_tensor_near("norm", &norms[1].out, tensor_values(&norms[0].out), 0);
        assert_floats_near("rstd", norms[1].rstd, R, float_values(norms[0].rstd, R), 0);
    }
}

// Returns the matmul of x, as a column, by 1.
static Matmul times_one(const double *x, int64_t count, Format product, Epilogue epilogue) {
    const double one = 1;
    return (Matmul){
        .out = device_tensor(NULL, count, 1, product),
        .aux = device_tensor(NULL, count, 1, product),
        .a = operand_along(device_tensor(x, count, 1, product), SUM_OVER_COLS),
        .b = operand_along(device_tensor(&one, 1, 1, product), SUM_OVER_ROWS),
        .product = counted_cast(product),
        .epilogue = epilogue,
    };
}

// A GPU's exp2f may be off by 2 ULP (2.4e-7) and its reciprocal by 1 ULP (1.2e-7).
// The fit and the roundings add 3.4e-7. The rounding error of the exponent itself grows with x^2 / 2.
TEST(gelu_keeps_its_relative_accuracy_in_the_tail_and_passes_non_finite_values_on) {
    enum { COUNT = 2001 };
    double *x = host_zeros(COUNT);
    for (int i = 0; i < COUNT; i++) x[i] = (float)(i - 1000) / 100;
    x[0] = NAN;
    x[1] = INFINITY;
    x[2] = -3e38f;
    x[3] = 3e38f;
    const Matmul m = times_one(x, COUNT, FORMAT_FP32, EPILOGUE_GELU);
    backend->matmul(backend, &m);
    const double *got = tensor_values(&m.out);
    assert_false(isfinite(got[0]) || isfinite(got[1]));
    assert_exactly(got[2], 0);
    assert_exactly(got[3], x[3]);
    for (int i = 4; i < COUNT; i++)
        assert_near(got[i], gelu(x[i], false), fabs(gelu(x[i], false)) * 7e-7 * (1 + x[i] * x[i] / 2));
}

TEST(a_weight_gradient_that_underflows_or_overflows_fp16_is_counted) {
    const double x[] = {0, 0x1p-13, 0x1p-5, 1, 0x1p15}, dy[] = {0x1p-13, 2}, zeros[10] = {0};
    Matmul m = {.product = counted_cast(FORMAT_FP16), .epilogue = EPILOGUE_ADD};
    m.a = operand_along(device_tensor(x, 1, 5, FORMAT_FP16), SUM_OVER_ROWS);
    m.b = operand_along(device_tensor(dy, 1, 2, FORMAT_FP16), SUM_OVER_ROWS);
    m.out = m.aux = device_tensor(zeros, 5, 2, FORMAT_FP32);
    backend->matmul(backend, &m);
    assert_tensor_near("dweight", &m.out,
                       (const double[]){0, 0, 0, 0x1p-12, 0x1p-18, 0x1p-4, 0x1p-13, 2, 4, INFINITY}, 0);
    const CastCounts counts = counts_of(m.product);
    assert_int_equal(counts.nonzero, 8);
    assert_int_equal(counts.flushed, 1);
    assert_int_equal(counts.subnormal, 1);
    assert_int_equal(counts.overflowed, 1);
}

TEST(column_sums_are_rounded_once_and_added) {
    static const int64_t SHAPES[][2] = {{85, 108}, {1, 1}, {1030, 65}, {64, 128}, {40, 300}};
    for (int s = 0; s < 3 * LENGTH(SHAPES); s++, rig_reset()) {
        const int64_t rows = SHAPES[s / 3][0], cols = SHAPES[s / 3][1];
        const Format f = STORAGE_FORMATS[s % 3];
        const double *values = grid_values(rows * cols, f);
        double *want = grid_values(cols, FORMAT_FP32);
        const Tensor in = device_tensor(values, rows, cols, f);
        float *sums = device_floats(want, cols);
        backend->byproducts(backend, &(Byproducts){.sums = {sums, cols, counted_cast(f), false}}, &in);
        backend->finish_sums(backend);
        for (int64_t c = 0; c < cols; c++) {
            double sum = 0;
            for (int64_t r = 0; r < rows; r++) sum += values[r * cols + c];
            want[c] += rounded(f, sum);
        }
        assert_floats_near("sums", sums, cols, want, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(linear_layers_of_the_odd_model_and_of_a_round_one),
        RIG_TEST(sizes_around_the_register_tile_in_every_layout),
        RIG_TEST(gpt_2_s_gelu_and_its_slope),
        RIG_TEST(one_row_in_several_tasks),
        RIG_TEST(sizes_past_the_cache_blocks),
        RIG_TEST(a_product_of_many_slices),
        RIG_TEST(a_weight_gradient_ignores_the_padding_of_its_operand),
        RIG_TEST(products_that_the_library_has_no_algorithm_for),
        RIG_TEST(depths_that_a_split_sum_could_cut_short),
        RIG_TEST(operands_of_unlike_formats),
        RIG_TEST(fp32_is_not_tf32),
        RIG_TEST(fp8_operands_are_summed_along_either_axis_with_their_own_scales),
        RIG_TEST(a_norm_that_rides_on_the_sum_gives_the_bits_of_a_separate_one),
        RIG_TEST(gelu_keeps_its_relative_accuracy_in_the_tail_and_passes_non_finite_values_on),
        RIG_TEST(a_weight_gradient_that_underflows_or_overflows_fp16_is_counted),
        RIG_TEST(column_sums_are_rounded_once_and_added),
    };
    return rig_run("matmul", tests, LENGTH(tests));
}

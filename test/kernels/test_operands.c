// Block-scaled and stochastic casts against their definitions, written plainly in double.
#include "test/kernels/rig.h"

#define E5M4 ((Format)FORMAT_OF(5, 4, SPECIALS_IEEE))

static const Quantizer MXFP8 = {FORMAT_E4M3, SCALING_BLOCK, .block = 32},
                       MXFP4 = {FORMAT_E2M1, SCALING_BLOCK, .block = 32},
                       TILES = {FORMAT_E4M3, SCALING_BLOCK, .block = 128},
                       SQUARES = {FORMAT_E4M3, SCALING_BLOCK, .block = 128, .square = true},
                       NVFP4 = {FORMAT_E2M1, SCALING_TWO_LEVEL, .block = 16};

static Quantization quantize(const double *values, int64_t rows, int64_t cols, Quantizer how, SummedAxis axis,
                             Format container) {
    const int64_t step = 3;
    const DelayedScale scale = {.ceiling = quantizer_ceiling(&how)};
    Quantization op = {device_tensor(NULL, rows, cols, container),
                       device_tensor(values, rows, cols, FORMAT_FP32),
                       how,
                       axis,
                       7,
                       device_copy(&step, sizeof step)};
    if (quantizer_has_tensor_scale(&how)) op.out.scale = device_copy(&scale, sizeof scale);
    if (how.block && backend->multiplies_blocks(backend, &how))
        op.out.units = (BlockUnits){device_floats(NULL, rows * cols), how.format, how.block, how.square};
    backend->quantize_operand(backend, &op);
    return op;
}

static double dequantize_of(const Tensor *t) {
    DelayedScale scale = {.dequantize = 1};
    if (t->scale) device_read(&scale, t->scale, sizeof scale);
    return scale.dequantize;
}

// By the matrix's definition: entry (i, j) is -1 to the number of bits that i and j share. The inputs' sums
// are exact.
static double *transformed(const double *x, int64_t rows, int64_t cols) {
    double *y = host_zeros(rows * cols);
    for (int64_t i = 0; i < rows * cols; i++) {
        const int64_t top = i / cols / 16 * 16;
        if (top + 16 > rows) y[i] = x[i];
        for (int j = 0; top + 16 <= rows && j < 16; j++)
            y[i] += (__builtin_parity((unsigned)(i / cols % 16 & j)) ? -1.0f : 1.0f) * hadamard_sign(j) *
                    x[(top + j) * cols + i % cols];
    }
    return y;
}

static double amax_of(const double *x, int64_t rows, int64_t cols, int64_t top, int64_t left, int64_t height,
                      int64_t width) {
    double amax = 0;
    for (int64_t r = top; r < min_i64(rows, top + height); r++)
        for (int64_t c = left; c < min_i64(cols, left + width); c++)
            if (isfinite(x[r * cols + c])) amax = fmax(amax, fabs(x[r * cols + c]));
    return amax;
}

static double unit_of(Quantizer how, double amax, float tensor_scale) {
    const float largest = format_largest(how.format);
    if (how.scaling == SCALING_TWO_LEVEL)
        return format_round(FORMAT_E4M3, (float)amax * tensor_scale / largest, true);
    if (how.scaling != SCALING_BLOCK || amax == 0) return 1;
    const double unit = ldexp(1, ilogb(amax) - ilogbf(largest));
    return amax > largest * unit && !how.floor_unit ? 2 * unit : unit;
}

static void check_quantizer(int64_t rows, int64_t cols, Quantizer how, SummedAxis axis, Format container) {
    double *x = host_random(rows * cols, 1, FORMAT_BF16);
    for (int64_t i = 0; i < rows * cols; i++)
        x[i] = ldexp(round(x[i] * 256), (int)((i / cols + i % cols) / 9 % 7) - 20);
    if (!how.hadamard) x[0] = -INFINITY;
    const Quantization op = quantize(x, rows, cols, how, axis, container);
    if (how.hadamard && axis == SUM_OVER_ROWS) x = transformed(x, rows, cols);
    const float whole = (float)amax_of(x, rows, cols, 0, 0, rows, cols);
    const float tensor_scale =
        quantizer_has_tensor_scale(&how) && whole > 0 ? quantizer_ceiling(&how) / whole : 1;
    assert_exactly(dequantize_of(&op.out), 1 / tensor_scale);

    const int64_t size = max_i64(1, how.block), height = how.square || axis == SUM_OVER_ROWS ? size : 1,
                  width = how.square || axis == SUM_OVER_COLS ? size : 1;
    const double *got = tensor_values(&op.out);
    CastCounts want = {0};
    for (int64_t top = 0; top < rows; top += height) {
        for (int64_t left = 0; left < cols; left += width) {
            const double amax = amax_of(x, rows, cols, top, left, height, width),
                         unit = unit_of(how, amax, tensor_scale);
            const float factor = unit > 0 ? tensor_scale / (float)unit : 0;
            for (int64_t i = 0; i < height * width; i++) {
                const int64_t r = top + i / width, c = left + i % width, at = r * cols + c;
                if (r >= rows || c >= cols) continue;
                const float scaled = (float)x[at] * factor;
                const uint32_t random = random_word(random_key(7, 3), (uint32_t)at);
                cast_count(&want, cast_limits(how.format), (float)x[at], factor);
                if (isinf(x[at]) && amax == 0) continue;
                assert_exactly(got[at], unit * (how.stochastic ? format_round_stochastic(how.format, scaled,
                                                                                         random, true)
                                                               : format_round(how.format, scaled, true)));
            }
        }
    }
    const CastCounts counts = counts_of(op.out.cast);
    assert_memory_equal(&counts, &want, offsetof(CastCounts, amax_bits) + sizeof want.amax_bits);
    rig_reset();
}

TEST(every_scheme_along_both_axes_at_sizes_that_fit_no_block) {
    const Quantizer schemes[] = {
        MXFP8,
        MXFP4,
        TILES,
        SQUARES,
        NVFP4,
        {FORMAT_E2M1, SCALING_BLOCK, .block = 32, .floor_unit = true},
        {FORMAT_E3M2, SCALING_BLOCK, .block = 64, .square = true, .stochastic = true},
        {FORMAT_E2M1, SCALING_TWO_LEVEL, .block = 16, .square = true},
        {FORMAT_E2M1, SCALING_TWO_LEVEL, .block = 16, .stochastic = true, .hadamard = true},
        {FORMAT_E2M3, SCALING_CURRENT, .block = 0},
        {E5M4, SCALING_NONE, .stochastic = true},
    };
    static const int64_t SHAPES[][2] = {{85, 36}, {1, 1}, {290, 135}};
    for (int i = 0; i < 2 * LENGTH(schemes) * LENGTH(SHAPES); i++)
        check_quantizer(SHAPES[i / 2 % 3][0], SHAPES[i / 2 % 3][1], schemes[i / 6], (SummedAxis)(i % 2),
                        FORMAT_BF16);
    check_quantizer(40, 300, (Quantizer){FORMAT_TF32, SCALING_NONE, .block = 0}, SUM_OVER_COLS, FORMAT_TF32);
    check_quantizer(300, 40, (Quantizer){FORMAT_BF16, SCALING_NONE, .stochastic = true}, SUM_OVER_ROWS,
                    FORMAT_BF16);
}

// 5 standard deviations of the mean of that many draws.
TEST(stochastic_rounding_is_unbiased_and_independent_between_keys_and_steps) {
    enum { COUNT = 40000 };
    static const double VALUES[] = {0.1, -0.75, 1.25, 2.9, 5};
    const Quantizer how = {FORMAT_E2M1, SCALING_NONE, .stochastic = true};
    double *x = host_zeros(COUNT);
    for (int v = 0; v < LENGTH(VALUES); v++) {
        for (int i = 0; i < COUNT; i++) x[i] = (float)VALUES[v];
        const Quantization op = quantize(x, 200, COUNT / 200, how, SUM_OVER_COLS, FORMAT_BF16);
        const double *got = tensor_values(&op.out), gap = fabs(VALUES[v]) < 2   ? 0.5
                                                          : fabs(VALUES[v]) < 4 ? 1
                                                                                : 2;
        double mean = 0;
        for (int i = 0; i < COUNT; i++) mean += got[i] / COUNT;
        assert_near(mean, VALUES[v], 5 * gap / 2 / sqrt(COUNT));
    }
    Quantization op =
        quantize(x, 200, COUNT / 200, how, SUM_OVER_COLS, FORMAT_BF16); // all halfway between 4 and 6
    const double *first = tensor_values(&op.out);
    for (int change = 0; change < 2; change++) {
        op.key = change ? 7 : 8;
        op.counter = device_copy(&(int64_t){3 + change}, sizeof(int64_t));
        backend->quantize_operand(backend, &op);
        const double *other = tensor_values(&op.out);
        double agreement = 0;
        for (int i = 0; i < COUNT; i++) agreement += (double)(first[i] == other[i]) / COUNT;
        assert_near(agreement, 0.5, 5 * 0.5 / sqrt(COUNT));
    }
}

// On a GPU that has the scheme, these go through its codes and scales. Its sums keep about 14 bits.
TEST(block_scaled_operands_multiply_as_their_values) {
    const Quantizer pairs[][2] = {
        {MXFP8, MXFP8}, {TILES, SQUARES}, {TILES, TILES}, {NVFP4, NVFP4}, {MXFP4, MXFP8}};
    enum { M = 137, N = 133, K = 150 };
    for (int trial = 0; trial < LENGTH(pairs); trial++, rig_reset()) {
        const bool a_rows = trial % 2 == 0, b_rows = trial != 1;
        double *a = host_random(M * K, 1, FORMAT_BF16), *b = host_random(N * K, 1, FORMAT_BF16);
        for (int i = 0; i < M * K; i++) a[i] = ldexp(a[i], i / 61 % 3);
        for (int i = 0; i < N * K; i++) b[i] = ldexp(b[i], -(i / 2500 % 4));
        const Matmul m = {
            .out = device_tensor(NULL, M, N, FORMAT_FP32),
            .a = {quantize(a, a_rows ? K : M, a_rows ? M : K, pairs[trial][0], (SummedAxis)a_rows,
                           FORMAT_BF16)
                      .out,
                  (SummedAxis)a_rows},
            .b = {quantize(b, b_rows ? K : N, b_rows ? N : K, pairs[trial][1], (SummedAxis)b_rows,
                           FORMAT_BF16)
                      .out,
                  (SummedAxis)b_rows},
            .product = {FORMAT_FP32, NULL},
        };
        backend->matmul(backend, &m);
        a = tensor_values(&m.a.tensor), b = tensor_values(&m.b.tensor);
        const double scale = dequantize_of(&m.a.tensor) * dequantize_of(&m.b.tensor),
                     *got = tensor_values(&m.out);
        for (int i = 0; i < M * N; i++) {
            double sum = 0, size = 0;
            for (int k = 0; k < K; k++) {
                const double term = scale * a[a_rows ? k * M + i / N : i / N * K + k] *
                                    b[b_rows ? k * N + i % N : i % N * K + k];
                sum += term, size += fabs(term);
            }
            assert_near(got[i], sum, size * 0x1p-12);
        }
    }
}

TEST(a_narrow_accumulator_stalls) {
    enum { M = 7, N = 19, K = 1111 };
    double *a = host_zeros(M * K), *b = host_zeros(N * K), *want = host_zeros(M * N);
    for (int i = 0; i < M * K; i++) a[i] = 1 + (double)rig_random_below(4);
    for (int i = 0; i < N * K; i++) b[i] = 0.125;
    const Format accumulators[] = {FORMAT_FP16, FORMAT_BF16, E5M4};
    for (int trial = 0; trial < 2 * LENGTH(accumulators); trial++) {
        const bool deep = trial % 2;
        const Matmul m = {
            .out = device_tensor(NULL, M, N, FORMAT_FP32),
            .a = {device_tensor(a, deep ? K : M, deep ? M : K, FORMAT_BF16), (SummedAxis)deep},
            .b = {device_tensor(b, K, N, FORMAT_BF16), SUM_OVER_ROWS},
            .product = {FORMAT_FP32, NULL},
            .accumulator = accumulators[trial / 2],
        };
        backend->matmul(backend, &m);
        for (int i = 0; i < M * N; i++) {
            want[i] = 0;
            for (int k = 0; k < K; k++) {
                want[i] += a[deep ? k * M + i / N : i / N * K + k] / 8;
                if (k % 16 == 15 || k == K - 1) want[i] = rounded(m.accumulator, want[i]);
            }
        }
        assert_tensor_near("out", &m.out, want, 0);
    }
    assert_true(want[0] < 300); // the exact sum is about 350
}

// Such a tensor holds its values as fp32, and every kernel's store has to round them.
TEST(any_format_can_be_a_stored_one) {
    const Format formats[] = {E5M4,
                              FORMAT_E2M1,
                              format_in_fp32(FORMAT_E4M3),
                              format_in_fp32(FORMAT_BF16),
                              (Format)FORMAT_OF(4, 23, SPECIALS_IEEE),
                              (Format)FORMAT_OF(8, 20, SPECIALS_IEEE)};
    for (int trial = 0; trial < 2 * LENGTH(formats); trial++, rig_reset()) {
        enum { COUNT = 3001 };
        const Format f = formats[trial / 2];
        double *x = host_random(COUNT, trial % 2 ? 1e6 : 5, FORMAT_FP32);
        for (int i = 0; i < COUNT; i++) x[i] = ldexp(x[i], -(i % 30));
        const Tensor in = device_tensor(x, 1, COUNT, FORMAT_FP32), out = device_tensor(NULL, 1, COUNT, f);
        backend->quantize(backend, &out, &in);
        const double *got = tensor_values(&out);
        CastCounts want = {0};
        for (int i = 0; i < COUNT; i++) {
            assert_true(got[i] == rounded(f, x[i]) || (isnan(got[i]) && isnan(rounded(f, x[i]))));
            cast_count(&want, cast_limits(f), (float)x[i], 1);
        }
        assert_int_equal(counts_of(out.cast).flushed, want.flushed);
        assert_int_equal(counts_of(out.cast).overflowed, want.overflowed);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(every_scheme_along_both_axes_at_sizes_that_fit_no_block),
        RIG_TEST(stochastic_rounding_is_unbiased_and_independent_between_keys_and_steps),
        RIG_TEST(block_scaled_operands_multiply_as_their_values),
        RIG_TEST(a_narrow_accumulator_stalls),
        RIG_TEST(any_format_can_be_a_stored_one),
    };
    return rig_run("operands", tests, LENGTH(tests));
}

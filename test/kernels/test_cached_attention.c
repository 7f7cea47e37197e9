// These tests feed the KV cache in uneven pieces, and compare attention with the textbook formula in double.
#include "test/kernels/rig.h"

typedef struct {
    int64_t T, H, size;
    Format activations, cache;
    bool integers;
} Case;

// Returns the keys and values as the cache rounds them, line by line.
static double *as_cached(const double *qkv, Case c) {
    double *kept = host_zeros(c.T * 3 * c.H * c.size);
    for (int64_t line = 0; line < c.T * 3 * c.H; line++) {
        const double *from = qkv + line * c.size;
        float amax = 0;
        for (int64_t i = 0; i < c.size; i++) amax = fmaxf(amax, fabsf((float)from[i]));
        const float scale = c.cache != FORMAT_E4M3 ? 1 : amax / (c.integers ? 127.0f : 448.0f);
        for (int64_t i = 0; i < c.size && amax > 0; i++) {
            const float code = (float)from[i] / scale;
            kept[line * c.size + i] =
                (double)scale * (c.integers ? rintf(code) : format_round(c.cache, code, true));
        }
    }
    return kept;
}

static double *reference(const double *qkv, Case c, double scale) {
    const int64_t D = c.H * c.size;
    const double *kept = as_cached(qkv, c);
    double *out = host_zeros(c.T * D);
    for (int64_t query = 0; query < c.T * c.H; query++) {
        const int64_t t = query / c.H, col = query % c.H * c.size;
        double sum = 0;
        for (int64_t j = 0; j <= t; j++) {
            double score = 0;
            for (int64_t d = col; d < col + c.size; d++)
                score += qkv[t * 3 * D + d] * kept[(3 * j + 1) * D + d];
            const double weight = exp(score * scale);
            sum += weight;
            for (int64_t d = col; d < col + c.size; d++) out[t * D + d] += weight * kept[(3 * j + 2) * D + d];
        }
        for (int64_t d = col; d < col + c.size; d++) out[t * D + d] /= sum;
    }
    return out;
}

static void check(Case c) {
    const int64_t D = c.H * c.size;
    double *qkv = host_random(c.T * 3 * D, 2, c.activations);
    memset(qkv + D, 0, (size_t)c.size * sizeof *qkv); // one line has an amax of 0
    const Tensor all = device_tensor(qkv, c.T, 3 * D, c.activations),
                 out = device_tensor(NULL, c.T, D, c.activations);
    const KvCache cache = {.codes = device_tensor(NULL, 2 * c.T, D, c.cache).data,
                           .scales = c.cache == FORMAT_E4M3 ? device_floats(NULL, 2 * c.H * c.T) : NULL,
                           .capacity = c.T,
                           .format = c.cache,
                           .integers = c.integers};
    for (int64_t first = 0, rows; first < c.T; first += rows) {
        rows = first == 0 ? max_i64(1, c.T - 4) : first % 2 && first + 1 < c.T ? 2 : 1;
        const Attention a = {.out = tensor_of(tensor_at(&out, first, 0), rows, D, out.cast),
                             .qkv = tensor_of(tensor_at(&all, first, 0), rows, 3 * D, all.cast),
                             .heads = c.H,
                             .scale = 0.25f,
                             .probabilities = {c.activations, NULL},
                             .scores = {FORMAT_FP32, NULL}};
        backend->attention_cached(backend, &a, &cache, first);
    }
    assert_tensor_near("out", &out, reference(qkv, c, 0.25), fmax(3e-6, epsilon_of(c.activations)));
    rig_reset();
}

TEST(every_format_at_odd_and_round_sizes) {
    static const int64_t SHAPES[][3] = {{1, 1, 1}, {9, 3, 12}, {6, 2, 64}, {5, 1, 85}};
    for (int i = 0; i < LENGTH(SHAPES); i++) {
        const int64_t *n = SHAPES[i];
        for (int f = 0; f < LENGTH(STORAGE_FORMATS); f++)
            check((Case){n[0], n[1], n[2], STORAGE_FORMATS[f], STORAGE_FORMATS[f], false});
        check((Case){n[0], n[1], n[2], FORMAT_FP32, FORMAT_FP16, false});
        check((Case){n[0], n[1], n[2], FORMAT_FP32, FORMAT_E4M3, false});
        check((Case){n[0], n[1], n[2], FORMAT_FP32, FORMAT_E4M3, true});
    }
}

TEST(more_keys_than_a_gpu_s_block_has_threads) { check((Case){261, 1, 3, FORMAT_FP32, FORMAT_E4M3, true}); }

int main(void) {
    const struct CMUnitTest tests[] = {RIG_TEST(every_format_at_odd_and_round_sizes),
                                       RIG_TEST(more_keys_than_a_gpu_s_block_has_threads)};
    return rig_run("cached attention", tests, LENGTH(tests));
}

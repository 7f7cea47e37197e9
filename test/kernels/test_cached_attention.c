// These tests feed the KV cache in uneven pieces, and compare attention with the textbook formula in double.
#include "test/kernels/rig.h"

typedef struct {
    int64_t T, H, G, size;
    Format activations, cache;
    bool integers;
} Case;

static int64_t qkv_cols(Case c) { return (c.H + 2 * c.G) * c.size; }

// Returns the keys and values as the cache rounds them, line by line.
static double *as_cached(const double *qkv, Case c) {
    double *kept = host_zeros(c.T * qkv_cols(c));
    for (int64_t line = 0; line < c.T * (c.H + 2 * c.G); line++) {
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
        const int64_t to_k = D + query % c.H / (c.H / c.G) * c.size - col, to_v = to_k + c.G * c.size;
        double sum = 0;
        for (int64_t j = 0; j <= t; j++) {
            double score = 0;
            for (int64_t d = col; d < col + c.size; d++)
                score += qkv[t * qkv_cols(c) + d] * kept[j * qkv_cols(c) + to_k + d];
            const double weight = exp(score * scale);
            sum += weight;
            for (int64_t d = col; d < col + c.size; d++)
                out[t * D + d] += weight * kept[j * qkv_cols(c) + to_v + d];
        }
        for (int64_t d = col; d < col + c.size; d++) out[t * D + d] /= sum;
    }
    return out;
}

// A prompt comes in two pieces, and then the last four tokens singly or in pairs.
static int64_t piece_from(int64_t first, int64_t T) {
    if (first < T - 4) return first == 0 ? ceil_div(T - 4, 3) : T - 4 - first;
    return first % 2 && first + 1 < T ? 2 : 1;
}

static void check(Case c) {
    const int64_t D = c.H * c.size;
    double *qkv = host_random(c.T * qkv_cols(c), 2, c.activations);
    memset(qkv + D, 0, (size_t)c.size * sizeof *qkv); // one line has an amax of 0
    const Tensor all = device_tensor(qkv, c.T, qkv_cols(c), c.activations),
                 out = device_tensor(NULL, c.T, D, c.activations);
    const KvCache cache = {.codes = device_tensor(NULL, 2 * c.T, c.G * c.size, c.cache).data,
                           .scales = c.cache == FORMAT_E4M3 ? device_floats(NULL, 2 * c.G * c.T) : NULL,
                           .capacity = c.T,
                           .format = c.cache,
                           .integers = c.integers};
    for (int64_t first = 0, rows; first < c.T; first += rows) {
        rows = piece_from(first, c.T);
        const Attention a = {.out = tensor_of(tensor_at(&out, first, 0), rows, D, out.cast),
                             .qkv = tensor_of(tensor_at(&all, first, 0), rows, qkv_cols(c), all.cast),
                             .heads = c.H,
                             .kv_heads = c.G,
                             .scale = 0.25f,
                             .probabilities = {c.activations, NULL},
                             .scores = {FORMAT_FP32, NULL}};
        backend->attention_cached(backend, &a, &cache, first);
    }
    assert_tensor_near("out", &out, reference(qkv, c, 0.25), fmax(3e-6, epsilon_of(c.activations)));
    rig_reset();
}

TEST(every_format_at_odd_and_round_sizes) {
    static const int64_t SHAPES[][4] = {{1, 1, 1, 1},  {9, 3, 3, 12}, {6, 2, 2, 64}, {5, 1, 1, 85},
                                        {9, 6, 2, 12}, {7, 4, 1, 64}, {31, 4, 2, 12}};
    for (int i = 0; i < LENGTH(SHAPES); i++) {
        const int64_t *n = SHAPES[i];
        for (int f = 0; f < LENGTH(STORAGE_FORMATS); f++)
            check((Case){n[0], n[1], n[2], n[3], STORAGE_FORMATS[f], STORAGE_FORMATS[f], false});
        check((Case){n[0], n[1], n[2], n[3], FORMAT_FP32, FORMAT_FP16, false});
        check((Case){n[0], n[1], n[2], n[3], FORMAT_FP32, FORMAT_E4M3, false});
        check((Case){n[0], n[1], n[2], n[3], FORMAT_FP32, FORMAT_E4M3, true});
    }
}

TEST(more_keys_than_a_gpu_s_block_has_threads) {
    check((Case){261, 1, 1, 3, FORMAT_FP32, FORMAT_E4M3, true});
}

int main(void) {
    const struct CMUnitTest tests[] = {RIG_TEST(every_format_at_odd_and_round_sizes),
                                       RIG_TEST(more_keys_than_a_gpu_s_block_has_threads)};
    return rig_run("cached attention", tests, LENGTH(tests));
}

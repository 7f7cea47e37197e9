// This file appends to the KV cache, and attends for a few queries: one at a time, reading the cache in
// place. A prompt has enough queries for the panels of attention.c.
#include "kernels/cpu/vector/cache_lines.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/vmath.h"

enum { QUERIES_FOR_PANELS = 8 };

typedef struct {
    const Cpu *cpu;
    const Attention *attention;
    const KvCache *cache;
    int64_t first, size;
    int64_t group; // So many query heads share their keys and values.
} CacheJob;

static void store_with_scales(const KvCache *cache, int64_t first_line, Block lines) {
    for (int64_t r = 0; r < lines.rows; r++) {
        const float *line = block_row(lines, r);
        uint32_t amax = 0;
        for (int64_t i = 0; i < lines.cols; i++) amax = (uint32_t)max_i64(amax, magnitude_bits(line[i]));
        const float scale = cache->scales[first_line + r] = cache_scale(cache, amax);
        for (int64_t i = 0; i < lines.cols; i++)
            cache_store(cache, (first_line + r) * lines.cols + i, line[i], scale);
    }
}

static void append_task(const void *argument, int64_t kv_head, int thread) {
    const CacheJob *job = argument;
    const Attention *a = job->attention;
    const KvCache *cache = job->cache;
    const Block lines = {thread_scratch(job->cpu, thread), a->out.rows, job->size, job->size};
    const Tensor all =
        tensor_of(cache->codes, 2 * a->kv_heads * cache->capacity, job->size, (Cast){cache->format, NULL});
    Caster caster = caster_begin(all.cast);
    for (int section = 0; section < 2; section++) {
        widen(lines, &a->qkv, 0, attention_column(a, HEAD_K + section, kv_head * job->group));
        const int64_t first_line = cache_line(cache, a->kv_heads, section, kv_head, job->first);
        if (cache->scales)
            store_with_scales(cache, first_line, lines);
        else
            caster_store(&caster, &all, first_line, 0, lines);
    }
}

// Returns the rounded probabilities, which are the weights of the values.
static Block softmax(const Attention *a, Block scores, float *spare) {
    Caster of_scores = caster_begin((Cast){a->scores.format, NULL}),
           of_probabilities = caster_begin((Cast){a->probabilities.format, NULL});
    float *p = scores.data;
    row_scale(p, caster_round(&of_scores, scores, spare).data, a->scale, scores.cols);
    vfloat lanes = vsplat(-INFINITY), sums = {0};
    EACH_VECTOR(c, n, scores.cols, lanes = vmax(lanes, vfirst_or(vload_first(p + c, n), n, -INFINITY)));
    const float largest = vlargest(lanes);
    EACH_VECTOR(c, n, scores.cols, {
        vfloat e = vfirst_or(vload_first(p + c, n) - largest, n, -INFINITY);
        vexp(&e, 1);
        sums += e;
        vstore_first(p + c, e, n);
    });
    row_scale(p, p, 1 / vsum(sums), scores.cols);
    return caster_round(&of_probabilities, scores, spare);
}

// Writes the weighted sum of the cached lines that start at element `at`.
// `out` has `ways` vectors, and each of them has n lanes in use.
INLINE void mix_lines(const Format f, const bool integers, float *out, const CacheJob *job, int64_t at,
                      Block weights, const int ways, int64_t n) {
    vfloat sums[WAYS] = {0};
    for (int64_t key = 0; key < weights.cols; key++, at += job->size) {
        const vfloat weight = vsplat(weights.data[key]);
        EACH_WAY(w)
        sums[w] = vfma(weight, vload_cached(f, integers, job->cache, at + w * LANES, n), sums[w]);
    }
    EACH_WAY(w) vstore_first(out + w * LANES, sums[w], n);
}

INLINE void attend(const Format f, const bool integers, const CacheJob *job, int64_t row, int64_t head,
                   float *scratch) {
    const Attention *a = job->attention;
    const KvCache *cache = job->cache;
    const int64_t size = job->size, seen = job->first + row + 1, room = round_up(seen, NR);
    const int64_t keys = cache_line(cache, a->kv_heads, 0, head / job->group, 0),
                  values = cache_line(cache, a->kv_heads, 1, head / job->group, 0);
    const Block scores = {scratch, 1, seen, room}, line = {scratch + 2 * room, 1, size, round_up(size, NR)};
    widen(line, &a->qkv, row, head * size);
    for (int64_t key = 0; key < seen; key++) {
        vfloat sum = {0};
        EACH_VECTOR(c, n, size,
                    sum = vfma(vload_first(line.data + c, n),
                               vload_cached(f, integers, cache, (keys + key) * size + c, n), sum));
        scores.data[key] = vsum(sum) * (cache->scales ? cache->scales[keys + key] : 1);
    }
    const Block weights = softmax(a, scores, scratch + room);
    for (int64_t key = 0; cache->scales && key < seen; key++)
        weights.data[key] *= cache->scales[values + key];
    int64_t c = 0;
    for (; c + WAYS * LANES <= size; c += WAYS * LANES)
        mix_lines(f, integers, line.data + c, job, values * size + c, weights, WAYS, LANES);
    for (; c < size; c += LANES)
        mix_lines(f, integers, line.data + c, job, values * size + c, weights, 1, min_i64(LANES, size - c));
    Caster caster = caster_begin((Cast){a->out.cast.format, NULL});
    caster_store(&caster, &a->out, row, head * size, line);
}

static void head_task(const void *argument, int64_t head, int thread) {
    const CacheJob *job = argument;
    for (int64_t row = 0; row < job->attention->out.rows; row++)
        WITH_CACHE(job->cache, attend, job, row, head, thread_scratch(job->cpu, thread))
}

void cpu_attention_cached(Backend *backend, const Attention *a, const KvCache *cache, int64_t first) {
    const CacheJob job = {as_cpu(backend), a, cache, first, attention_head_size(a), a->heads / a->kv_heads};
    pool_run(job.cpu->pool, append_task, &job, a->kv_heads);
    if (a->out.rows >= QUERIES_FOR_PANELS)
        cpu_attention_of_prompt(job.cpu, a, cache, first);
    else
        pool_run(job.cpu->pool, head_task, &job, a->heads);
}

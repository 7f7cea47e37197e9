// In attention over the KV cache, a thread block takes one query of one head, and writes COLS of its columns.
#include "kernels/cuda/pack.cuh"

enum { COLS = 64, KEY_GROUPS = BLOCK / COLS };

// Each warp appends one line, which is one head's key or value for one token.
KERNEL(BLOCK) append(Attention a, KvCache cache, int64_t first) {
    const int64_t size = attention_head_size(&a), G = a.kv_heads;
    for (int64_t index = grid_index<WARP>(); index < a.out.rows * 2 * G; index += grid_size<WARP>()) {
        const int64_t row = index / (2 * G), head = index % G;
        const int section = (int)(index / G % 2);
        const int64_t from = row * a.qkv.cols + a.out.cols + (section * G + head) * size,
                      line = cache_line(&cache, G, section, head, first + row);
        uint32_t amax = 0;
        for (int64_t i = lane(); i < size; i += WARP)
            amax = Max()(amax, magnitude_bits(load_value(a.qkv.data, a.qkv.cast.format, from + i)));
        const float scale = cache_scale(&cache, reduce<WARP>(amax, Max()));
        if (cache.scales && lane() == 0) cache.scales[line] = scale;
        for (int64_t i = lane(); i < size; i += WARP)
            cache_store(&cache, line * size + i, load_value(a.qkv.data, a.qkv.cast.format, from + i), scale);
    }
}

DEVICE float load_code(const KvCache &cache, int64_t at) {
    return cache.scales ? cache_load(&cache, at) : load_value(cache.codes, cache.format, at);
}

DEVICE float score_of(const Attention &a, const KvCache &cache, int64_t query, int64_t line, int64_t size) {
    float dot = 0;
    for (int64_t at = 0; at < size; at += PACK) {
        const int n = pack_length(at, size);
        const Pack q = load_pack(a.qkv, query + at, n);
        Pack k;
        if (cache.scales)
            EACH_IN_PACK(i) k.v[i] = i < n ? cache_load(&cache, line * size + at + i) : 0;
        else
            k = load_pack(cache.codes, cache.format, line * size + at, n);
        EACH_IN_PACK(i) dot = fmaf(q.v[i], k.v[i], dot);
    }
    return round_to(a.scores.format, cache.scales ? dot * cache.scales[line] : dot) * a.scale;
}

// A block takes BLOCK keys at a time, with an online softmax.
// A thread first scores a key, then sums a column.
KERNEL(BLOCK, 1) attend(Attention a, KvCache cache, int64_t first) {
    __shared__ float shared[BLOCK];
    const int64_t size = attention_head_size(&a), row = blockIdx.x / a.heads, head = blockIdx.x % a.heads;
    const int64_t seen = first + row + 1, col = (int64_t)blockIdx.y * COLS + threadIdx.x % COLS;
    const int64_t kv_head = head / (a.heads / a.kv_heads);
    const int64_t keys = cache_line(&cache, a.kv_heads, 0, kv_head, 0),
                  values = cache_line(&cache, a.kv_heads, 1, kv_head, 0);
    float largest = -FLT_MAX, sum = 0, out = 0;
    for (int64_t top = 0; top < seen; top += BLOCK) {
        const int64_t key = top + threadIdx.x;
        const float score =
            key < seen ? score_of(a, cache, row * a.qkv.cols + head * size, keys + key, size) : -INFINITY;
        const float before = largest;
        largest = fmaxf(before, reduce<BLOCK>(score, Max()));
        const float shrink = expf(before - largest), e = expf(score - largest);
        shared[threadIdx.x] = round_to(a.probabilities.format, e) *
                              (cache.scales && key < seen ? cache.scales[values + key] : 1);
        sum = sum * shrink + reduce<BLOCK>(e, Sum()); // its barriers also publish the weights
        out *= shrink;
        for (int k = (int)threadIdx.x / COLS; k < BLOCK && top + k < seen && col < size; k += KEY_GROUPS)
            out = fmaf(shared[k], load_code(cache, (values + top + k) * size + col), out);
    }
    __syncthreads(); // the last weights have been read
    shared[threadIdx.x] = out;
    __syncthreads();
    if (threadIdx.x >= COLS || col >= size) return;
    UNROLLED for (int group = 1; group < KEY_GROUPS; group++) out += shared[group * COLS + threadIdx.x];
    store_value(a.out.data, a.out.cast.format, row * a.out.cols + head * size + col, out / sum);
}

void gpu_attention_cached(Backend *backend, const Attention *a, const KvCache *cache, int64_t first) {
    Gpu *gpu = as_gpu(backend);
    const int64_t rows = a->out.rows, size = attention_head_size(a), seen = first + rows;
    const int64_t row_bytes = 2 * a->kv_heads * size * format_bytes(cache->format);
    const int64_t query_bytes = rows * a->out.cols * format_bytes(a->qkv.cast.format);
    launch(gpu, {"append to cache", tensor_bytes(&a->qkv) - query_bytes + rows * row_bytes}, append,
           grid_for(gpu, 2 * rows * a->kv_heads, BLOCK_WARPS), *a, *cache, first);
    const Grid grid = {dim3((unsigned)(rows * a->heads), (unsigned)ceil_div(size, COLS))};
    const Work work = {"cached attention", query_bytes + seen * row_bytes + tensor_bytes(&a->out),
                       2 * rows * a->out.cols * (first + seen + 1)};
    launch(gpu, work, attend, grid, *a, *cache, first);
}

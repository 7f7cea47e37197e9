#include "kernels/cuda/counter.cuh"

enum { GROUP = 8 }; // threads per head

// out = y = x * rrms, or given dout, out = rrms * (dout - y * mean(dout * y)). v passes through unchanged.
KERNEL(BLOCK) normalize_heads(Tensor out, Tensor dout, Tensor qkv, int64_t heads) {
    const int64_t size = qkv.cols / 3 / heads, count = qkv.rows * 3 * heads;
    Counter counter(out.cast);
    // The bound keeps a warp together for its shuffles.
    for (int64_t head = grid_index<GROUP>(); head < round_up(count, WARP / GROUP);
         head += grid_size<GROUP>()) {
        const int64_t first = head * size + lane() % GROUP * PACK, end = head < count ? (head + 1) * size : 0;
        float squares = 0, dot = 0;
        for (int64_t at = first; at < end; at += GROUP * PACK) {
            const int n = pack_length(at, end);
            const Pack x = load_pack(qkv, at, n), dy = dout.data ? load_pack(dout, at, n) : Pack{};
            EACH_IN_PACK(i) squares = fmaf(x.v[i], x.v[i], squares), dot = fmaf(dy.v[i], x.v[i], dot);
        }
        const float rrms = 1 / sqrtf(reduce<GROUP>(squares, Sum()) / (float)size + QK_NORM_EPSILON);
        const float along = reduce<GROUP>(dot, Sum()) * rrms / (float)size;
        const bool is_v = head / heads % 3 == 2;
        for (int64_t at = first; at < end; at += GROUP * PACK) {
            const int n = pack_length(at, end);
            const Pack x = load_pack(qkv, at, n);
            Pack y = dout.data ? load_pack(dout, at, n) : x;
            if (!is_v) EACH_IN_PACK(i) y.v[i] = (dout.data ? y.v[i] - x.v[i] * rrms * along : x.v[i]) * rrms;
            store_pack(out, at, n, y, counter);
        }
    }
    counter.flush();
}

void gpu_qk_norm_backward(Backend *backend, const Tensor *dqkv, const Tensor *dout, const Tensor *qkv,
                          int64_t heads) {
    Gpu *gpu = as_gpu(backend);
    const Work work = {dout->data ? "qk norm backward" : "qk norm forward",
                       tensor_bytes(dqkv) + tensor_bytes(qkv) + (dout->data ? tensor_bytes(dout) : 0)};
    launch(gpu, work, normalize_heads, grid_for(gpu, qkv->rows * 3 * heads, BLOCK / GROUP), *dqkv, *dout,
           *qkv, heads);
}

void gpu_qk_norm_forward(Backend *backend, const Tensor *out, const Tensor *qkv, int64_t heads) {
    const Tensor none = {};
    gpu_qk_norm_backward(backend, out, &none, qkv, heads);
}

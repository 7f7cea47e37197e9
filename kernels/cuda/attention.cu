// The entry to attention: the backward pass's row sums, and the choice of kernels.
#include "kernels/cuda/attention.cuh"

enum { GROUP = 8 }; // threads to a row of a head

KERNEL(BLOCK) compute_delta(AttentionJob job) {
    const Attention &a = job.a;
    const int64_t size = a.out.cols / a.heads, count = a.out.rows * a.heads;
    // The bound keeps a warp together for its shuffles.
    for (int64_t index = grid_index<GROUP>(); index < round_up(count, WARP / GROUP);
         index += grid_size<GROUP>()) {
        const int64_t end = index < count ? (index + 1) * size : 0, row = index / a.heads;
        float dot = 0;
        for (int64_t at = index * size + lane() % GROUP * PACK; at < end; at += GROUP * PACK) {
            const int n = pack_length(at, end);
            const Pack out = load_pack(a.out, at, n), dout = load_pack(job.dout, at, n);
            EACH_IN_PACK(i) dot = fmaf(out.v[i], dout.v[i], dot);
        }
        dot = reduce<GROUP>(dot, Sum());
        if (index < count && lane() % GROUP == 0)
            job.delta[(row / a.context * a.heads + index % a.heads) * a.context + row % a.context] = dot;
    }
}

static void attend(Gpu *gpu, const AttentionJob &job) {
    if (!flash_attention(gpu, job)) general_attention(gpu, job);
}

void gpu_attention_forward(Backend *backend, const Attention *a) {
    AttentionJob job = {};
    job.a = *a;
    attend(as_gpu(backend), job);
}

void gpu_attention_backward(Backend *backend, const Tensor *dqkv, Cast dscores, const Tensor *dout,
                            const Attention *a) {
    Gpu *gpu = as_gpu(backend);
    const AttentionJob job = {*a, *dqkv, *dout, dscores, (float *)gpu->scratch.partials};
    LAUNCH(gpu, compute_delta, grid_for(gpu, a->out.rows * a->heads, BLOCK / GROUP), job);
    attend(gpu, job);
}

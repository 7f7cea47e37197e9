// Attention uses the tensor-core kernels where they fit, and the general kernels otherwise.
#include "kernels/cuda/attention.cuh"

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
    attend(gpu, {*a, *dqkv, *dout, dscores, (float *)gpu->scratch.partials});
}

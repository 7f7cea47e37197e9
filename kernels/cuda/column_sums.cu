// This is the last stage of the column sums. Each thread block of an earlier kernel has left the sums of its
// strip of rows, and one launch adds up the strips of many such kernels.
#include <assert.h>

#include "kernels/cuda/counter.cuh"

// A block has 32 columns at a time, and its warps share the strips.
KERNEL(BLOCK) add_strips(PendingSums pending) {
    __shared__ float of_warp[BLOCK_WARPS][WARP];
    const PendingSum &job = pending.items[blockIdx.y];
    Counter counter(job.sums.cast);
    for (int64_t left = (int64_t)blockIdx.x * WARP; left < job.sums.count;
         left += (int64_t)gridDim.x * WARP) {
        const int64_t col = left + lane();
        float sum = 0;
        for (int strip = warp(); col < job.sums.count && strip < job.strip_count; strip += BLOCK_WARPS)
            sum += job.strips[strip * job.stride + col];
        __syncthreads(); // the previous columns' sums have been read
        of_warp[warp()][lane()] = sum;
        __syncthreads();
        if (warp() > 0 || col >= job.sums.count) continue;
        UNROLLED for (int w = 1; w < BLOCK_WARPS; w++) sum += of_warp[w][lane()];
        if (counter.counts) counter.add(sum);
        job.sums.data[col] =
            (job.sums.overwrite ? 0 : job.sums.data[col]) + round_to(job.sums.cast.format, sum);
    }
    counter.flush();
}

void gpu_finish_sums(Backend *backend) {
    Gpu *gpu = as_gpu(backend);
    PendingSums *pending = &gpu->pending_sums;
    if (pending->count == 0) return;
    int64_t widest = 0;
    for (int i = 0; i < pending->count; i++) widest = max_i64(widest, pending->items[i].sums.count);
    const dim3 blocks((unsigned)min_i64(ceil_div(widest, WARP), gpu->multiprocessors), pending->count);
    launch(gpu, {"finish sums", pending->floats * (int64_t)sizeof(float)}, add_strips, {blocks}, *pending);
    pending->count = 0;
    pending->floats = 0;
}

static int64_t floats_of(const PendingSum &sum) {
    return sum.sums.data ? round_up(sum.strip_count * sum.stride, PACK) : 0;
}

void gpu_queue_sums(Gpu *gpu, PendingSum *sums, int count) {
    PendingSums *pending = &gpu->pending_sums;
    int64_t wanted = 0, floats = 0;
    bool repeats = false; // Two blocks must not add to one sum.
    for (const PendingSum *sum = sums; sum < sums + count; sum++) {
        wanted += sum->sums.data != nullptr;
        floats += floats_of(*sum);
        for (int i = 0; i < pending->count; i++) repeats |= pending->items[i].sums.data == sum->sums.data;
    }
    assert(floats <= gpu->strip_floats);
    if (repeats || pending->count + wanted > MAX_PENDING_SUMS || pending->floats + floats > gpu->strip_floats)
        gpu_finish_sums(&gpu->base);

    for (PendingSum *sum = sums; sum < sums + count; sum++) {
        if (!sum->sums.data) continue;
        sum->strips = gpu->strips + pending->floats;
        pending->items[pending->count++] = *sum;
        pending->floats += floats_of(*sum);
    }
}

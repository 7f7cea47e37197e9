// Attention on mma.sync, for fp16 and bf16 with head sizes 32, 64 and 128.
// While a tile is computed the next one is fetched into the other stage, so a tile costs one barrier.
#include "kernels/cuda/flash_tiles.cuh"

constexpr float LOG2_E = (float)(1 / LN2);

template <typename Tiles> struct ForwardMemory {
    typename Tiles::Own q;
    typename Tiles::Streamed k[2], v[2];
};

template <Format F, int SIZE> KERNEL(FLASH_THREADS, SIZE <= 64 ? 3 : 2) forward(Attention a) {
    using Tiles = Flash<F, SIZE>;
    constexpr int STREAMED = Tiles::STREAMED;
    auto &shared = *(ForwardMemory<Tiles> *)dynamic_shared();
    const Place place(a, false);
    const int end = (int)min_i64(place.T, place.first + OWN_ROWS);
    const auto fetch = [&](int stage, int top) {
        Tiles::fetch(shared.k[stage], a.qkv, place.qkv + place.D, top, place.T);
        Tiles::fetch(shared.v[stage], a.qkv, place.qkv + 2 * place.D, top, place.T);
    };
    Tiles::fetch(shared.q, a.qkv, place.qkv, place.first, place.T);
    fetch(0, 0);

    Counter counter({F, a.probabilities.counts});
    const float to_base_2 = a.scale * LOG2_E;
    float largest[2] = {-FLT_MAX, -FLT_MAX}, sum[2] = {}; // of the thread's two rows, before the scale
    typename Tiles::Sums out = {};
    for (int top = 0, stage = 0; top < end; top += STREAMED, stage ^= 1) {
        wait_for_copies();
        __syncthreads(); // this tile has arrived, and the other stage has been read
        if (top + STREAMED < end) fetch(stage ^ 1, top + STREAMED);
        typename Tiles::Scores p;
        Tiles::dot_products(p, shared.q, shared.k[stage]);
        if (top >= place.first || end < place.first + OWN_ROWS) EACH_FRAGMENT(n, r, STREAMED / 8) {
                if (!place.sees(place.first + fragment_row(r), top + fragment_col(n, r))) p[n][r] = -INFINITY;
            }
        float raised[2] = {largest[0], largest[1]}, shrink[2];
        EACH_FRAGMENT(n, r, STREAMED / 8) raised[r / 2] = fmaxf(raised[r / 2], p[n][r]);
        UNROLLED for (int i = 0; i < 2; i++) {
            raised[i] = reduce<4>(raised[i], Max());
            shrink[i] = exp2f((largest[i] - raised[i]) * to_base_2);
            largest[i] = raised[i];
            sum[i] *= shrink[i];
        }
        EACH_FRAGMENT(n, r, SIZE / 8) out[n][r] *= shrink[r / 2];
        EACH_FRAGMENT(n, r, STREAMED / 8)
        sum[r / 2] += p[n][r] = exp2f((p[n][r] - largest[r / 2]) * to_base_2);
        if (counter.counts) EACH_FRAGMENT(n, r, STREAMED / 8) counter.add(p[n][r]);
        Tiles::accumulate(out, p, shared.v[stage]);
    }
    counter.flush<FLASH_THREADS>();

    UNROLLED for (int i = 0; i < 2; i++) {
        const float total = reduce<4>(sum[i], Sum());
        const int query = place.first + fragment_row(2 * i);
        if (lane() % 4 == 0 && query < place.T)
            a.logsumexp[place.statistics + query] = fmaf(largest[i], a.scale, logf(total));
        sum[i] = 1 / total;
    }
    EACH_FRAGMENT(n, r, SIZE / 8) out[n][r] *= sum[r / 2];
    Tiles::store(a.out, place.out, place, out, 1, shared.q);
}

// In place: a dot product becomes its probability, and that one's gradient becomes the score's.
DEVICE void softmax_backward(float &p, float &dp, float scale, float logsumexp, float delta) {
    p = exp2f(fmaf(p, scale, -logsumexp) * LOG2_E);
    dp = p * (dp - delta);
}

template <typename Tiles> struct QueryMemory {
    typename Tiles::Own q, dout;
    typename Tiles::Streamed k[2], v[2];
};

template <Format F, int SIZE> KERNEL(FLASH_THREADS, 2) query_gradients(AttentionJob job) {
    using Tiles = Flash<F, SIZE>;
    constexpr int STREAMED = Tiles::STREAMED;
    auto &shared = *(QueryMemory<Tiles> *)dynamic_shared();
    const Attention &a = job.a;
    const Place place(a, false);
    const int end = (int)min_i64(place.T, place.first + OWN_ROWS);
    const auto fetch = [&](int stage, int top) {
        Tiles::fetch(shared.k[stage], a.qkv, place.qkv + place.D, top, place.T);
        Tiles::fetch(shared.v[stage], a.qkv, place.qkv + 2 * place.D, top, place.T);
    };
    Tiles::fetch(shared.q, a.qkv, place.qkv, place.first, place.T);
    Tiles::fetch(shared.dout, job.dout, place.out, place.first, place.T);
    fetch(0, 0);
    float logsumexp[2], delta[2];
    UNROLLED for (int i = 0; i < 2; i++) {
        const int64_t at = place.statistics + min_i64(place.first + fragment_row(2 * i), place.T - 1);
        logsumexp[i] = a.logsumexp[at], delta[i] = job.delta[at];
    }

    Counter counter({F, job.dscores.counts});
    typename Tiles::Sums dq = {};
    for (int top = 0, stage = 0; top < end; top += STREAMED, stage ^= 1) {
        wait_for_copies();
        __syncthreads(); // this tile has arrived, and the other stage has been read
        if (top + STREAMED < end) fetch(stage ^ 1, top + STREAMED);
        typename Tiles::Scores p, ds;
        Tiles::dot_products(p, shared.q, shared.k[stage]);
        Tiles::dot_products(ds, shared.dout, shared.v[stage]);
        EACH_FRAGMENT(n, r, STREAMED / 8)
        softmax_backward(p[n][r], ds[n][r], a.scale, logsumexp[r / 2], delta[r / 2]);
        if (top >= place.first || end < place.first + OWN_ROWS) EACH_FRAGMENT(n, r, STREAMED / 8) {
                if (!place.sees(place.first + fragment_row(r), top + fragment_col(n, r))) ds[n][r] = 0;
            }
        if (counter.counts) EACH_FRAGMENT(n, r, STREAMED / 8) counter.add(ds[n][r]);
        Tiles::accumulate(dq, ds, shared.k[stage]);
    }
    counter.flush<FLASH_THREADS>();
    Tiles::store(job.dqkv, place.qkv, place, dq, a.scale, shared.q);
}

template <typename Tiles> struct KeyMemory {
    typename Tiles::Own k, v;
    typename Tiles::Streamed q[2], dout[2];
    float logsumexp[2][Tiles::STREAMED], delta[2][Tiles::STREAMED];
};

// The scores are transposed here: a row is a key, and a column a query.
template <Format F, int SIZE> KERNEL(FLASH_THREADS, 2) key_gradients(AttentionJob job) {
    using Tiles = Flash<F, SIZE>;
    constexpr int STREAMED = Tiles::STREAMED;
    auto &shared = *(KeyMemory<Tiles> *)dynamic_shared();
    const Attention &a = job.a;
    const Place place(a, true);
    const auto fetch = [&](int stage, int top) {
        Tiles::fetch(shared.q[stage], a.qkv, place.qkv, top, place.T);
        Tiles::fetch(shared.dout[stage], job.dout, place.out, top, place.T);
        const int i = (int)threadIdx.x;
        if (i >= STREAMED) return;
        const int64_t at = place.statistics + min_i64(top + i, place.T - 1);
        copy_async<4>(&shared.logsumexp[stage][i], a.logsumexp + at, true);
        copy_async<4>(&shared.delta[stage][i], job.delta + at, true);
    };
    Tiles::fetch(shared.k, a.qkv, place.qkv + place.D, place.first, place.T);
    Tiles::fetch(shared.v, a.qkv, place.qkv + 2 * place.D, place.first, place.T);
    fetch(0, place.first);

    typename Tiles::Sums dk = {}, dv = {};
    for (int top = place.first, stage = 0; top < place.T; top += STREAMED, stage ^= 1) {
        wait_for_copies();
        __syncthreads(); // this tile has arrived, and the other stage has been read
        if (top + STREAMED < place.T) fetch(stage ^ 1, top + STREAMED);
        typename Tiles::Scores p, ds;
        Tiles::dot_products(p, shared.k, shared.q[stage]);
        Tiles::dot_products(ds, shared.v, shared.dout[stage]);
        EACH_FRAGMENT(n, r, STREAMED / 8) {
            const int query = fragment_col(n, r);
            softmax_backward(p[n][r], ds[n][r], a.scale, shared.logsumexp[stage][query],
                             shared.delta[stage][query]);
        }
        if (top < place.first + OWN_ROWS || top + STREAMED > place.T) EACH_FRAGMENT(n, r, STREAMED / 8) {
                if (!place.sees(top + fragment_col(n, r), place.first + fragment_row(r)))
                    p[n][r] = ds[n][r] = 0;
            }
        Tiles::accumulate(dv, p, shared.dout[stage]);
        Tiles::accumulate(dk, ds, shared.q[stage]);
    }
    Tiles::store(job.dqkv, place.qkv + place.D, place, dk, a.scale, shared.k);
    Tiles::store(job.dqkv, place.qkv + 2 * place.D, place, dv, 1, shared.v);
}

template <Format F, int SIZE> static bool launch_flash(Gpu *gpu, const AttentionJob &job) {
    using Tiles = Flash<F, SIZE>;
    constexpr int STATIC_BYTES = 1 << 10; // of the reductions, with room to spare
    if ((int)sizeof(KeyMemory<Tiles>) + STATIC_BYTES > gpu->shared_bytes) return false;
    const dim3 blocks = attention_blocks(job.a);
    if (!job.dout.data) {
        LAUNCH(gpu, forward<F, SIZE>, {blocks, FLASH_THREADS, sizeof(ForwardMemory<Tiles>)}, job.a);
    } else {
        LAUNCH(gpu, query_gradients<F, SIZE>, {blocks, FLASH_THREADS, sizeof(QueryMemory<Tiles>)}, job);
        LAUNCH(gpu, key_gradients<F, SIZE>, {blocks, FLASH_THREADS, sizeof(KeyMemory<Tiles>)}, job);
    }
    return true;
}

template <Format F> static bool launch_for_size(Gpu *gpu, const AttentionJob &job) {
    const Attention &a = job.a;
    if (a.out.cast.format != F || a.probabilities.format != F || a.scores.format != FORMAT_FP32) return false;
    if (job.dout.data && (job.dout.cast.format != F || job.dqkv.cast.format != F || job.dscores.format != F))
        return false;
    switch (head_size(a)) {
    case 32: return launch_flash<F, 32>(gpu, job);
    case 64: return launch_flash<F, 64>(gpu, job);
    case 128: return launch_flash<F, 128>(gpu, job);
    default: return false;
    }
}

bool flash_attention(Gpu *gpu, const AttentionJob &job) {
    const Format f = job.a.qkv.cast.format;
    if (gpu->base.emulates(&gpu->base, f)) return false;
    return f == FORMAT_FP16 ? launch_for_size<FORMAT_FP16>(gpu, job)
                            : f == FORMAT_BF16 && launch_for_size<FORMAT_BF16>(gpu, job);
}

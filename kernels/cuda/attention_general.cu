// Attention in plain fp32 arithmetic, for any format and head size.
//
// The block is 16x16 threads, and a thread has 4x4 elements of each 64x64 tile. It writes 64 columns of its
// head; in a wider head, each such block computes the scores for itself and the first one counts them.
#include "kernels/cuda/attention.cuh"

enum { TILE = OWN_ROWS, SIDE = 16, SHARE = TILE / SIDE };
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument
#define EACH_ELEMENT(i, j) UNROLLED for (int i = 0; i < SHARE; i++) UNROLLED for (int j = 0; j < SHARE; j++)

using Tile = float[TILE][TILE + 1];
using Share = float[SHARE][SHARE];

struct Tiles {
    Tile left, right;
};

DEVICE int row_of(int i) { return (int)threadIdx.x / SIDE * SHARE + i; }
DEVICE int col_of(int j) { return (int)threadIdx.x % SIDE + j * SIDE; }
DEVICE int64_t own_left() { return (int64_t)blockIdx.y * TILE; }

// The [T, size] matrix of one head that starts at element `corner` of a tensor.
struct HeadMatrix {
    const Tensor &tensor;
    int64_t corner;
};

DEVICE void load_tile(Tile &tile, const Place &place, HeadMatrix m, int top, int64_t left) {
    for (int index = (int)threadIdx.x; index < TILE * TILE / PACK; index += BLOCK) {
        const int r = index / (TILE / PACK), c = index % (TILE / PACK) * PACK;
        const int n = top + r < place.T ? pack_length(left + c, place.size) : 0;
        const Pack pack = load_pack(m.tensor, m.corner + (top + r) * m.tensor.cols + left + c, n);
        EACH_IN_PACK(i) tile[r][c + i] = pack.v[i];
    }
}

// dots = own rows of a . rows of b from `top`
DEVICE void dot_products(Share &dots, Tiles &tiles, const Place &place, HeadMatrix a, HeadMatrix b, int top) {
    EACH_ELEMENT(i, j) dots[i][j] = 0;
    for (int64_t left = 0; left < place.size; left += TILE) {
        __syncthreads(); // the previous tiles have been read
        load_tile(tiles.left, place, a, place.first, left);
        load_tile(tiles.right, place, b, top, left);
        __syncthreads();
        const int depth = (int)min_i64(TILE, place.size - left);
        for (int k = 0; k < depth; k++) EACH_ELEMENT(i, j)
        dots[i][j] = fmaf(tiles.left[row_of(i)][k], tiles.right[col_of(j)][k], dots[i][j]);
    }
}

// sums += weights, rounded to `format` . rows of b from `top`
DEVICE void accumulate(Share &sums, Tiles &tiles, const Place &place, const Share &weights, Format format,
                       HeadMatrix b, int top) {
    __syncthreads(); // the previous tiles have been read
    EACH_ELEMENT(i, j) tiles.left[row_of(i)][col_of(j)] = round_to(format, weights[i][j]);
    load_tile(tiles.right, place, b, top, own_left());
    __syncthreads();
    const int depth = (int)min_i64(TILE, place.T - top);
    for (int k = 0; k < depth; k++)
        EACH_ELEMENT(i, j) sums[i][j] = fmaf(tiles.left[row_of(i)][k], tiles.right[k][col_of(j)], sums[i][j]);
}

DEVICE void store_result(HeadMatrix m, const Place &place, const Share &values, float factor) {
    Counter counter(m.tensor.cast);
    EACH_ELEMENT(i, j) {
        const int64_t row = place.first + row_of(i), col = own_left() + col_of(j);
        if (row >= place.T || col >= place.size) continue;
        if (counter.counts) counter.add(values[i][j] * factor);
        store_value(m.tensor.data, m.tensor.cast.format, m.corner + row * m.tensor.cols + col,
                    values[i][j] * factor);
    }
    counter.flush();
}

DEVICE Counter counter_of_first_block(Cast cast, int slot = 0) {
    return Counter({cast.format, blockIdx.y ? nullptr : cast.counts}, slot);
}

KERNEL(BLOCK, 1) forward(Attention a) {
    __shared__ Tiles tiles;
    const Place place(a, false);
    const HeadMatrix q = {a.qkv, place.qkv}, k = {a.qkv, place.qkv + place.D},
                     v = {a.qkv, place.qkv + 2 * place.D};
    Counter counter = counter_of_first_block(a.probabilities),
            score_counter = counter_of_first_block(a.scores, 1);
    Share out = {}, p;
    float largest[SHARE], sum[SHARE] = {};
    UNROLLED for (float &value : largest) value = -FLT_MAX;
    for (int top = 0; top <= place.first; top += TILE) {
        dot_products(p, tiles, place, q, k, top);
        EACH_ELEMENT(i, j) {
            const bool seen = place.sees(place.first + row_of(i), top + col_of(j));
            if (seen && score_counter.counts) score_counter.add(p[i][j]);
            p[i][j] = seen ? round_to(a.scores.format, p[i][j]) * a.scale : -INFINITY;
        }
        UNROLLED for (int i = 0; i < SHARE; i++) {
            const float before = largest[i], mine = fmaxf(fmaxf(p[i][0], p[i][1]), fmaxf(p[i][2], p[i][3]));
            largest[i] = fmaxf(before, reduce<SIDE>(mine, Max()));
            const float shrink = expf(before - largest[i]);
            sum[i] *= shrink;
            UNROLLED for (int j = 0; j < SHARE; j++) {
                out[i][j] *= shrink;
                sum[i] += p[i][j] = expf(p[i][j] - largest[i]);
            }
        }
        if (counter.counts) EACH_ELEMENT(i, j) counter.add(p[i][j]);
        accumulate(out, tiles, place, p, a.probabilities.format, v, top);
    }
    counter.flush();
    score_counter.flush();
    UNROLLED for (int i = 0; i < SHARE; i++) {
        const float total = reduce<SIDE>(sum[i], Sum());
        UNROLLED for (float &value : out[i]) value /= total;
        if (blockIdx.y == 0 && col_of(0) == 0 && place.first + row_of(i) < place.T)
            a.logsumexp[place.statistics + place.first + row_of(i)] = largest[i] + logf(total);
    }
    store_result({a.out, place.out}, place, out, 1);
}

// Owning queries it writes dq. Owning keys, all is transposed, and it writes dk and dv.
template <bool OWNS_KEYS> KERNEL(BLOCK, 1) backward(AttentionJob job) {
    __shared__ Tiles tiles;
    const Attention &a = job.a;
    const Place place(a, OWNS_KEYS);
    const HeadMatrix q = {a.qkv, place.qkv}, k = {a.qkv, place.qkv + place.D},
                     v = {a.qkv, place.qkv + 2 * place.D};
    const HeadMatrix dout = {job.dout, place.out};
    Counter counter = counter_of_first_block({job.dscores.format, OWNS_KEYS ? nullptr : job.dscores.counts});
    Share dq_or_dk = {}, dv = {}, p, ds;
    for (int top = OWNS_KEYS ? place.first : 0; top < (OWNS_KEYS ? place.T : place.first + 1); top += TILE) {
        dot_products(p, tiles, place, OWNS_KEYS ? k : q, OWNS_KEYS ? q : k, top);
        dot_products(ds, tiles, place, OWNS_KEYS ? v : dout, OWNS_KEYS ? dout : v, top);
        EACH_ELEMENT(i, j) {
            const int own = place.first + row_of(i), other = top + col_of(j), query = OWNS_KEYS ? other : own;
            const bool seen = place.sees(query, OWNS_KEYS ? own : other);
            p[i][j] = seen ? expf(round_to(a.scores.format, p[i][j]) * a.scale -
                                  a.logsumexp[place.statistics + query])
                           : 0;
            ds[i][j] = seen ? p[i][j] * (ds[i][j] - job.delta[place.statistics + query]) : 0;
        }
        if (counter.counts) EACH_ELEMENT(i, j) counter.add(ds[i][j]);
        accumulate(dq_or_dk, tiles, place, ds, job.dscores.format, OWNS_KEYS ? q : k, top);
        if (OWNS_KEYS) accumulate(dv, tiles, place, p, a.probabilities.format, dout, top);
    }
    counter.flush();
    store_result({job.dqkv, place.qkv + (OWNS_KEYS ? place.D : 0)}, place, dq_or_dk, a.scale);
    if (OWNS_KEYS) store_result({job.dqkv, place.qkv + 2 * place.D}, place, dv, 1);
}

void general_attention(Gpu *gpu, const AttentionJob &job) {
    Grid grid = {attention_blocks(job.a)};
    grid.blocks.y = (unsigned)ceil_div(head_size(job.a), TILE);
    if (!job.dout.data) return LAUNCH(gpu, forward, grid, job.a);
    LAUNCH(gpu, backward<false>, grid, job);
    LAUNCH(gpu, backward<true>, grid, job);
}

// These kernels run attention in plain fp32 arithmetic, for any format and head size.
//
// A block is 8x16 threads, and a thread has 8x4 elements of each 64x64 tile. A block writes 64 columns of its
// head. A larger head takes several blocks: each computes the scores itself, and only the first counts them.
#include "kernels/cuda/attention.cuh"

enum { TILE = 64, ROWS = 8, COLS = 4, DOWN = TILE / ROWS, ACROSS = TILE / COLS, THREADS = DOWN * ACROSS };
#define EACH_ELEMENT(i, j) EACH(i, ROWS) EACH(j, COLS)

struct alignas(16) Four {
    float v[4];
};

struct Tile {
    Four at[TILE][TILE / 4 + 1]; // the padding puts eight rows in different banks
};

using Share = float[ROWS][COLS];

DEVICE int row_of(int i) { return (int)threadIdx.x / ACROSS + i * DOWN; }
// Returns the thread's j-th column of the scores. In the sums, a thread's columns are neighbours instead.
DEVICE int col_of(int j) { return (int)threadIdx.x % ACROSS + j * ACROSS; }
DEVICE int own_left() { return (int)blockIdx.y * TILE; }

// To move a tile, a thread takes one pack in each of a few rows.
enum { ROW_PACKS = TILE / PACK, THREAD_PACKS = TILE * ROW_PACKS / THREADS };
DEVICE int pack_row(int i) { return (int)threadIdx.x / ROW_PACKS + i * (THREADS / ROW_PACKS); }
DEVICE int pack_col() { return (int)threadIdx.x % ROW_PACKS * PACK; }
DEVICE Four *pack_in(Tile &tile, int i) { return &tile.at[pack_row(i)][pack_col() / 4]; }

DEVICE void put_pack(Four *to, const Pack &pack) {
    EACH(h, 2) to[h] = {{pack.v[4 * h], pack.v[4 * h + 1], pack.v[4 * h + 2], pack.v[4 * h + 3]}};
}

// This is the [T, size] matrix of one head, which starts at element `corner` of a tensor.
struct HeadMatrix {
    const Tensor &tensor;
    int64_t corner;
};

struct GeneralBlock : Place {
    // Shared memory holds a product's right and left operands, and then any tiles of the block's own rows.
    Tile *const tiles = (Tile *)dynamic_shared();
    Tile &right = tiles[0], &left = tiles[1];
    const bool keeps_own; // whether the own rows stay in shared memory, or are reloaded for each product

    MEMBER GeneralBlock(const Attention &a, bool owns_keys, bool keeps)
        : Place(a, (int)a.out.cols / (int)a.heads, TILE, owns_keys), keeps_own(keeps) {}

    MEMBER bool sees(int query, int key) const { return key <= query && query < T; }

    // Elements outside the matrix load as zero. The tile is complete after `finish_loads`.
    MEMBER void load(Tile &tile, HeadMatrix m, int top, int from_col) const {
        const Tensor &t = m.tensor;
        const auto at = [&](int i) {
            return m.corner + (top + pack_row(i)) * t.cols + from_col + pack_col();
        };
        const auto length = [&](int i) {
            return top + pack_row(i) < T ? pack_length(from_col + pack_col(), size) : 0;
        };
        if (size % PACK != 0) {
            ROLLED for (int i = 0; i < THREAD_PACKS; i++)
                put_pack(pack_in(tile, i), load_pack(t, at(i), length(i)));
        } else if (is_16_bit(t.cast.format)) {
            uint4 codes[THREAD_PACKS] = {}; // all the loads are in flight at once
            EACH(i, THREAD_PACKS)
            if (length(i)) codes[i] = *(const uint4 *)((const uint16_t *)t.data + at(i));
            EACH(i, THREAD_PACKS) put_pack(pack_in(tile, i), decode_pack(t.cast.format, codes[i]));
        } else {
            EACH(i, THREAD_PACKS) EACH(h, 2) {
                copy_async<16>(pack_in(tile, i) + h, (const float *)t.data + at(i) + 4 * h, length(i));
            }
        }
    }

    static MEMBER void finish_loads() {
        wait_for_copies();
        __syncthreads();
    }

    MEMBER void keep(int slot, HeadMatrix own) const {
        if (keeps_own) load(tiles[2 + slot], own, first, 0);
    }

    // dots = (the block's own rows) . (the rows of b from `top`)^T
    MEMBER void dot_products(Share &dots, int slot, HeadMatrix own, HeadMatrix b, int top) const {
        const Tile &mine = tiles[keeps_own ? 2 + slot : 1];
        EACH_ELEMENT(i, j) dots[i][j] = 0;
        for (int col = 0; col < size; col += TILE) {
            __syncthreads(); // the previous tiles have been read
            if (!keeps_own) load(left, own, first, col);
            load(right, b, top, col);
            finish_loads();
            const int fours = (int)ceil_div(min_i64(TILE, size - col), 4);
            ROLLED for (int k = 0; k < fours; k++) {
                Four theirs[COLS];
                EACH(j, COLS) theirs[j] = right.at[col_of(j)][k];
                EACH(i, ROWS) {
                    const Four x = mine.at[row_of(i)][k];
                    EACH(e, 4) EACH(j, COLS) dots[i][j] = fmaf(x.v[e], theirs[j].v[e], dots[i][j]);
                }
            }
        }
    }

    // sums += (weights rounded to `format`) . (the rows of b from `top`)
    // `as_last` says that the last product loaded the same rows. They are reused if the head fits one tile.
    MEMBER void accumulate(Share &sums, Share &weights, Format format, HeadMatrix b, int top,
                           bool as_last) const {
        __syncthreads(); // the previous tiles have been read
        if (!as_last || size > TILE) load(right, b, top, own_left());
        round(format, weights);
        EACH_ELEMENT(i, j)((float *)left.at[row_of(i)])[col_of(j)] = weights[i][j];
        finish_loads();
        const int fours = (int)ceil_div(min_i64(TILE, T - top), 4);
        ROLLED for (int k = 0; k < fours; k++) {
            Four theirs[4];
            EACH(e, 4) theirs[e] = right.at[4 * k + e][col_of(0)];
            EACH(i, ROWS) {
                const Four x = left.at[row_of(i)][k];
                EACH(e, 4) EACH(j, COLS) sums[i][j] = fmaf(x.v[e], theirs[e].v[j], sums[i][j]);
            }
        }
    }

    static MEMBER void round(Format format, Share &values) {
        if (format != FORMAT_FP32) EACH_ELEMENT(i, j) values[i][j] = round_to(format, values[i][j]);
    }

    // The sums pass through shared memory, so that each thread can store whole packs.
    MEMBER void store(HeadMatrix m, const Share &sums, float factor) const {
        __syncthreads(); // the previous tiles have been read
        EACH_ELEMENT(i, j) left.at[row_of(i)][col_of(0)].v[j] = sums[i][j] * factor;
        __syncthreads();
        Counter counter(m.tensor.cast);
        const int col = own_left() + pack_col();
        ROLLED for (int i = 0; i < THREAD_PACKS && first + pack_row(i) < T; i++) {
            Pack pack;
            EACH_IN_PACK(e) pack.v[e] = pack_in(left, i)[e / 4].v[e % 4];
            store_pack(m.tensor, m.corner + (first + pack_row(i)) * m.tensor.cols + col,
                       pack_length(col, size), pack, counter);
        }
        counter.flush<THREADS>();
    }
};

DEVICE Counter counter_of_first_block(Cast cast, int slot = 0) {
    return Counter({cast.format, blockIdx.y ? nullptr : cast.counts}, slot);
}

KERNEL(THREADS, 2) forward(AttentionJob job, bool keeps_own) {
    const Attention &a = job.a;
    const GeneralBlock block(a, false, keeps_own);
    const HeadMatrix q = {a.qkv, block.q}, k = {a.qkv, block.k}, v = {a.qkv, block.v};
    Counter counter = counter_of_first_block(a.probabilities),
            score_counter = counter_of_first_block(a.scores, 1);
    block.keep(0, q);
    Share out = {}, p;
    float largest[ROWS], sum[ROWS] = {};
    EACH(i, ROWS) largest[i] = -FLT_MAX;
    for (int top = 0; top <= block.first; top += TILE) {
        const auto seen = [&](int i, int j) { return block.sees(block.first + row_of(i), top + col_of(j)); };
        block.dot_products(p, 0, q, k, top);
        if (score_counter.counts) EACH_ELEMENT(i, j) score_counter.add(seen(i, j) ? p[i][j] : 0);
        block.round(a.scores.format, p);
        EACH_ELEMENT(i, j) p[i][j] = seen(i, j) ? p[i][j] * a.scale : -INFINITY;
        EACH(i, ROWS) {
            const float before = largest[i], mine = fmaxf(fmaxf(p[i][0], p[i][1]), fmaxf(p[i][2], p[i][3]));
            largest[i] = fmaxf(before, reduce<ACROSS>(mine, Max()));
            const float shrink = expf(before - largest[i]);
            sum[i] *= shrink;
            EACH(j, COLS) {
                out[i][j] *= shrink;
                sum[i] += p[i][j] = expf(p[i][j] - largest[i]);
            }
        }
        if (counter.counts) EACH_ELEMENT(i, j) counter.add(p[i][j]);
        block.accumulate(out, p, a.probabilities.format, v, top, false);
    }
    counter.flush<THREADS>();
    score_counter.flush<THREADS>();
    EACH(i, ROWS) {
        const float total = reduce<ACROSS>(sum[i], Sum());
        EACH(j, COLS) out[i][j] /= total;
        if (blockIdx.y == 0 && col_of(0) == 0 && block.first + row_of(i) < block.T)
            a.logsumexp[block.statistics + block.first + row_of(i)] = largest[i] + logf(total);
    }
    block.store({a.out, block.out}, out, 1);
}

// Two threads share each of the block's rows.
DEVICE void compute_delta(float (&delta)[TILE], const AttentionJob &job, const Place &place) {
    const int row = (int)threadIdx.x / 2, query = place.first + row;
    const int64_t start = place.out + query * job.a.out.cols, end = query < place.T ? start + place.size : 0;
    float dot = 0;
    for (int64_t at = start + lane() % 2 * PACK; at < end; at += 2 * PACK) {
        const int n = pack_length(at, end);
        const Pack out = load_pack(job.a.out, at, n), dout = load_pack(job.dout, at, n);
        EACH_IN_PACK(i) dot = fmaf(out.v[i], dout.v[i], dot);
    }
    dot = reduce<2>(dot, Sum());
    if (lane() % 2) return;
    delta[row] = dot;
    if (blockIdx.y == 0 && query < place.T) job.delta[place.statistics + query] = dot;
}

// A block that owns queries writes dq. One that owns keys has transposed scores, and writes dk and dv.
template <bool OWNS_KEYS> KERNEL(THREADS, 2) backward(AttentionJob job, bool keeps_own) {
    __shared__ float own_delta[TILE];
    const Attention &a = job.a;
    const GeneralBlock block(a, OWNS_KEYS, keeps_own);
    const HeadMatrix v = {a.qkv, block.v}, own = {a.qkv, OWNS_KEYS ? block.k : block.q};
    Counter counter = counter_of_first_block({job.dscores.format, OWNS_KEYS ? nullptr : job.dscores.counts});
    block.keep(0, own);
    block.keep(1, OWNS_KEYS ? v : HeadMatrix{job.dout, block.out});
    if (!OWNS_KEYS) compute_delta(own_delta, job, block);
    Share dq_or_dk = {}, dv = {}, p, ds;
    const auto add_tile = [&](QueryHead head, int top) {
        const HeadMatrix dout = {job.dout, head.out}, other = {a.qkv, OWNS_KEYS ? head.q : block.k};
        block.dot_products(ds, 1, OWNS_KEYS ? v : dout, OWNS_KEYS ? dout : v, top);
        block.dot_products(p, 0, own, other, top);
        block.round(a.scores.format, p);
        EACH_ELEMENT(i, j) {
            const int row = block.first + row_of(i), col = top + col_of(j), query = OWNS_KEYS ? col : row;
            const int64_t at = head.statistics + (query < block.T ? query : 0);
            const float probability = expf(p[i][j] * a.scale - a.logsumexp[at]);
            const float delta = OWNS_KEYS ? job.delta[at] : own_delta[row_of(i)];
            const bool seen = block.sees(query, OWNS_KEYS ? row : col);
            p[i][j] = seen ? probability : 0;
            ds[i][j] = seen ? probability * (ds[i][j] - delta) : 0;
        }
        if (counter.counts) EACH_ELEMENT(i, j) counter.add(ds[i][j]);
        block.accumulate(dq_or_dk, ds, job.dscores.format, other, top, true);
        if (OWNS_KEYS) block.accumulate(dv, p, a.probabilities.format, dout, top, false);
    };
    for (int member = 0; member < (OWNS_KEYS ? block.group : 1); member++)
        for (int top = OWNS_KEYS ? block.first : 0; top < (OWNS_KEYS ? block.T : block.first + 1);
             top += TILE)
            add_tile(block.member(member), top);
    counter.flush<THREADS>();
    block.store({job.dqkv, own.corner}, dq_or_dk, a.scale);
    if (OWNS_KEYS) block.store({job.dqkv, v.corner}, dv, 1);
}

static void launch_pass(Gpu *gpu, const char *name, AttentionPass pass, void (*kernel)(AttentionJob, bool),
                        const AttentionJob &job) {
    const int least = 2 * sizeof(Tile), with_own = least + (pass == FORWARD ? 1 : 2) * (int)sizeof(Tile);
    const bool keeps_own =
        attention_head_size(&job.a) <= TILE && with_own + STATIC_SHARED_BYTES <= gpu->shared_bytes;
    Grid grid = {attention_blocks(job.a, TILE, pass), THREADS, keeps_own ? with_own : least};
    grid.blocks.y = (unsigned)ceil_div(attention_head_size(&job.a), TILE);
    launch(gpu, attention_work(name, job.a, pass), kernel, grid, job, keeps_own);
}

void general_attention(Gpu *gpu, const AttentionJob &job) {
    if (!job.dout.data) return launch_pass(gpu, "general attention forward", FORWARD, forward, job);
    launch_pass(gpu, "general attention query gradients", QUERY_GRADIENTS, backward<false>, job);
    launch_pass(gpu, "general attention key gradients", KEY_GRADIENTS, backward<true>, job);
}

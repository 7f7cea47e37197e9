// The tensor-core and the general attention kernels share these definitions.
//
// Both follow FlashAttention-2 (Dao, arXiv 2307.08691): a thread block owns some rows of one head, and the
// rows that they meet stream past in tiles. The backward pass is two kernels, one that owns queries and one
// that owns keys. That computes the scores twice, and in return needs no float atomic.
// A block that owns keys takes the query heads that share them in turn, and rounds its sums only at the end.
#pragma once

#include "kernels/cuda/counter.cuh"

struct AttentionJob {
    Attention a;
    Tensor dqkv, dout; // absent in the forward pass
    Cast dscores;
    // delta[B, H, T] is dout . out, which is the sum of p * dp over the keys.
    // The kernel that owns queries writes it, and the kernel that owns keys reads it.
    float *delta;
};

enum AttentionPass { FORWARD, QUERY_GRADIENTS, KEY_GRADIENTS };

static inline dim3 attention_blocks(const Attention &a, int own_rows, AttentionPass pass) {
    const int64_t heads = pass == KEY_GRADIENTS ? a.kv_heads : a.heads;
    return dim3((unsigned)(a.out.rows / a.context * heads * ceil_div(a.context, own_rows)));
}

// Only the causal half of each product counts toward the flops.
static inline Work attention_work(const char *name, const Attention &a, AttentionPass pass) {
    // The forward pass moves q, k, v and out. The query pass also moves dout and dq.
    // The key pass moves q, k, v, dout, dk and dv.
    const int64_t qkv = tensor_bytes(&a.qkv), out = tensor_bytes(&a.out);
    const int64_t matrices = qkv + (pass == FORWARD ? out : pass == QUERY_GRADIENTS ? 3 * out : qkv);
    const int64_t statistics = pass == FORWARD ? 1 : 2;
    const int64_t products = pass == FORWARD ? 2 : pass == QUERY_GRADIENTS ? 3 : 4;
    return {name, matrices + statistics * a.out.rows * a.heads * (int64_t)sizeof(float),
            products * a.out.rows * a.out.cols * a.context};
}

// The keys and values of this many heads stay in the L2 cache: they take 16 MB at GPT-2's sizes.
constexpr unsigned HEADS_TOGETHER = 64;

// These are a query head's first elements in `qkv`, in `out` and in [B, H, T].
struct QueryHead {
    int64_t q, out, statistics;
};

// A Place says which head, and which rows of it, a thread block owns.
// For a block that owns keys, the query head is the first of those that share them.
struct Place : QueryHead {
    int T, first;    // the sequence's length, and the first row of it that the block owns
    int size, group; // the size of a head, and how many query heads share their keys and values
    int64_t k, v;    // the first elements of those keys and values in `qkv`

    // Among the heads that run together, the blocks with the most work start first: late queries, or early
    // keys. Counting from the end makes the last such set a whole one, whose short blocks fill the gaps.
    MEMBER Place(const Attention &a, int head_size, int own_rows, bool owns_keys)
        : T((int)a.context), size(head_size), group((int)a.heads / (int)a.kv_heads) {
        const unsigned tiles = (T + own_rows - 1) / own_rows, from_end = gridDim.x - 1 - blockIdx.x;
        const unsigned first_head = from_end / tiles / HEADS_TOGETHER * HEADS_TOGETHER;
        const unsigned left = gridDim.x / tiles - first_head, index = from_end - first_head * tiles;
        const unsigned heads = left < HEADS_TOGETHER ? left : HEADS_TOGETHER, rank = index / heads;
        // The query head has a number among all B H of them, and one within its row.
        const unsigned head = (first_head + index % heads) * (owns_keys ? group : 1);
        const unsigned in_row = head % (unsigned)a.heads;
        const int64_t row = head / (unsigned)a.heads * a.context;
        first = (int)(owns_keys ? tiles - 1 - rank : rank) * own_rows;
        q = row * a.qkv.cols + in_row * size;
        k = row * a.qkv.cols + a.out.cols + in_row / group * size;
        v = k + a.kv_heads * size;
        out = row * a.out.cols + in_row * size;
        statistics = head * a.context;
    }

    // Returns one of the query heads that share the block's keys.
    MEMBER QueryHead member(int index) const {
        return {q + index * size, out + index * size, statistics + index * T};
    }
};

// Runs attention on tensor cores. Returns false if this GPU's cannot take the shape or the format.
bool flash_attention(Gpu *, const AttentionJob &);
void general_attention(Gpu *, const AttentionJob &);

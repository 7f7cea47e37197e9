// The tensor-core and the general attention kernels share these definitions.
//
// Both follow FlashAttention-2 (Dao, arXiv 2307.08691): a thread block owns some rows of one head, and the
// rows that they meet stream past in tiles. The backward pass is two kernels, one that owns queries and one
// that owns keys. That computes the scores twice, and in return needs no float atomic.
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

static inline int64_t head_size(const Attention &a) { return a.out.cols / a.heads; }

static inline dim3 attention_blocks(const Attention &a, int own_rows) {
    return dim3((unsigned)(a.out.rows / a.context * a.heads * ceil_div(a.context, own_rows)));
}

// Only the causal half of each product counts toward the flops.
static inline Work attention_work(const char *name, const Attention &a, AttentionPass pass) {
    // The forward pass moves q, k, v and out. The query pass also moves dout and dq.
    // The key pass moves q, k, v, dout, dk and dv.
    const int64_t matrices = pass == FORWARD ? 4 : 6, statistics = pass == FORWARD ? 1 : 2;
    const int64_t products = pass == FORWARD ? 2 : pass == QUERY_GRADIENTS ? 3 : 4;
    return {name,
            matrices * tensor_bytes(&a.out) + statistics * a.out.rows * a.heads * (int64_t)sizeof(float),
            products * a.out.rows * a.out.cols * a.context};
}

// The keys and values of this many heads stay in the L2 cache: they take 16 MB at GPT-2's sizes.
constexpr unsigned HEADS_TOGETHER = 64;

// A Place says which head, and which rows of it, a thread block owns.
struct Place {
    int T, first;                 // the sequence's length, and the first row of it that the block owns
    int64_t D, size;              // the width of the model, and that of a head
    int64_t qkv, out, statistics; // the head's first element in [R, 3D], [R, D] and [B, H, T]

    // Within a group of heads, the blocks with the most work start first: late queries, or early keys.
    // Counting from the end makes the last group a whole one, whose short blocks fill the gaps.
    MEMBER Place(const Attention &a, int own_rows, bool owns_keys)
        : T((int)a.context), D(a.out.cols), size((unsigned)D / (unsigned)a.heads) {
        const unsigned tiles = (T + own_rows - 1) / own_rows, from_end = gridDim.x - 1 - blockIdx.x;
        const unsigned first_head = from_end / tiles / HEADS_TOGETHER * HEADS_TOGETHER;
        const unsigned left = gridDim.x / tiles - first_head, index = from_end - first_head * tiles;
        const unsigned heads = left < HEADS_TOGETHER ? left : HEADS_TOGETHER;
        const unsigned head = first_head + index % heads, rank = index / heads;
        const int64_t row = head / (unsigned)a.heads * a.context, col = head % (unsigned)a.heads * size;
        first = (int)(owns_keys ? tiles - 1 - rank : rank) * own_rows;
        qkv = row * 3 * D + col;
        out = row * D + col;
        statistics = head * a.context;
    }
};

// Runs attention on tensor cores. Returns false if this GPU's cannot take the shape or the format.
bool flash_attention(Gpu *, const AttentionJob &);
void general_attention(Gpu *, const AttentionJob &);

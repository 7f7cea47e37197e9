// What the two families of attention kernels share.
//
// Both follow FlashAttention-2 (Dao, arXiv 2307.08691): a block owns some rows of one head, and the rows that
// they meet stream past in tiles. The backward pass is two kernels, one that owns queries and one that owns
// keys. That computes the scores twice, and in return needs no float atomic.
#pragma once

#include "kernels/cuda/counter.cuh"

struct AttentionJob {
    Attention a;
    Tensor dqkv, dout; // none in the forward pass
    Cast dscores;
    // [B, H, T]: dout . out, which is the sum of p * dp over the keys. The queries' kernel writes it for the
    // keys'.
    float *delta;
};

enum AttentionPass { FORWARD, QUERY_GRADIENTS, KEY_GRADIENTS };

static inline int64_t head_size(const Attention &a) { return a.out.cols / a.heads; }

static inline dim3 attention_blocks(const Attention &a, int own_rows) {
    return dim3((unsigned)(a.out.rows / a.context * a.heads * ceil_div(a.context, own_rows)));
}

// Only the causal half of a product counts.
static inline Work attention_work(const char *name, const Attention &a, AttentionPass pass) {
    // Forward reads q, k and v, and writes out. Then come dout and dq, or dout, dk and dv in the place of
    // out.
    const int64_t matrices = pass == FORWARD ? 4 : 6, statistics = pass == FORWARD ? 1 : 2;
    const int64_t products = pass == FORWARD ? 2 : pass == QUERY_GRADIENTS ? 3 : 4;
    return {name,
            matrices * tensor_bytes(&a.out) + statistics * a.out.rows * a.heads * (int64_t)sizeof(float),
            products * a.out.rows * a.out.cols * a.context};
}

// The keys and values of so many heads stay in the L2 cache: 16 MB at GPT-2's sizes.
constexpr unsigned HEADS_TOGETHER = 64;

// A block's head and rows.
struct Place {
    int T, first;                 // the sequence's length, and the first own row in it
    int64_t D, size;              // of the model and of a head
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

// On tensor cores. False if they cannot take this shape or format on this GPU.
bool flash_attention(Gpu *, const AttentionJob &);
void general_attention(Gpu *, const AttentionJob &);

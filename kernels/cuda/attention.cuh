// What the two families of attention kernels share.
//
// Both follow FlashAttention-2 (Dao, arXiv 2307.08691): a block owns 64 rows of one head, and the rows that
// they meet stream past in tiles. The backward pass is two kernels, one that owns queries and one that owns
// keys. That computes the scores twice, and in return needs no float atomic.
#pragma once

#include "kernels/cuda/counter.cuh"

enum { OWN_ROWS = 64 };

struct AttentionJob {
    Attention a;
    Tensor dqkv, dout; // none in the forward pass
    Cast dscores;
    float *delta; // [B, H, T]: dout . out, which is the sum of p * dp over the keys
};

static inline int64_t head_size(const Attention &a) { return a.out.cols / a.heads; }

static inline dim3 attention_blocks(const Attention &a) {
    return dim3((unsigned)(a.out.rows / a.context * a.heads * ceil_div(a.context, OWN_ROWS)));
}

// A block's head and rows.
struct Place {
    int T, first;                 // the sequence's length, and the first own row in it
    int64_t D, size;              // of the model and of a head
    int64_t qkv, out, statistics; // the head's first element in [R, 3D], [R, D] and [B, H, T]

    // Blocks start with the most work, which late queries and early keys have.
    MEMBER Place(const Attention &a, bool owns_keys) : T((int)a.context), D(a.out.cols), size(D / a.heads) {
        const unsigned tiles = (T + OWN_ROWS - 1) / OWN_ROWS, all_heads = gridDim.x / tiles;
        const unsigned head = blockIdx.x % all_heads, rank = blockIdx.x / all_heads;
        const int64_t row = head / (unsigned)a.heads * a.context, col = head % (unsigned)a.heads * size;
        first = (int)(owns_keys ? rank : tiles - 1 - rank) * OWN_ROWS;
        qkv = row * 3 * D + col;
        out = row * D + col;
        statistics = head * a.context;
    }

    MEMBER bool sees(int query, int key) const { return key <= query && query < T; }
};

// On tensor cores. False if they cannot take this shape or format on this GPU.
bool flash_attention(Gpu *, const AttentionJob &);
void general_attention(Gpu *, const AttentionJob &);

// The tensor-core attention kernels are built from these tiles.
//
// A warp owns one or more strips of 16 rows. In an accumulator c[m][n][r] of a warp, with g = lane / 4 and
// t = lane % 4, the element is at row 16 m + g + 8 (r / 2) and column 8 n + 2 t + r % 2. So a thread has two
// rows of each strip, and numbers them 2 m + r / 2.
#pragma once

#include <type_traits>

#include "kernels/cuda/attention.cuh"

// A Tiling says how a kernel divides its work.
template <int STRIPS_, int WARPS_, int STREAMED_, int STEP_, int KEPT_, int BLOCKS_> struct Tiling {
    static constexpr int STRIPS = STRIPS_; // strips per warp; each ldmatrix of streamed rows feeds them all
    static constexpr int WARPS = WARPS_;   // warps per block
    static constexpr int STREAMED = STREAMED_; // rows streamed between two barriers
    static constexpr int STEP = STEP_;         // streamed rows whose scores are in registers at once
    static constexpr int KEPT = KEPT_;         // how many of the block's own matrices stay in registers
    static constexpr int BLOCKS = BLOCKS_;     // blocks that a multiprocessor has registers for
};

#define EACH_FRAGMENT(m, n, r, columns) EACH(m, Block::STRIPS) EACH(n, (columns) / 8) EACH(r, 4)

// This is a thread block of one pass, for 16-bit format F and one head size.
// Only COUNTED compiles counting in.
template <AttentionPass PASS_, Format F, int SIZE_, typename Sizes, bool COUNTED>
struct FlashBlock : Sizes, Place {
    using Block = FlashBlock;
    using Sizes::STEP, Sizes::STREAMED, Sizes::STRIPS;
    static constexpr AttentionPass PASS = PASS_;
    static constexpr Format FORMAT = F;
    static constexpr bool OWNS_KEYS = PASS == KEY_GRADIENTS;
    static constexpr int SIZE = SIZE_, ROW_PACKS = SIZE / PACK, THREADS = Sizes::WARPS * WARP;
    static constexpr int THREAD_ROWS = 2 * STRIPS, WARP_ROWS = 16 * STRIPS,
                         OWN_ROWS = Sizes::WARPS * WARP_ROWS;
    static constexpr int RESIDENT = COUNTED ? 1 : Sizes::BLOCKS; // counters need registers of their own

    using Scores = float[STRIPS][STEP / 8][4];
    using Sums = float[STRIPS][SIZE / 8][4];

    // Each row has its packs in a different order, so that a column of eight packs
    // covers all the memory banks.
    template <int ROWS> struct Rows {
        uint4 packs[ROWS][ROW_PACKS];

        // Returns pack `left + index` of row `top + row`. The lanes share `top`, a multiple of 8, and `left`,
        // which has no bit in common with `index`. So one register per lane addresses all its packs.
        MEMBER uint4 *pack(int top, unsigned left, unsigned row, unsigned index) {
            constexpr unsigned BYTES = sizeof(uint4);
            const unsigned swizzle = ROW_PACKS < 8 ? row / 2 % 4 : row % 8;
            return (uint4 *)((char *)packs[top] +
                             ((row * ROW_PACKS + (index ^ swizzle)) * BYTES ^ left * BYTES));
        }
    };
    using Own = Rows<OWN_ROWS>;
    using Streamed = Rows<STREAMED>;

    const unsigned lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const int warp_top = same_in_warp((int)(threadIdx.x / WARP) * WARP_ROWS); // the warp's first row

    MEMBER explicit FlashBlock(const Attention &a) : Place(a, SIZE, OWN_ROWS, OWNS_KEYS) {
        if (F == FORMAT_BF16 || SIZE > 64) require_sm_80(); // a T4 has no bf16, and too little shared memory
    }

    // Returns the position in the sequence of the thread's i-th row.
    MEMBER int own_row(int i) const { return first + warp_top + 8 * i + (int)g; }

    // Reads one of the head's [T, SIZE] matrices, tile after tile from row `top`.
    struct Reader {
        static constexpr int ROWS_AT_ONCE = THREADS / ROW_PACKS;
        const unsigned row = threadIdx.x / ROW_PACKS, index = threadIdx.x % ROW_PACKS;
        const int64_t pitch;
        const uint16_t *next;
        int rows_left;

        MEMBER Reader(const Block &block, const Tensor &tensor, int64_t corner, int top)
            : pitch(tensor.cols),
              next((const uint16_t *)tensor.data + corner + (top + row) * pitch + index * PACK),
              rows_left(block.T - top - (int)row) {}

        // Starts the copy. Rows past the sequence are zeros.
        template <int ROWS> MEMBER void fetch(Rows<ROWS> &tile) {
            static_assert(ROWS % ROWS_AT_ONCE == 0 && ROWS_AT_ONCE % 8 == 0);
            UNROLLED for (int i = 0; i < ROWS; i += ROWS_AT_ONCE, next += ROWS_AT_ONCE * pitch) {
                copy_async<16>(tile.pack(i, 0, row, index), next, i < rows_left);
            }
            rows_left -= ROWS;
        }

        // Goes back by `rows`, and on to the neighbouring head.
        MEMBER void next_head(int rows) {
            next += SIZE - rows * pitch;
            rows_left += rows;
        }
    };

    // An Operand gives the warp's rows of one of the block's own matrices, as left operands of mma.
    template <bool KEPT> struct Operand {
        const Block &block;
        Own &tile;
        uint32_t kept[STRIPS][SIZE / 16][4];

        MEMBER Operand(const Block &owner, Own &arrived) : block(owner), tile(arrived) {
            if constexpr (KEPT) EACH(m, STRIPS) EACH(k, SIZE / 16) load(kept[m][k], m, k);
        }

        MEMBER void load(uint32_t (&a)[4], int m, int k) const {
            load_tiles<false>(a, tile.pack(block.warp_top + 16 * m, 2 * k, block.lane % 16, block.lane / 16));
        }

        // scores = own rows . (STEP rows from `top`)^T
        MEMBER void dot_products(Scores &scores, Streamed &rows, int top) const {
            const unsigned row = block.lane / 16 * 8 + block.lane % 8, half = block.lane / 8 % 2;
            EACH_FRAGMENT(m, n, r, STEP) scores[m][n][r] = 0;
            EACH(k, SIZE / 16) {
                uint32_t a[STRIPS][4], b[4];
                EACH(m, STRIPS) {
                    if constexpr (KEPT)
                        EACH(r, 4) a[m][r] = kept[m][k][r];
                    else
                        load(a[m], m, k);
                }
                EACH(n, STEP / 16) {
                    load_tiles<false>(b, rows.pack(top + 16 * n, 2 * k, row, half));
                    EACH(m, STRIPS) EACH(h, 2) mma<F>(scores[m][2 * n + h], a[m], b[2 * h], b[2 * h + 1]);
                }
            }
        }
    };
    using FirstOperand = Operand<(Sizes::KEPT > 0)>;
    using SecondOperand = Operand<(Sizes::KEPT > 1)>;

    // sums += (weights rounded to F) . (STEP rows from `top`)
    // Two neighbouring accumulators already have the layout of one left operand.
    MEMBER void accumulate(Sums &sums, const Scores &weights, Streamed &rows, int top) const {
        EACH(k, STEP / 16) {
            uint32_t a[STRIPS][4], b[4];
            EACH(m, STRIPS) EACH(r, 4) {
                const float(&four)[4] = weights[m][2 * k + r / 2];
                a[m][r] = encode_pair(F, four[r % 2 * 2], four[r % 2 * 2 + 1]);
            }
            EACH(n, SIZE / 16) {
                load_tiles<true>(b, rows.pack(top + 16 * k, 2 * n, lane % 16, lane / 16));
                EACH(m, STRIPS) EACH(h, 2) mma<F>(sums[m][2 * n + h], a[m], b[2 * h], b[2 * h + 1]);
            }
        }
    }

    // Takes the block through the rows that it meets, whose first tile has arrived in stage 0. While a tile
    // is computed the next one is fetched into the other stage, so a tile costs one barrier.
    // `step(stage, top, at, masked)` gets STEP rows from row `at` of the tile that starts at row `top`.
    // It is compiled twice, since only the diagonal needs a mask. What is wholly masked is skipped.
    // A block that owns keys goes through the queries of each head of its group, with no pause between them.
    // It calls `next_head(rows_fetched)` before it fetches the first tile of another head.
    template <typename Fetch, typename Step, typename NextHead = std::nullptr_t>
    MEMBER void stream(Fetch fetch, Step step, NextHead next_head = {}) const {
        const int low = first + warp_top, high = low + WARP_ROWS; // the warp's rows
        const int end = OWNS_KEYS || T < first + OWN_ROWS ? T : first + OWN_ROWS;
        for (int top = OWNS_KEYS ? first : 0, stage = 0, heads_left = group;; stage ^= 1) {
            const bool ends_head = top + STREAMED >= end;
            const bool last = ends_head && (!OWNS_KEYS || --heads_left == 0);
            if constexpr (OWNS_KEYS)
                if (ends_head) next_head(top + STREAMED - first);
            if (!last) fetch(stage ^ 1);
            if (!COUNTED && (OWNS_KEYS ? top >= high : top + STREAMED <= low)) {
                EACH(i, STREAMED / STEP) step(stage, top, i * STEP, std::false_type());
            } else if (low < T) {
                const int from = OWNS_KEYS && low > top ? (low - top) / STEP * STEP : 0;
                const int to = (OWNS_KEYS || end < high ? end : high) - top;
                ROLLED for (int at = from; at < to && at < STREAMED; at += STEP) {
                    step(stage, top, at, std::true_type());
                }
            }
            if (last) return;
            top = OWNS_KEYS && ends_head ? first : top + STREAMED;
            wait_for_copies();
            __syncthreads(); // the next tile has arrived, and this one has been read
        }
    }

    // Replaces the scores whose key comes after their query. The step starts at row `top` of the sequence.
    MEMBER void mask(Scores &scores, int top, float with) const {
        const int lead = own_row(0) - top - 2 * (int)t;
        EACH_FRAGMENT(m, n, r, STEP) {
            const int offset = 8 * n + r % 2 - 8 * (2 * m + r / 2);
            if (OWNS_KEYS ? offset < lead : offset > lead) scores[m][n][r] = with;
        }
    }

    static MEMBER Counter counter_for(Cast cast) { return Counter({F, COUNTED ? cast.counts : nullptr}); }

    // The loop stays rolled, or it would be most of a kernel's code.
    // Registers cannot be indexed, so each turn picks its values with selects.
    template <int N> MEMBER void count(Counter &counter, const float (&c)[STRIPS][N][4]) const {
        ROLLED for (int turn = 0; counter.counts && turn < N; turn++) {
            EACH(m, STRIPS) EACH(r, 4) {
                float value = 0;
                EACH(n, N) value = n == turn ? c[m][n][r] : value;
                counter.add(own_row(2 * m + r / 2) < T ? value : 0);
            }
        }
    }

    // Writes the block's own rows through the warp's part of `spare`, so that each store is 128 bits.
    MEMBER void store(const Tensor &tensor, int64_t corner, const Sums &sums, Own &spare) const {
        Counter counter = counter_for(tensor.cast);
        count(counter, sums);
        counter.flush<THREADS>();

        __syncwarp(); // only a fence: all lanes have read what `spare` held
        EACH(i, THREAD_ROWS) EACH(n, ROW_PACKS) {
            ((uint32_t *)spare.pack(warp_top + 8 * i, n, g, 0))[t] =
                encode_pair(F, sums[i / 2][n][i % 2 * 2], sums[i / 2][n][i % 2 * 2 + 1]);
        }
        __syncwarp();
        constexpr int ROWS_AT_ONCE = WARP / ROW_PACKS;
        const unsigned row = lane / ROW_PACKS, index = lane % ROW_PACKS;
        const int mine = first + warp_top + (int)row;
        uint16_t *to = (uint16_t *)tensor.data + corner + mine * tensor.cols + index * PACK;
        UNROLLED for (int i = 0; i < WARP_ROWS; i += ROWS_AT_ONCE, to += ROWS_AT_ONCE * tensor.cols) {
            const uint4 codes = *spare.pack(warp_top + i / 8 * 8, 0, i % 8 + row, index);
            if (i < T - mine) *(uint4 *)to = codes;
        }
    }
};

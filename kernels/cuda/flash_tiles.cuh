// The tiles of attention on tensor cores, for 16-bit format F and head size SIZE.
//
// Each of the block's four warps owns 16 rows. In an accumulator c[n][r] of a warp, with g = lane / 4 and
// t = lane % 4, the element is at row g + 8 (r / 2) and column 8 n + 2 t + r % 2.
#pragma once

#include "kernels/cuda/attention.cuh"

enum { FLASH_THREADS = 4 * WARP, WARP_ROWS = 16 };

DEVICE int fragment_row(int r) { return warp() * WARP_ROWS + lane() / 4 + 8 * (r / 2); } // in the block
DEVICE int fragment_col(int n, int r) { return 8 * n + 2 * (lane() % 4) + r % 2; }
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
#define EACH_FRAGMENT(n, r, count) EACH(n, count) EACH(r, 4)

template <Format F, int SIZE> struct Flash {
    static constexpr int STREAMED = SIZE <= 64 ? 64 : 32; // rows of a tile: what the registers allow
    static constexpr int PITCH = SIZE + 8;                // puts eight rows in different banks

    template <int ROWS> struct alignas(16) Rows { uint16_t at[ROWS][PITCH]; };
    using Own = Rows<OWN_ROWS>;
    using Streamed = Rows<STREAMED>;
    using Scores = float[STREAMED / 8][4];
    using Sums = float[SIZE / 8][4];

    // Starts to copy rows of the head whose corner is element `corner`. Rows past the sequence are zeros.
    template <int ROWS>
    static MEMBER void fetch(Rows<ROWS> &tile, const Tensor &from, int64_t corner, int top, int T) {
        constexpr int ROW_PACKS = SIZE / PACK, STEP = FLASH_THREADS / ROW_PACKS;
        const int r = (int)threadIdx.x / ROW_PACKS, c = (int)threadIdx.x % ROW_PACKS * PACK;
        const uint16_t *head = (const uint16_t *)from.data + corner + c;
        UNROLLED for (int i = 0; i < ROWS; i += STEP) {
            const bool valid = top + r + i < T;
            copy_async<16>(&tile.at[r + i][c], head + (valid ? top + r + i : 0) * from.cols, valid);
        }
    }

    // scores = the warp's own rows . tile^T
    static MEMBER void dot_products(Scores &scores, const Own &own, const Streamed &tile) {
        EACH_FRAGMENT(n, r, STREAMED / 8) scores[n][r] = 0;
        UNROLLED for (int k = 0; k < SIZE; k += 16) {
            uint32_t a[4], b[4];
            load_tiles<false>(a, &own.at[warp() * WARP_ROWS + lane() % 16][k + lane() / 16 * 8]);
            UNROLLED for (int n = 0; n < STREAMED; n += 16) {
                load_tiles<false>(b, &tile.at[n + lane() / 16 * 8 + lane() % 8][k + lane() / 8 % 2 * 8]);
                mma<F>(scores[n / 8], a, b[0], b[1]);
                mma<F>(scores[n / 8 + 1], a, b[2], b[3]);
            }
        }
    }

    // sums += weights, rounded to F . tile. Two neighbouring accumulators are one left operand as they lie.
    static MEMBER void accumulate(Sums &sums, const Scores &weights, const Streamed &tile) {
        UNROLLED for (int k = 0; k < STREAMED; k += 16) {
            uint32_t a[4], b[4];
            UNROLLED for (int i = 0; i < 4; i++) {
                a[i] =
                    encode_pair(F, weights[k / 8 + i / 2][i % 2 * 2], weights[k / 8 + i / 2][i % 2 * 2 + 1]);
            }
            UNROLLED for (int n = 0; n < SIZE; n += 16) {
                load_tiles<true>(b, &tile.at[k + lane() % 16][n + lane() / 16 * 8]);
                mma<F>(sums[n / 8], a, b[0], b[1]);
                mma<F>(sums[n / 8 + 1], a, b[2], b[3]);
            }
        }
    }

    // Writes the own rows by way of the warp's part of `spare`, which makes the stores 128 bits wide.
    static MEMBER void store(const Tensor &to, int64_t corner, const Place &place, Sums &sums, float factor,
                             Own &spare) {
        EACH_FRAGMENT(n, r, SIZE / 8) sums[n][r] *= factor;
        Counter counter({F, to.cast.counts});
        if (counter.counts) EACH_FRAGMENT(n, r, SIZE / 8)
        counter.add(place.first + fragment_row(r) < place.T ? sums[n][r] : 0);
        counter.flush<FLASH_THREADS>();

        __syncwarp(); // only a fence: all lanes have read what `spare` held
        EACH_FRAGMENT(n, r, SIZE / 8) {
            if (r % 2 == 0)
                *(uint32_t *)&spare.at[fragment_row(r)][fragment_col(n, r)] =
                    encode_pair(F, sums[n][r], sums[n][r + 1]);
        }
        __syncwarp();
        UNROLLED for (int i = 0; i < WARP_ROWS * SIZE; i += WARP * PACK) {
            const int r = warp() * WARP_ROWS + (i + lane() * PACK) / SIZE, c = lane() * PACK % SIZE;
            if (place.first + r < place.T)
                *(uint4 *)((uint16_t *)to.data + corner + (place.first + r) * to.cols + c) =
                    *(uint4 *)&spare.at[r][c];
        }
    }
};

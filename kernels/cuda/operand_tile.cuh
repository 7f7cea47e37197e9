// A thread block holds a 128 x 128 tile of a tensor in its registers. Any scaling block fits in one tile.
//
// The tile is seen as lines: at first its rows, and after a transposition its columns. In each of the four
// quadrants a thread holds one run of 16 values along a line, and four neighbouring threads hold that line.
#pragma once

#include "kernels/cuda/pack.cuh"

enum { TILE = 128, QUADRANT = TILE / 2, RUN = 2 * PACK, RUNS_ACROSS = QUADRANT / RUN };
static_assert(QUADRANT * RUNS_ACROSS == BLOCK, "a thread has one run of each quadrant");

#define EACH_IN_RUN(i) EACH(i, RUN)
#define EACH_HALF(h) EACH(h, 2)

struct Run {
    float v[RUN];

    MEMBER Pack pack(int half) const {
        Pack p;
        EACH_IN_PACK(i) p.v[i] = v[half * PACK + i];
        return p;
    }
    MEMBER void set_pack(int half, const Pack &p) { EACH_IN_PACK(i) v[half * PACK + i] = p.v[i]; }
};

struct Tile {
    Run runs[2][2]; // [which half of the lines][which half along a line]
    int64_t first_line, first_k;

    // These return where this thread's runs begin.
    static MEMBER int own_line(int half) { return half * QUADRANT + (int)(threadIdx.x / RUNS_ACROSS); }
    static MEMBER int own_k(int half) { return half * QUADRANT + (int)(threadIdx.x % RUNS_ACROSS) * RUN; }
    MEMBER int64_t line(int half) const { return first_line + own_line(half); }
    MEMBER int64_t k(int half) const { return first_k + own_k(half); }

    // Tiles are numbered along the rows. What lies outside the tensor is 0.
    MEMBER Tile(const Tensor &t, unsigned index) {
        const unsigned across = (unsigned)ceil_div(t.cols, TILE);
        first_line = (int64_t)(index / across) * TILE, first_k = (int64_t)(index % across) * TILE;
        if (t.cols % PACK != 0 || !is_aligned(t.data, 16))
            load_any(t);
        else if (t.cast.format == FORMAT_BF16)
            load_whole_packs(t, FORMAT_BF16);
        else if (t.cast.format == FORMAT_FP16)
            load_whole_packs(t, FORMAT_FP16);
        else
            load_whole_packs(t, FORMAT_FP32);
    }

    // The tile's lines must be the tensor's rows, so a transposed tile must be transposed back first.
    MEMBER void store(const Tensor &t) const {
        EACH_HALF(a) EACH_HALF(b) EACH_HALF(h) {
            const int64_t col = k(b) + h * PACK;
            if (line(a) < t.rows && col < t.cols)
                store_pack(t.data, t.cast.format, line(a) * t.cols + col, pack_length(col, t.cols),
                           runs[a][b].pack(h));
        }
    }

    // The tile moves two quadrants at a time: those on the diagonal, and then the others,
    // which change places. Shared memory interleaves the runs of a line along both axes, so
    // that no two lanes meet in a bank.
    MEMBER void transpose() {
        __shared__ float quadrants[2][QUADRANT][QUADRANT + 1];
        const int mine = own_line(0) % RUN * RUNS_ACROSS + own_line(0) / RUN, run = own_k(0) / RUN;
        EACH_HALF(off_diagonal) {
            __syncthreads(); // the previous quadrants have been read
            EACH_HALF(a)
            EACH_IN_RUN(i) quadrants[a][mine][i * RUNS_ACROSS + run] = runs[a][a ^ off_diagonal].v[i];
            __syncthreads();
            EACH_HALF(a)
            EACH_IN_RUN(i) runs[a ^ off_diagonal][a].v[i] = quadrants[a][i * RUNS_ACROSS + run][mine];
        }
        const int64_t first = first_line;
        first_line = first_k, first_k = first;
    }

  private:
    MEMBER void load_any(const Tensor &t) {
        EACH_HALF(a) EACH_HALF(b) EACH_HALF(h) {
            const int64_t col = k(b) + h * PACK;
            runs[a][b].set_pack(
                h, load_pack(t, line(a) * t.cols + col, line(a) < t.rows ? pack_length(col, t.cols) : 0));
        }
    }

    // The format is a constant and only the loads are conditional, so all loads are in flight at once.
    MEMBER void load_whole_packs(const Tensor &t, Format format) {
        const int rows = (int)min_i64(TILE, t.rows - first_line), cols = (int)min_i64(TILE, t.cols - first_k);
        EACH_HALF(a) EACH_HALF(b) EACH_HALF(h) {
            const int col = own_k(b) + h * PACK;
            const bool inside = own_line(a) < rows && col < cols;
            const char *from =
                (const char *)t.data + (line(a) * t.cols + first_k + col) * stored_bytes(format);
            runs[a][b].set_pack(h, is_16_bit(format)
                                       ? decode_pack(format, inside ? *(const uint4 *)from : uint4{})
                                   : inside ? load_whole_pack(from, format)
                                            : Pack{});
        }
    }
};

NUMERIC int64_t tile_count(const Tensor &t) { return ceil_div(t.rows, TILE) * ceil_div(t.cols, TILE); }

// This file cuts a matmul into tasks for a micro-kernel. Each task is a block of the output, with all of K.
//
// A tall product (activations times a weight) packs B once, for all tasks, and streams A through one strip at
// a time. A deep one (a weight gradient, which sums over all rows of the batch) has few, large tasks, and
// each packs the slices of A and B that it needs.
#include <assert.h>

#include "kernels/cpu/block_codes.h"
#include "kernels/cpu/vector/epilogue.h"
#include "kernels/cpu/vector/micro_kernel.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/packed.h"
#include "kernels/cpu/vector/rows.h"

// These sizes suit a second-level cache of 512 KB, half of it for the block of B that every strip reads.
enum {
    TALL_B_FLOATS = 1 << 16,
    TALL_KC = 256,
    TALL_MC = 96, // the rows over which a block of B pays for its trip from memory
    DEEP_MC = GEMM_MC,
    DEEP_NC = 256,
    DEEP_KC = 96,
    PACK_COLS = 64,
};

typedef struct {
    const Cpu *cpu;
    const Matmul *matmul;
    MicroKernel kernel;
    int64_t M, K;
    int64_t first_col, end_col; // the columns of this round
    int64_t mc, nc, kc;         // a task's rows and columns, and the depth of a slice
    int64_t row_blocks;
    bool shared_b;
} MatmulJob;

// Returns a multiple of `unit` that cuts `total` into equal pieces of at most about `limit`.
static int64_t even_piece(int64_t total, int64_t limit, int64_t unit) {
    return round_up(ceil_div(total, ceil_div(total, limit / unit * unit)), unit);
}

// Shared panels are [slice][panel][k][NR].
static float *shared_panels(const MatmulJob *job, int64_t k, int64_t col) {
    const int64_t slice_floats =
        ceil_div(job->end_col - job->first_col, NR) * job->kernel.panel_size(job->kc);
    return job->cpu->shared + k / job->kc * slice_floats +
           (col - job->first_col) / NR * job->kernel.panel_size(min_i64(job->kc, job->K - k));
}

static void pack_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const MatmulJob *job = argument;
    const int64_t slices = ceil_div(job->K, job->kc);
    const int64_t k = task % slices * job->kc, col = job->first_col + task / slices * PACK_COLS;
    job->kernel.pack(&job->kernel, shared_panels(job, k, col), k, col, min_i64(job->kc, job->K - k),
                     min_i64(PACK_COLS, job->end_col - col));
}

// Asks for the part of an operand with these indices along the summed axis and along the other one.
static void prefetch_operand(Prefetcher *p, const Operand *o, int64_t k, int64_t depth, int64_t at,
                             int64_t count) {
    const Tensor stored = codes_of(&o->tensor);
    if (o->axis == SUM_OVER_ROWS)
        prefetcher_add(p, &stored, k, at, depth, count);
    else
        prefetcher_add(p, &stored, at, k, count, depth);
}

// Returns `rows` x `depth` of A as fp32.
// With SUM_OVER_ROWS even fp32 is copied, because its own stride would crowd a strip into a few cache sets.
static GemmA read_a(const Operand *a, float *scratch, int64_t row, int64_t rows, int64_t k, int64_t depth) {
    if (a->axis == SUM_OVER_COLS) {
        const Block block = operand_to_read(a, row, k, (Block){scratch, rows, depth, GEMM_KC + GEMM_PAD});
        return (GemmA){block.data, block.stride, 1};
    }
    const Block block = {scratch, depth, rows, (round_up(rows, GEMM_PAD) / GEMM_PAD | 1) * GEMM_PAD};
    widen_operand(block, a, k, row);
    return (GemmA){block.data, 1, block.stride};
}

static void pack_fp32(const MicroKernel *kernel, float *panels, int64_t k, int64_t col, int64_t depth,
                      int64_t cols) {
    const Matmul *m = kernel->matmul;
    if (m->packed.words)
        unpack_panels(panels, &m->packed, k, col, depth, cols);
    else
        pack_panels(panels, &m->b, k, col, depth, cols);
}

static void multiply_in_fp32(const MicroKernel *kernel, const Strip *s) {
    (void)kernel;
    gemm(s->sums, s->a, s->b, s->depth, s->continues, s->prefetcher);
}

// This does the same, but rounds the running sums to the accumulator's format on the way.
static void multiply_in_low_precision(const MicroKernel *kernel, const Strip *strip) {
    const int64_t total = operand_depth(&kernel->matmul->a);
    Caster caster = caster_begin((Cast){kernel->matmul->accumulator, NULL});
    for (Strip s = *strip; s.depth > 0; s.continues = true) {
        const int64_t step = min_i64(s.depth, ACCUMULATOR_STEP - s.k % ACCUMULATOR_STEP);
        gemm(s.sums, s.a, s.b, step, s.continues, NULL);
        s.k += step;
        s.depth -= step;
        s.a.data += step * s.a.k_step;
        s.b.data += step * s.b.k_step;
        if (s.k % ACCUMULATOR_STEP != 0 && s.k < total) continue;
        const Block rounded = caster_round(&caster, s.sums, s.spare);
        for (int64_t r = 0; r < s.sums.rows; r++)
            row_copy(block_row(s.sums, r), block_row(rounded, r), s.sums.cols);
    }
}

static MicroKernel kernel_for(const Matmul *m) {
    const TensorCore core = matmul_rule(m);
    if (core.products) return tensor_core_kernel(m, core);
    return (MicroKernel){.matmul = m,
                         .depth_unit =
                             m->a.tensor.blocks.size || m->b.tensor.blocks.size ? SMALLEST_BLOCK : 4,
                         .width_cost = 1,
                         .panel_size = panel_floats,
                         .pack = pack_fp32,
                         .multiply = m->accumulator ? multiply_in_low_precision : multiply_in_fp32};
}

static void load_start(Block strip, const Tensor *start, int64_t row, int64_t col) {
    for (int64_t r = 0; r < strip.rows; r++)
        memset(block_row(strip, r), 0, (size_t)round_up(strip.cols, NR) * sizeof(float));
    widen(strip, start, row, col);
}

static void matmul_task(const void *argument, int64_t task, int thread) {
    const MatmulJob *job = argument;
    const Matmul *m = job->matmul;
    const int64_t row = task % job->row_blocks * job->mc, rows = min_i64(job->mc, job->M - row);
    const int64_t col = job->first_col + task / job->row_blocks * job->nc,
                  cols = min_i64(job->nc, job->end_col - col);
    const int64_t stride = job->nc + GEMM_PAD, panels = ceil_div(cols, NR);
    const bool one_slice = job->K <= job->kc, a_by_strips = m->a.axis == SUM_OVER_COLS;

    float *sums = thread_scratch(job->cpu, thread);
    float *a_scratch = sums + job->mc * stride;
    float *b_scratch =
        a_scratch + (a_by_strips ? MR * (GEMM_KC + GEMM_PAD) : job->kc * (job->mc + 2 * GEMM_PAD));
    float *epilogue_scratch = b_scratch + (job->shared_b ? 0 : panels * job->kernel.panel_size(job->kc));
    assert(epilogue_scratch + (MR + 1) * stride <= sums + GEMM_THREAD_FLOATS);
    EpilogueTask epilogue = epilogue_begin(m, col, (Block){epilogue_scratch, MR + 1, cols, stride});

    for (int64_t k = 0; k < job->K; k += job->kc) {
        const int64_t depth = min_i64(job->kc, job->K - k), next_depth = min_i64(job->kc, job->K - k - depth);
        const GemmB b = {job->shared_b ? shared_panels(job, k, col) : b_scratch, NR,
                         job->kernel.panel_size(depth)};
        if (!job->shared_b) job->kernel.pack(&job->kernel, b_scratch, k, col, depth, cols);
        GemmA slice = {0};
        if (!a_by_strips) slice = read_a(&m->a, a_scratch, row, rows, k, depth);

        Prefetcher next_slice = {0};
        if (!a_by_strips) prefetch_operand(&next_slice, &m->a, k + depth, next_depth, row, rows);
        if (!job->shared_b && !m->packed.words)
            prefetch_operand(&next_slice, &m->b, k + depth, next_depth, col, cols);
        prefetcher_pace(&next_slice, panels * ceil_div(rows, MR));

        for (int64_t r = 0, height; r < rows; r += height) {
            height = strip_rows(rows - r);
            const Block strip = {sums + (one_slice ? 0 : r * stride), height, cols, stride};
            Prefetcher next_strip = {0};
            if (a_by_strips)
                prefetch_operand(&next_strip, &m->a, k, depth, row + r + height,
                                 min_i64(MR, rows - r - height));
            if (next_depth == 0) {
                if (m->aux.data && m->aux.data != m->out.data)
                    prefetcher_add(&next_strip, &m->aux, row + r, col, height, cols);
                prefetcher_add(&next_strip, &m->out, row + r, col, height, cols);
            }
            prefetcher_pace(&next_strip, panels);

            const GemmA a = a_by_strips ? read_a(&m->a, a_scratch, row + r, height, k, depth)
                                        : (GemmA){slice.data + r, 1, slice.k_step};
            if (k == 0 && m->start.data) load_start(strip, &m->start, row + r, col);
            job->kernel.multiply(&job->kernel,
                                 &(Strip){.sums = strip,
                                          .a = a,
                                          .b = b,
                                          .row = row + r,
                                          .k = k,
                                          .depth = depth,
                                          .continues = k > 0 || m->start.data,
                                          .prefetcher = next_strip.count ? &next_strip : &next_slice,
                                          .spare = epilogue.spare});
            if (next_depth == 0) epilogue_apply(&epilogue, row + r, strip);
        }
    }
    epilogue_finish(&epilogue);
}

static void run_blocks(MatmulJob *job) {
    job->row_blocks = ceil_div(job->M, job->mc);
    pool_run(job->cpu->pool, matmul_task, job,
             job->row_blocks * ceil_div(job->end_col - job->first_col, job->nc));
}

static void run_tall(MatmulJob *job, int64_t N) {
    const int64_t threads = job->cpu->base.threads;
    job->shared_b = true;
    const bool one_block = job->K * N <= TALL_B_FLOATS; // B stays cached, so tasks may as well be small
    job->kc = even_piece(job->K, one_block ? GEMM_KC : TALL_KC, job->kernel.depth_unit);
    job->nc = even_piece(N, min_i64(GEMM_NC, TALL_B_FLOATS / job->kc), NR);
    job->mc =
        even_piece(job->M, max_i64(MR, min_i64(one_block ? TALL_MC / 2 : TALL_MC, job->M / threads)), MR);
    const int64_t round =
        job->cpu->shared_floats / (ceil_div(job->K, job->kc) * job->kernel.panel_size(job->kc)) * NR;
    for (job->first_col = 0; job->first_col < N; job->first_col += round) {
        job->end_col = min_i64(N, job->first_col + round);
        const int64_t packs = ceil_div(job->K, job->kc) * ceil_div(job->end_col - job->first_col, PACK_COLS);
        pool_run(job->cpu->pool, pack_task, job, packs);
        run_blocks(job);
    }
}

// A block's packing costs its perimeter, so blocks are as large and square as
// they can be with no idle thread.
static void run_deep(MatmulJob *job, int64_t N) {
    const int64_t threads = job->cpu->base.threads;
    int64_t down = ceil_div(job->M, DEEP_MC), across = ceil_div(N, DEEP_NC / job->kernel.width_cost);
    while (down * across % threads != 0 && down * across < 4 * threads &&
           max_i64(job->M / down, N / across) >= 2 * NR) {
        if (job->M / down >= N / across)
            down++;
        else
            across++;
    }
    job->mc = ceil_div(job->M, down);
    job->nc = round_up(ceil_div(N, across), NR);
    job->kc = even_piece(job->K, max_i64(DEEP_KC, job->kernel.depth_unit), job->kernel.depth_unit);
    job->end_col = N;
    run_blocks(job);
}

void cpu_matmul(Backend *backend, const Matmul *matmul) {
    MatmulJob job = {.cpu = as_cpu(backend),
                     .matmul = matmul,
                     .kernel = kernel_for(matmul),
                     .M = matmul->out.rows,
                     .K = operand_depth(&matmul->a)};
    const bool panel_fits =
        2 * job.kernel.panel_size(round_up(job.K, job.kernel.depth_unit)) <= job.cpu->shared_floats;
    const bool is_plain = job.kernel.multiply == multiply_in_fp32 && !matmul->start.data;
    if (matmul->packed.words && (job.M == 1 || matmul->packed.integer_inputs))
        cpu_packed_matmul(job.cpu, matmul);
    else if (matmul->a.axis == SUM_OVER_COLS && panel_fits && job.M == 1 && is_plain)
        cpu_matvec(job.cpu, matmul);
    else if (matmul->a.axis == SUM_OVER_COLS && panel_fits)
        run_tall(&job, matmul->out.cols);
    else
        run_deep(&job, matmul->out.cols);
    cpu_byproducts(backend, &matmul->also, &matmul->out);
    if (matmul->norm) cpu_layernorm_forward(backend, matmul->norm);
}

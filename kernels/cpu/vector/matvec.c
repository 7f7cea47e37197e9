// This is the matmul of one row, as in sampling. Each weight is used once, so it is read in place and never
// copied into panels. Memory bandwidth limits the speed.
#include "kernels/cpu/vector/epilogue.h"
#include "kernels/cpu/vector/gemm.h"
#include "kernels/cpu/vector/operand.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

// MOST_COLS and FEWEST_WEIGHTS bound the size of one task.
enum { STREAMS = 8, MOST_COLS = 4096, FEWEST_WEIGHTS = 1 << 15 };

typedef struct {
    const Cpu *cpu;
    const Matmul *matmul;
    const float *a; // [K]
    int64_t K, cols_per_task;
} MatvecJob;

// Loads some weights, and asks for those that will be needed in their place after these STREAMS rows.
// The rows are too short for the processor's own prefetcher to get ahead.
INLINE vfloat next_weights(const Format f, const LaneScales scales, OperandView b, int64_t row, int64_t col,
                           const int64_t n) {
    if (col * format_bytes(f) % CACHE_LINE == 0)
        __builtin_prefetch((const void *)((uintptr_t)operand_at(f, b, row, col) +
                                          (uintptr_t)(STREAMS * b.cols * format_bytes(f))));
    return vload_operand(f, scales, b, row, col, n);
}

// Adds a[k] times row k of `b` to `sums`, for `count` rows in order.
INLINE void add_rows(const Format f, const LaneScales scales, OperandView b, Block sums, const float *a,
                     int64_t k, int64_t col, const int count) {
    vfloat factors[STREAMS];
    UNROLLED for (int i = 0; i < count; i++) factors[i] = vsplat(a[k + i]);
    EACH_VECTOR(c, n, sums.cols, {
        vfloat sum = vload(sums.data + c);
        UNROLLED for (int i = 0; i < count; i++) sum =
            vfma(factors[i], next_weights(f, scales, b, k + i, col + c, n), sum);
        vstore(sums.data + c, sum);
    });
}

// Sets sums[i] to the dot product of `a` and row `first + i` of `b`, for `count` rows.
INLINE void dot_rows(const Format f, const LaneScales scales, OperandView b, float *sums, const float *a,
                     int64_t first, const int count) {
    vfloat dots[STREAMS] = {0};
    EACH_VECTOR(c, n, b.cols, {
        const vfloat x = vload_first(a + c, n);
        UNROLLED for (int i = 0; i < count; i++) dots[i] =
            vfma(x, next_weights(f, scales, b, first + i, c, n), dots[i]);
    });
    UNROLLED for (int i = 0; i < count; i++) sums[i] = vsum(dots[i]);
}

INLINE void multiply(const Format f, const LaneScales scales, OperandView b, const MatvecJob *job, Block sums,
                     int64_t col) {
    int64_t i = 0;
    if (scales == NO_SCALES ? job->matmul->b.axis == SUM_OVER_ROWS : scales == SCALE_PER_LANE) {
        for (; i + STREAMS <= job->K; i += STREAMS) add_rows(f, scales, b, sums, job->a, i, col, STREAMS);
        for (; i < job->K; i++) add_rows(f, scales, b, sums, job->a, i, col, 1);
    } else {
        for (; i + STREAMS <= sums.cols; i += STREAMS)
            dot_rows(f, scales, b, sums.data + i, job->a, col + i, STREAMS);
        for (; i < sums.cols; i++) dot_rows(f, scales, b, sums.data + i, job->a, col + i, 1);
    }
}

static void matvec_task(const void *argument, int64_t task, int thread) {
    const MatvecJob *job = argument;
    const Matmul *m = job->matmul;
    const int64_t col = task * job->cols_per_task, stride = job->cols_per_task;
    const Block sums = {thread_scratch(job->cpu, thread), 1, min_i64(stride, m->out.cols - col), stride};
    memset(sums.data, 0, (size_t)stride * sizeof(float));
    WITH_OPERAND(&m->b, multiply, job, sums, col);
    EpilogueTask epilogue = epilogue_begin(m, col, (Block){sums.data + stride, MR + 1, sums.cols, stride});
    epilogue_apply(&epilogue, 0, sums);
    epilogue_finish(&epilogue);
}

void cpu_matvec(const Cpu *cpu, const Matmul *m) {
    const int64_t K = m->a.tensor.cols, N = m->out.cols;
    const int64_t tasks = round_up(ceil_div(N, MOST_COLS), cpu->base.threads);
    const int64_t cols = min_i64(MOST_COLS, max_i64(ceil_div(N, tasks), FEWEST_WEIGHTS / K));
    const Block a = operand_to_read(&m->a, 0, 0, (Block){cpu->shared, 1, K, K});
    const MatvecJob job = {cpu, m, a.data, K, round_up(cols, NR)};
    pool_run(cpu->pool, matvec_task, &job, ceil_div(N, job.cols_per_task));
}

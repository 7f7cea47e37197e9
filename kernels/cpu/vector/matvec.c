// This is the matmul of one row, as in sampling. Each weight is used once, so it is read in place and never
// copied into panels. Memory bandwidth limits the speed.
#include "kernels/cpu/vector/convert.h"
#include "kernels/cpu/vector/epilogue.h"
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

// Adds a[i] times row i of `b` to `sums`, for `count` rows in order.
INLINE void add_rows(const Format f, float *sums, const float *a, const char *b, int64_t stride, int64_t cols,
                     const int count) {
    vfloat factors[STREAMS];
    UNROLLED for (int i = 0; i < count; i++) factors[i] = vsplat(a[i]);
    EACH_VECTOR(c, n, cols, {
        vfloat sum = vload(sums + c);
        UNROLLED for (int i = 0; i < count; i++) sum =
            vfma(factors[i], vload_as(f, b + (i * stride + c) * format_bytes(f), n), sum);
        vstore(sums + c, sum);
    });
}

// Sets sums[i] to the dot product of `a` and row i of `b`, for `count` rows.
INLINE void dot_rows(const Format f, float *sums, const float *a, const char *b, int64_t K, const int count) {
    vfloat dots[STREAMS] = {0};
    EACH_VECTOR(c, n, K, {
        const vfloat x = vload_first(a + c, n);
        UNROLLED for (int i = 0; i < count; i++) dots[i] =
            vfma(x, vload_as(f, b + (i * K + c) * format_bytes(f), n), dots[i]);
    });
    UNROLLED for (int i = 0; i < count; i++) sums[i] = vsum(dots[i]);
}

INLINE void multiply(const Format f, const MatvecJob *job, Block sums, int64_t col) {
    const Tensor *b = &job->matmul->b.tensor;
    int64_t i = 0;
    if (job->matmul->b.axis == SUM_OVER_ROWS) {
        for (; i + STREAMS <= job->K; i += STREAMS)
            add_rows(f, sums.data, job->a + i, tensor_at(b, i, col), b->cols, sums.cols, STREAMS);
        for (; i < job->K; i++)
            add_rows(f, sums.data, job->a + i, tensor_at(b, i, col), b->cols, sums.cols, 1);
    } else {
        for (; i + STREAMS <= sums.cols; i += STREAMS)
            dot_rows(f, sums.data + i, job->a, tensor_at(b, col + i, 0), job->K, STREAMS);
        for (; i < sums.cols; i++) dot_rows(f, sums.data + i, job->a, tensor_at(b, col + i, 0), job->K, 1);
    }
}

static void matvec_task(const void *argument, int64_t task, int thread) {
    const MatvecJob *job = argument;
    const Matmul *m = job->matmul;
    const int64_t col = task * job->cols_per_task, stride = job->cols_per_task;
    const Block sums = {thread_scratch(job->cpu, thread), 1, min_i64(stride, m->out.cols - col), stride};
    memset(sums.data, 0, (size_t)stride * sizeof(float));
    WITH_FORMAT(m->b.tensor.cast.format, multiply, job, sums, col)
    EpilogueTask epilogue = epilogue_begin(m, col, (Block){sums.data + stride, MR + 1, sums.cols, stride});
    epilogue_apply(&epilogue, 0, sums);
    epilogue_finish(&epilogue);
}

void cpu_matvec(const Cpu *cpu, const Matmul *m) {
    const int64_t K = m->a.tensor.cols, N = m->out.cols;
    const int64_t tasks = round_up(ceil_div(N, MOST_COLS), cpu->base.threads);
    const int64_t cols = min_i64(MOST_COLS, max_i64(ceil_div(N, tasks), FEWEST_WEIGHTS / K));
    const Block a = block_to_read(&m->a.tensor, 0, 0, (Block){cpu->shared, 1, K, K});
    const MatvecJob job = {cpu, m, a.data, K, round_up(cols, NR)};
    pool_run(cpu->pool, matvec_task, &job, ceil_div(N, job.cols_per_task));
}

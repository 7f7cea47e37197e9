// cuBLASLt is column-major, so it computes the transpose: its A is our b, its B our a, and its m our N.
#include "kernels/cuda/blas.h"

#include <cublasLt.h>
#include <inttypes.h>
#include <stdlib.h>

enum { A, B, C, D, MATRICES };

// All that the choice of an algorithm depends on. Its members have one type, so that it has no padding.
typedef struct {
    int64_t M, N, K;
    int64_t strides[MATRICES], formats[MATRICES], alignments[MATRICES];
    int64_t a_axis, b_axis, scaled, a_scales, b_scales, accumulates;
    int64_t bias_format, bias_alignment; // 0 without a bias
} Shape;

typedef struct Plan {
    struct Plan *next;
    Shape shape;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t layouts[MATRICES];
    cublasLtMatmulAlgo_t algorithm;
} Plan;

struct Blas {
    cublasLtHandle_t handle;
    Plan *plans;
};

static bool blas_check(Gpu *gpu, cublasStatus_t status, const char *what) {
    return status == CUBLAS_STATUS_SUCCESS ? gpu_healthy(gpu)
                                           : gpu_fail(gpu, what, cublasLtGetStatusString(status));
}

#define BLAS_DO(gpu, call) ((void)(gpu_healthy(gpu) && blas_check(gpu, call, #call)))
// The library insists on each attribute's exact size.
#define SET(gpu, setter, object, attribute, type, value)                                                     \
    BLAS_DO(gpu, setter(object, attribute, &(type){value}, sizeof(type)))
#define SET_OPERATION(gpu, plan, attribute, type, value)                                                     \
    SET(gpu, cublasLtMatmulDescSetAttribute, (plan)->operation, CUBLASLT_MATMUL_DESC_##attribute, type, value)

bool blas_open(Gpu *gpu) {
    gpu->blas = calloc(1, sizeof *gpu->blas);
    if (!gpu->blas) return gpu_fail(gpu, "start-up", "the host is out of memory");
    BLAS_DO(gpu, cublasLtCreate(&gpu->blas->handle));
    return gpu_healthy(gpu);
}

void blas_close(Gpu *gpu) {
    if (!gpu->blas) return;
    for (Plan *plan = gpu->blas->plans, *next; plan; plan = next) {
        next = plan->next;
        for (int i = 0; i < MATRICES; i++)
            if (plan->layouts[i]) blas_check(gpu, cublasLtMatrixLayoutDestroy(plan->layouts[i]), "clean-up");
        if (plan->operation) blas_check(gpu, cublasLtMatmulDescDestroy(plan->operation), "clean-up");
        free(plan);
    }
    if (gpu->blas->handle) blas_check(gpu, cublasLtDestroy(gpu->blas->handle), "clean-up");
    free(gpu->blas);
}

#define HAS_BLOCK_SCALES (CUBLAS_VERSION >= 120900)

ScaleMode blas_scale_mode(const Gpu *gpu, Format format, int block, bool square, bool two_level) {
    if (!HAS_BLOCK_SCALES) return SCALES_ONE;
    if (two_level)
        return gpu->capability >= 100 && format == FORMAT_E2M1 && block == 16 ? SCALES_NVFP4 : SCALES_ONE;
    if (format_bytes(format) != 1) return SCALES_ONE;
    if (gpu->capability == 90 && block == 128) return square ? SCALES_128X128 : SCALES_1X128;
    return gpu->capability >= 100 && block == 32 ? SCALES_MX : SCALES_ONE;
}

static cudaDataType_t data_type(Format format) {
    switch (format) {
    case FORMAT_FP16: return CUDA_R_16F;
    case FORMAT_BF16: return CUDA_R_16BF;
    case FORMAT_E4M3: return CUDA_R_8F_E4M3;
    case FORMAT_E5M2: return CUDA_R_8F_E5M2;
#if HAS_BLOCK_SCALES
    case FORMAT_E2M1: return CUDA_R_4F_E2M1;
#endif
    default: return CUDA_R_32F;
    }
}

// Only the pedantic type rules tensor cores out, whatever the environment says.
static cublasComputeType_t compute_type(Format operands) {
    if (operands == FORMAT_FP32) return CUBLAS_COMPUTE_32F_PEDANTIC;
    return operands == FORMAT_TF32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

// Parameters lie back to back, so theirs can be as little as 4 bytes. Past 16, more makes no kernel eligible.
static int64_t alignment_of(const void *pointer, int64_t stride_bytes) {
    const uintptr_t bits = (uintptr_t)pointer | (uintptr_t)stride_bytes | 16;
    return (int64_t)(bits & -bits);
}

static Shape shape_of(const Gemm *g) {
    Shape s = {
        .M = g->M,
        .N = g->N,
        .K = g->K,
        .strides = {g->b.stride, g->a.stride, g->out_stride, g->out_stride},
        .formats = {g->b.format, g->a.format, g->out_format, g->out_format},
        .a_axis = g->a.axis,
        .b_axis = g->b.axis,
        .scaled = (g->a.scale != NULL) + 2 * (g->b.scale != NULL),
        .a_scales = g->a.scale_mode,
        .b_scales = g->b.scale_mode,
        .accumulates = g->addend != NULL,
        .bias_format = g->bias ? g->bias_format : 0,
        .bias_alignment = g->bias ? alignment_of(g->bias, 0) : 0,
    };
    const void *pointers[MATRICES] = {g->b.data, g->a.data, g->addend ? g->addend : g->out, g->out};
    for (int i = 0; i < MATRICES; i++)
        s.alignments[i] = alignment_of(pointers[i], s.strides[i] * format_bytes((Format)s.formats[i]));
    return s;
}

// A stored row of ours is a column of the library's.
static void describe_matrix(Gpu *gpu, Plan *plan, int which, int64_t outer, int64_t inner, SummedAxis axis) {
    const int64_t rows = axis == SUM_OVER_COLS ? inner : outer, cols = axis == SUM_OVER_COLS ? outer : inner;
    BLAS_DO(gpu,
            cublasLtMatrixLayoutCreate(&plan->layouts[which], data_type((Format)plan->shape.formats[which]),
                                       (uint64_t)rows, (uint64_t)cols, plan->shape.strides[which]));
}

static void describe(Gpu *gpu, Plan *plan, const Gemm *g) {
    BLAS_DO(gpu, cublasLtMatmulDescCreate(&plan->operation, compute_type(g->a.format), CUDA_R_32F));
    SET_OPERATION(gpu, plan, TRANSA, int32_t, g->b.axis == SUM_OVER_COLS ? CUBLAS_OP_T : CUBLAS_OP_N);
    SET_OPERATION(gpu, plan, TRANSB, int32_t, g->a.axis == SUM_OVER_COLS ? CUBLAS_OP_N : CUBLAS_OP_T);
    if (g->bias) SET_OPERATION(gpu, plan, EPILOGUE, uint32_t, CUBLASLT_EPILOGUE_BIAS);
    if (g->bias && format_bytes(g->a.format) == 1)
        SET_OPERATION(gpu, plan, BIAS_DATA_TYPE, int32_t, (int32_t)data_type(g->bias_format));
#if HAS_BLOCK_SCALES
    static const int32_t MODES[] = {
        CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F,
        CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0,
        CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3};
    if (g->b.scale_mode) SET_OPERATION(gpu, plan, A_SCALE_MODE, int32_t, MODES[g->b.scale_mode]);
    if (g->a.scale_mode) SET_OPERATION(gpu, plan, B_SCALE_MODE, int32_t, MODES[g->a.scale_mode]);
#endif
    describe_matrix(gpu, plan, A, g->N, g->K, g->b.axis);
    describe_matrix(gpu, plan, B, g->M, g->K, g->a.axis);
    describe_matrix(gpu, plan, C, g->M, g->N, SUM_OVER_COLS);
    describe_matrix(gpu, plan, D, g->M, g->N, SUM_OVER_COLS);
}

static void set_pointers(Gpu *gpu, const Plan *plan, const Gemm *g) {
    typedef const void *Pointer;
    if (g->bias) SET_OPERATION(gpu, plan, BIAS_POINTER, Pointer, g->bias);
    if (g->b.scale) SET_OPERATION(gpu, plan, A_SCALE_POINTER, Pointer, g->b.scale);
    if (g->a.scale) SET_OPERATION(gpu, plan, B_SCALE_POINTER, Pointer, g->a.scale);
}

// NVIDIA's bug 6580689: algorithm 66 can be wrong when its split count does not divide k.
static bool trustworthy(Gpu *gpu, const cublasLtMatmulHeuristicResult_t *candidate, int64_t K) {
    if (candidate->state != CUBLAS_STATUS_SUCCESS) return false;
    int32_t id = 0, splits = 0;
    size_t written;
    BLAS_DO(gpu, cublasLtMatmulAlgoConfigGetAttribute(&candidate->algo, CUBLASLT_ALGO_CONFIG_ID, &id,
                                                      sizeof id, &written));
    BLAS_DO(gpu, cublasLtMatmulAlgoConfigGetAttribute(&candidate->algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
                                                      &splits, sizeof splits, &written));
    return id != 66 || splits == 0 || K % splits == 0;
}

// The heuristic's first sound choice, never the fastest by the clock: the same seed must give the same bits.
static void choose_algorithm(Gpu *gpu, Plan *plan) {
    static const cublasLtMatmulPreferenceAttributes_t ALIGNMENTS[MATRICES] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    enum { CANDIDATES = 16 };
    const Shape *s = &plan->shape;
    cublasLtMatmulPreference_t wishes = NULL;
    BLAS_DO(gpu, cublasLtMatmulPreferenceCreate(&wishes));
    SET(gpu, cublasLtMatmulPreferenceSetAttribute, wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
        BLAS_WORKSPACE_BYTES);
    // The default lets a split sum keep its parts in the output's type, where fp16 overflows.
    SET(gpu, cublasLtMatmulPreferenceSetAttribute, wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (int i = 0; i < MATRICES; i++)
        SET(gpu, cublasLtMatmulPreferenceSetAttribute, wishes, ALIGNMENTS[i], uint32_t,
            (uint32_t)s->alignments[i]);

    cublasLtMatmulHeuristicResult_t candidates[CANDIDATES];
    int count = 0, chosen = 0;
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
    if (gpu_healthy(gpu))
        status = cublasLtMatmulAlgoGetHeuristic(gpu->blas->handle, plan->operation, plan->layouts[A],
                                                plan->layouts[B], plan->layouts[C], plan->layouts[D], wishes,
                                                CANDIDATES, candidates, &count);
    if (wishes) blas_check(gpu, cublasLtMatmulPreferenceDestroy(wishes), "clean-up");
    if (status != CUBLAS_STATUS_SUCCESS) count = 0;
    while (chosen < count && !trustworthy(gpu, &candidates[chosen], s->K)) chosen++;
    if (chosen < count) {
        plan->algorithm = candidates[chosen].algo;
        return;
    }
    char cause[256];
    snprintf(cause, sizeof cause,
             "no algorithm for %" PRId64 " x %" PRId64 " x %" PRId64 " on %d-bit operands (%s); "
             "CUBLASLT_LOG_LEVEL=1 shows why",
             s->M, s->N, s->K, format_bits((Format)s->formats[A]), cublasLtGetStatusString(status));
    gpu_fail(gpu, "cublasLtMatmulAlgoGetHeuristic", cause);
}

static const Plan *plan_for(Gpu *gpu, const Gemm *g) {
    const Shape shape = shape_of(g);
    for (const Plan *plan = gpu->blas->plans; plan; plan = plan->next)
        if (memcmp(&plan->shape, &shape, sizeof shape) == 0) return plan;
    Plan *plan = calloc(1, sizeof *plan);
    if (!plan) {
        gpu_fail(gpu, "a matmul", "the host is out of memory");
        return NULL;
    }
    plan->shape = shape;
    plan->next = gpu->blas->plans;
    gpu->blas->plans = plan;
    describe(gpu, plan, g);
    set_pointers(gpu, plan, g); // the heuristic reads their alignment
    choose_algorithm(gpu, plan);
    return plan;
}

void blas_gemm(Gpu *gpu, const Gemm *g) {
    const Plan *plan = gpu_healthy(gpu) ? plan_for(gpu, g) : NULL;
    if (!plan) return;
    set_pointers(gpu, plan, g);
    const float alpha = 1, beta = g->addend ? 1 : 0;
    BLAS_DO(gpu, cublasLtMatmul(gpu->blas->handle, plan->operation, &alpha, g->b.data, plan->layouts[A],
                                g->a.data, plan->layouts[B], &beta, g->addend ? g->addend : g->out,
                                plan->layouts[C], g->out, plan->layouts[D], &plan->algorithm,
                                gpu->scratch.blas_workspace, BLAS_WORKSPACE_BYTES, gpu->stream));
}

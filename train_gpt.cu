// This file sets up the CUDA back end: the device, its streams, CUDA graphs and the table of operations.
// The kernels are in kernels/cuda/.
#include <stdlib.h>
#include <utility>

#include "kernels/cuda/blas.h"
#include "kernels/cuda/grid.cuh"

enum { OLDEST_CAPABILITY = 75, FIRST_WITH_BF16 = 80, FIRST_WITH_FP8 = 89 };

// This much memory is left for the graphs, for NCCL, and for kernels that the driver and cuBLASLt load later.
constexpr int64_t SPARE_BYTES = 1 << 30;

static bool emulates(const Backend *backend, Format format) {
    const int capability = ((const Gpu *)backend)->capability;
    if (format == FORMAT_BF16 || format == FORMAT_TF32) return capability < FIRST_WITH_BF16;
    return format_bytes(format) == 1 ? capability < FIRST_WITH_FP8
                                     : format != FORMAT_FP32 && format != FORMAT_FP16;
}

static void capture(Gpu *gpu, cudaGraphExec_t *executable, void (*work)(void *), void *argument) {
    if (!GPU_TRY(gpu, cudaStreamBeginCapture(gpu->stream, cudaStreamCaptureModeThreadLocal))) return;
    work(argument);
    cudaGraph_t graph = nullptr;
    gpu_check(gpu, cudaStreamEndCapture(gpu->stream, &graph), "cudaStreamEndCapture");
    GPU_DO(gpu, cudaGraphInstantiateWithFlags(executable, graph, cudaGraphInstantiateFlagUseNodePriority));
    if (graph) gpu_check(gpu, cudaGraphDestroy(graph), "cudaGraphDestroy");
}

// The first call runs the work without a capture, so that algorithms are chosen
// and kernels loaded outside it.
static void replay(Backend *backend, int key, void (*work)(void *), void *argument) {
    Gpu *gpu = as_gpu(backend);
    if (!gpu->warmed_up[key]) {
        gpu->warmed_up[key] = true;
        return work(argument);
    }
    if (!gpu->graphs[key]) capture(gpu, &gpu->graphs[key], work, argument);
    GPU_DO(gpu, cudaGraphLaunch(gpu->graphs[key], gpu->stream));
}

static void follow(Gpu *gpu, cudaStream_t later, cudaStream_t earlier) {
    GPU_DO(gpu, cudaEventRecord(gpu->handover, earlier));
    GPU_DO(gpu, cudaStreamWaitEvent(later, gpu->handover, 0));
}

static void change_streams(Gpu *gpu) {
    std::swap(gpu->stream, gpu->other_stream);
    std::swap(gpu->scratch, gpu->other_scratch);
}

static void on_side_stream(Backend *backend, void (*work)(void *), void *argument) {
    Gpu *gpu = as_gpu(backend);
    follow(gpu, gpu->other_stream, gpu->stream);
    change_streams(gpu);
    work(argument);
    change_streams(gpu);
}

static void join_side_stream(Backend *backend) {
    Gpu *gpu = as_gpu(backend);
    follow(gpu, gpu->stream, gpu->other_stream);
}

static void release(Backend *backend) {
    Gpu *gpu = as_gpu(backend);
    if (gpu->stream) gpu_check(gpu, cudaStreamSynchronize(gpu->stream), "cudaStreamSynchronize");
    for (int key = 0; key < REPLAY_KEYS; key++) {
        if (gpu->graphs[key]) gpu_check(gpu, cudaGraphExecDestroy(gpu->graphs[key]), "cudaGraphExecDestroy");
        gpu->graphs[key] = nullptr;
        gpu->warmed_up[key] = false;
    }
    gpu_free_arena(gpu);
}

static void close_gpu(Backend *backend) {
    Gpu *gpu = as_gpu(backend);
    release(backend);
    gpu_disconnect(gpu);
    blas_close(gpu);
    gpu_close_transfers(gpu);
    if (gpu->stream) gpu_check(gpu, cudaStreamDestroy(gpu->stream), "cudaStreamDestroy");
    if (gpu->other_stream) gpu_check(gpu, cudaStreamDestroy(gpu->other_stream), "cudaStreamDestroy");
    free(gpu);
}

static void fill_table(Backend *b) {
    b->close = close_gpu;
    b->emulates = emulates;
    b->scratch_bytes = gpu_scratch_bytes;
    b->reserve = gpu_reserve;
    b->release = release;
    b->upload = gpu_upload;
    b->download = gpu_download;
    b->synchronize = gpu_synchronize;
    b->zero = gpu_zero;
    b->copy = gpu_copy;
    b->copy_rows = gpu_copy_rows;
    b->connect = gpu_connect;
    b->on_side_stream = on_side_stream;
    b->join_side_stream = join_side_stream;
    b->post = gpu_post;
    b->collect = gpu_collect;
    b->replay = replay;
    b->cast_tensor = gpu_cast_tensor;
    b->block_code_bytes = gpu_block_code_bytes;
    b->cast_operand = gpu_cast_operand;
    b->low_precision_adamw = gpu_low_precision_adamw;
    b->round_weights = gpu_round_weights;
    b->matmul = gpu_matmul;
    b->byproducts = gpu_byproducts;
    b->finish_sums = gpu_finish_sums;
    b->embed_forward = gpu_embed_forward;
    b->embed_backward = gpu_embed_backward;
    b->layernorm_forward = gpu_layernorm_forward;
    b->layernorm_backward = gpu_layernorm_backward;
    b->qk_norm_forward = gpu_qk_norm_forward;
    b->qk_norm_backward = gpu_qk_norm_backward;
    b->rotary_forward = gpu_rotary_forward;
    b->rotary_backward = gpu_rotary_backward;
    b->swiglu_forward = gpu_swiglu_forward;
    b->swiglu_backward = gpu_swiglu_backward;
    b->attention_forward = gpu_attention_forward;
    b->attention_backward = gpu_attention_backward;
    b->attention_cached = gpu_attention_cached;
    b->cross_entropy = gpu_cross_entropy;
    b->sum_rows = gpu_sum_rows;
    b->encode_comm_blocks = gpu_encode_comm_blocks;
    b->decode_comm_blocks = gpu_decode_comm_blocks;
    b->inject_overflow = gpu_inject_overflow;
    b->gradient_stats = gpu_gradient_stats;
    b->finish_step = gpu_finish_step;
    b->adamw = gpu_adamw;
    b->muon = gpu_muon;
    b->combine = gpu_combine;
}

static bool find_device(cudaDeviceProp *properties, int index, Error *error) {
    int count = 0, driver = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver) {
        if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
            return FAIL(error, STATUS_SYSTEM, "no usable GPU: no NVIDIA driver is installed");
        return FAIL(error, STATUS_SYSTEM,
                    "no usable GPU: the driver is for CUDA %d.%d, and this build needs %d", driver / 1000,
                    driver % 1000 / 10, CUDART_VERSION / 1000);
    }
    if (status == cudaSuccess && index >= count)
        return FAIL(error, STATUS_SYSTEM,
                    "no usable GPU: this machine's rank %d needs its own, and %d are visible", index, count);
    if (status == cudaSuccess) status = cudaGetDeviceProperties(properties, index);
    if (status != cudaSuccess)
        return FAIL(error, STATUS_SYSTEM, "no usable GPU: %s", cudaGetErrorString(status));
    return 10 * properties->major + properties->minor >= OLDEST_CAPABILITY ||
           FAIL(error, STATUS_SYSTEM, "no usable GPU: the %s is sm_%d%d, and the oldest that works is sm_%d",
                properties->name, properties->major, properties->minor, OLDEST_CAPABILITY);
}

static void describe(Gpu *gpu, const cudaDeviceProp *properties) {
    Backend *b = &gpu->base;
    gpu->capability = 10 * properties->major + properties->minor;
    gpu->multiprocessors = properties->multiProcessorCount;
    gpu->shared_bytes = (int)properties->sharedMemPerBlockOptin;
    b->device = "cuda";
    b->asynchronous = true;
    b->transposes_fp8 = !emulates(b, FORMAT_E4M3);
    b->count_every = 100; // a counted step repeats its products, and takes up to twice as long
    b->logits_at_once = 1 << 29;
    b->logits_multiple = 128;
    b->side_stream_below = 1 << 21;
    snprintf(b->isa, sizeof b->isa, "sm_%d", gpu->capability);
    snprintf(b->description, sizeof b->description, "cuda (%.64s, %s%s)", properties->name, b->isa,
             emulates(b, FORMAT_BF16)   ? "; bf16 and fp8 are emulated"
             : emulates(b, FORMAT_E4M3) ? "; fp8 is emulated"
                                        : "");
}

bool cuda_driver_present(void) {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess && version > 0;
}

// Launching this empty kernel shows, before a run has begun, whether the build was for other GPUs.
KERNEL(1) first_kernel(int) {}

bool cuda_backend_open(Backend **backend, int index, Error *error) {
    cudaDeviceProp properties;
    if (!find_device(&properties, index, error)) return false;
    Gpu *gpu = (Gpu *)calloc(1, sizeof *gpu);
    if (!gpu) return FAIL(error, STATUS_SYSTEM, "the host is out of memory");
    fill_table(&gpu->base);
    describe(gpu, &properties);
    size_t free_bytes = 0, total_bytes = 0;
    GPU_DO(gpu, cudaSetDevice(index));
    GPU_DO(gpu, cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking));
    // The side stream gets a higher priority, so that a collective does not queue behind a matmul.
    // A number below 0 is more urgent, and CUDA clamps it to the GPU's range.
    GPU_DO(gpu, cudaStreamCreateWithPriority(&gpu->other_stream, cudaStreamNonBlocking, -1));
    launch(gpu, {"start-up"}, first_kernel, {dim3(1), 1}, 0);
    if (gpu_open_transfers(gpu) && blas_open(gpu)) GPU_DO(gpu, cudaMemGetInfo(&free_bytes, &total_bytes));
    gpu->base.memory_bytes = max_i64(0, (int64_t)free_bytes - SPARE_BYTES);
    if (gpu_report(gpu, error)) {
        *backend = &gpu->base;
        return true;
    }
    close_gpu(&gpu->base);
    return false;
}

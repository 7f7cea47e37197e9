#include "src/throughput.h"

#include "kernels/numerics/random.h"
#include "src/telemetry.h"

// Zeros would flatter a GPU, which draws less power on them and so runs at a higher clock.
static Operand random_operand(Backend *backend, Arena *arena, Format format, int64_t size) {
    enum { PIECE = 1 << 14 };
    const int64_t bytes = format_bytes(format);
    Tensor t = tensor_of(arena_take(arena, size * size, bytes), size, size, (Cast){format, NULL});
    if (bytes == 1) t.scale = ARENA_ARRAY(arena, DelayedScale, 1);
    if (!arena->base) return (Operand){t, SUM_OVER_COLS};

    float piece[PIECE];
    for (int64_t i = 0; i < PIECE; i++) {
        const float value =
            format_round(format, (float)random_normal((uint64_t)arena->used, (uint64_t)i), true);
        if (bytes == 4)
            piece[i] = value;
        else
            format_store_code(format, piece, i, format_encode(format, value, true));
    }
    for (int64_t at = 0; at < size * size; at += PIECE)
        backend->upload(backend, (char *)t.data + at * bytes, piece,
                        min_i64(PIECE, size * size - at) * bytes);
    if (t.scale) backend->upload(backend, t.scale, &(DelayedScale){.dequantize = 0.5f}, sizeof(DelayedScale));
    return (Operand){t, SUM_OVER_COLS};
}

static Matmul plan_matmul(Backend *backend, Arena *arena, Format format, int64_t size) {
    const int64_t bytes = format_bytes(format);
    Matmul m = {.product.format = bytes == 4 ? FORMAT_FP32 : bytes == 2 ? format : FORMAT_BF16};
    m.a = random_operand(backend, arena, format, size);
    m.b = random_operand(backend, arena, format, size);
    m.out = tensor_of(arena_take(arena, size * size, format_bytes(m.product.format)), size, size, m.product);
    return m;
}

static bool time_matmuls(double *elapsed, Backend *backend, const Matmul *m, int64_t count, Error *error) {
    const double start = seconds_now();
    for (int64_t i = 0; i < count; i++) backend->matmul(backend, m);
    char first_byte;
    const bool done = backend->download(backend, &first_byte, m->out.data, 1, error);
    *elapsed = seconds_now() - start;
    return done;
}

bool throughput_of_matmul(double *flops_per_s, Backend *backend, Format format, int64_t size, double seconds,
                          Error *error) {
    const Extents extents = {
        .rows = size, .context = 1, .width = size, .heads = 1, .vocab = 1, .widest_layer = size};
    Arena arena = {0};
    plan_matmul(backend, &arena, format, size);
    void *memory;
    if (!backend->reserve(backend, &memory, arena.used, &extents, error)) return false;
    const Matmul m = plan_matmul(backend, &(Arena){.base = memory}, format, size);
    double elapsed, total = 0;
    int64_t done = 0;
    bool timed = time_matmuls(&elapsed, backend, &m, 1, error); // the warm-up
    for (int64_t count = 1; timed && (done == 0 || total < seconds); count = done / 4 + 1) {
        timed = time_matmuls(&elapsed, backend, &m, count, error);
        total += elapsed;
        done += count;
    }
    backend->release(backend);
    *flops_per_s = 2 * pow((double)size, 3) * (double)done / total;
    return timed;
}

bool throughput_choose_size(int64_t *size, Backend *backend, Error *error) {
    for (*size = 128; *size < 8192; *size *= 2) {
        double rate;
        if (!throughput_of_matmul(&rate, backend, FORMAT_FP32, *size, 0, error)) return false;
        if (2 * pow((double)*size, 3) / rate >= 0.01) break;
    }
    return true;
}

bool throughput_of_steps(double *step_seconds, Trainer *t, double seconds, Error *error) {
    const int64_t period = t->settings->count_every, first = round_up(ALWAYS_COUNTED_STEPS, period) + 1;
    // A back end may set each kind of step up on its first two runs.
    const int64_t warm_up[] = {1, 2, first, first};
    StepRecord record;
    for (int i = 0; i < (period > 1 ? 4 : 2); i++) {
        trainer_launch(t, warm_up[i]);
        if (!trainer_collect(t, warm_up[i], &record, error)) return false;
    }
    const double start = seconds_now();
    int64_t step = first;
    trainer_launch(t, step);
    for (; step % period != 0 || seconds_now() - start < seconds; step++) {
        trainer_launch(t, step + 1);
        if (!trainer_collect(t, step, &record, error)) return false;
    }
    if (!trainer_collect(t, step, &record, error)) return false;
    *step_seconds = (seconds_now() - start) / (double)(step - first + 1);
    return true;
}

double model_flops_per_token(const ModelConfig *c) {
    const double layers = (double)c->layers, width = (double)c->width;
    return 6 * (12 * layers * width + (double)c->vocab) * width + 12 * layers * width * (double)c->context;
}

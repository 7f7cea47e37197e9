#include "src/train/throughput.h"

#include "kernels/numerics/random.h"
#include "src/base/clock.h"

// Zeros would flatter a GPU, which draws less power on them and so runs at a higher clock.
static Operand random_operand(Backend *backend, Arena *arena, Format format, int64_t size) {
    enum { PIECE = 1 << 14 };
    const int64_t bytes = format_bytes(format);
    Tensor t = tensor_of(arena_take(arena, size * size, bytes), size, size, (Cast){format, NULL});
    if (bytes == 1) t.scale = ARENA_ARRAY(arena, DelayedScale, 1);
    if (!arena->base) return operand_along(t, SUM_OVER_COLS);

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
    if (t.scale)
        backend->upload(backend, t.scale, &(DelayedScale){.inverse_scale = 0.5f}, sizeof(DelayedScale));
    return operand_along(t, SUM_OVER_COLS);
}

static Matmul plan_matmul(Backend *backend, Arena *arena, Format format, int64_t size) {
    const int64_t bytes = format_bytes(format);
    Matmul m = {.product.format = bytes == 4 ? FORMAT_FP32 : format};
    if (bytes == 1) m.product.format = FORMAT_BF16;
    m.a = random_operand(backend, arena, format, size);
    m.b = random_operand(backend, arena, format, size);
    m.out = tensor_of(arena_take(arena, size * size, format_bytes(m.product.format)), size, size, m.product);
    return m;
}

static bool time_matmuls(double *elapsed, Backend *backend, const Matmul *m, int64_t count, Error *error) {
    const double start = seconds_now();
    for (int64_t i = 0; i < count; i++) backend->matmul(backend, m);
    const bool done = backend->synchronize(backend, error);
    *elapsed = seconds_now() - start;
    return done;
}

bool throughput_of_matmul(double *flops_per_s, Backend *backend, const ModelOptions *o, Format format,
                          int64_t size, double seconds, Error *error) {
    const Extents extents = {
        .rows = size, .context = 1, .width = size, .heads = 1, .vocab = 1, .widest_layer = size};
    Arena arena = {0};
    plan_matmul(backend, &arena, format, size);
    void *memory;
    const MemoryNeed need = {saturating_add(arena.used, backend->scratch_bytes(backend, &extents)),
                             "lower --matmul-size"};
    if (!memory_check(backend, "the matmul", need, (MemoryNeed){0, need.advice}, error) ||
        !backend->reserve(backend, &memory, arena.used, &extents, error))
        return false;
    Matmul m = plan_matmul(backend, &(Arena){.base = memory}, format, size);
    m.chip = o->chip;
    m.fast_accumulation = o->fast_accumulation;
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
        if (!throughput_of_matmul(&rate, backend, &(ModelOptions){0}, FORMAT_FP32, *size, 0, error))
            return false;
        if (2 * pow((double)*size, 3) / rate >= 0.01) break;
    }
    return true;
}

// Returns the first step after that one which is counted, or which is not.
static int64_t next_step(const Trainer *t, int64_t step, bool counted) {
    step++;
    if (counted && !trainer_counts(t, step)) return round_up(step, t->options->count_every);
    while (trainer_counts(t, step) != counted) step++;
    return step;
}

typedef struct {
    Trainer *trainer;
    int64_t step; // the last one run
    bool diverged;
    double mean_seconds; // in the last series
} Stopwatch;

// Runs steps of one kind, `least` of them or more, until `seconds` have passed. As in training, a step is
// queued early only if it directly follows the one before.
static bool time_series(Stopwatch *w, bool counted, int64_t least, double seconds, Error *error) {
    Trainer *t = w->trainer;
    const double start = seconds_now();
    int64_t done = 0;
    for (bool more = true, queued = false; more;) {
        const int64_t step = next_step(t, w->step, counted);
        w->step = step;
        done++;
        if (!queued && !trainer_launch(t, step, error)) return false;
        more = done < least || (seconds_now() - start < seconds && !w->diverged);
        queued = more && next_step(t, step, counted) == step + 1;
        if (queued && !trainer_launch(t, step + 1, error)) return false;
        StepRecord record;
        if (!trainer_collect(t, step, &record, error)) return false;
        w->diverged |= !isfinite(record.loss_sum);
    }
    w->mean_seconds = (seconds_now() - start) / (double)done;
    return true;
}

// A back end may set each kind of step up on its first two runs.
static bool time_kind(Stopwatch *w, bool counted, double seconds, Error *error) {
    return time_series(w, counted, 2, 0, error) && time_series(w, counted, 1, seconds, error);
}

bool throughput_of_steps(double *step_seconds, Trainer *t, double seconds, Error *error) {
    const double counted_share = 1 / (double)t->options->count_every;
    Stopwatch w = {.trainer = t};
    // The first step is of a kind of its own, since delayed scales have no history yet.
    if (!time_series(&w, true, 1, 0, error) || !time_kind(&w, true, counted_share * seconds, error))
        return false;
    *step_seconds = counted_share * w.mean_seconds;
    if (counted_share < 1) {
        if (!time_kind(&w, false, (1 - counted_share) * seconds, error)) return false;
        *step_seconds += (1 - counted_share) * w.mean_seconds;
    }
    if (w.diverged) *step_seconds = NAN;
    return true;
}

double model_flops_per_token(const ModelConfig *c) {
    double matrix_weights = (double)c->vocab * (double)c->width; // The head has so many, even if it is tied.
    for (Parameter p = {0}; parameter_next(&p, c);)
        matrix_weights += is_layer_matrix(&p) ? (double)parameter_size(&p) : 0;
    return 6 * matrix_weights +
           12 * (double)c->layers * (double)dimension_size(DIM_QUERIES, c) * (double)c->context;
}

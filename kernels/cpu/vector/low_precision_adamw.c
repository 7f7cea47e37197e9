// This is numerics/low_precision_adamw.h on vectors, with the same bits.
// It converts a block to fp32, updates it, and casts it back.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/convert.h"
#include "kernels/cpu/vector/operations.h"
#include "kernels/cpu/vector/rows.h"

enum { PIECE = 4 * MOMENT_BLOCK, MOMENT_CODES = 256 };

typedef struct {
    const LowPrecisionAdamW *op;
    RowSplit pieces;
    uint64_t key;
    float shares[2][MOMENT_CODES]; // each code's share of its block's amax, without a sign and with one
} LowPrecisionJob;

// Rounds any value to fp32, fp16 or bf16.
INLINE vfloat vround_to_storage(Format f, vfloat x) {
    if (f == FORMAT_FP32) return x;
    const vint magnitude = vmagnitude(x), is_nan = vis_nan(x);
    if (f == FORMAT_BF16) return (vfloat)((vint)vround(FORMAT_BF16, x) | is_nan);
    const vfloat infinity = (vfloat)(((vint)x ^ magnitude) | (int32_t)F32_INFINITY | is_nan);
    return vselect(magnitude > (int32_t)cast_limits(FORMAT_FP16).finite, infinity, vround(FORMAT_FP16, x));
}

INLINE vfloat vround_at_random(const Format f, vfloat x, vuint random) {
    const vint magnitude = vmagnitude(x), largest = vsplat_int((int32_t)float_bits(format_largest(f)));
    const vfloat within = vround_magnitude_at_random(f, (vfloat)vmin_int(magnitude, largest), random);
    return vselect(magnitude > largest, vround_to_storage(f, x),
                   (vfloat)((vint)within | ((vint)x ^ magnitude)));
}

// A piece holds the state of `count` parameters from `first` on. The lanes beyond them are never stored.
typedef struct {
    alignas(64) float weights[PIECE], m[PIECE], v[PIECE], compensation[PIECE];
    float change[PIECE], decayed[PIECE];
    int64_t first, count;
} Piece;

// Returns the lanes' bits of a parameter group's mask. `first` is a multiple of LANES.
INLINE vint vmask_lanes(const uint8_t *mask, int64_t first, int64_t n) {
    if (!mask) return vsplat_int(0);
    const int32_t bits = mask[first / 8] >> first % 8 | (n > 8 && LANES > 8 ? mask[first / 8 + 1] << 8 : 0);
    return (vsplat_int(bits) >> vlane_numbers() & 1) != 0;
}

// Updates the moments, and leaves each weight's two terms for `move_weights`.
INLINE void update_moments(const Format f, Piece *p, const LowPrecisionAdamW *op) {
    if (format_bytes(f) == 1) __builtin_unreachable();
    const AdamStep step = op->step->adam;
    const ParameterGroups groups = op->groups;
    const float *gradients = op->gradients + p->first;
    for (int64_t c = 0; c < p->count; c += LANES) {
        const vint muon = vmask_lanes(groups.muon, p->first + c, p->count - c),
                   no_decay = muon | vmask_lanes(groups.no_decay, p->first + c, p->count - c);
        const vfloat new_m = vselect(muon, vsplat((float)(1 - MUON_MOMENTUM)), vsplat(step.new_m));
        const vfloat g =
            vround_to_storage(f, vload_first(gradients + c, p->count - c) * step.unscale * step.clip);
        const vfloat m = vround_to_storage(f, vload(p->m + c) + (g - vload(p->m + c)) * new_m);
        const vfloat v =
            vround_to_storage(f, vround_to_storage(f, vload(p->v + c) * step.beta2) + g * step.new_v * g);
        vstore(p->m + c, m);
        vstore(p->v + c, v);
        vstore(p->change + c, vkeep(~muon, vsplat(step.step_size)) * m);
        vstore(p->decayed + c, vround_to_storage(f, vload(p->weights + c) *
                                                        vselect(no_decay, vsplat(1), vsplat(step.decay))));
    }
    // A loop of its own keeps the chain of dependent operations short enough to overlap with the next.
    for (int64_t c = 0; c < p->count; c += LANES) {
        const vfloat root =
            vround_to_storage(f, vround_to_storage(f, vsqrt(vload(p->v + c))) * step.v_correction);
        vstore(p->change + c, vload(p->change + c) / vround_to_storage(f, root + step.epsilon));
    }
}

INLINE void move_weights(const Format f, Piece *p, UpdateRounding rounding, uint64_t key) {
    if (format_bytes(f) == 1) __builtin_unreachable();
    for (int64_t c = 0; c < p->count; c += LANES) {
        const vfloat before = vload(p->weights + c), decayed = vload(p->decayed + c),
                     change = vload(p->change + c);
        vfloat after = decayed - change; // Storing it rounds it to nearest.
        if (rounding == UPDATE_KAHAN) {
            const vfloat wanted = (decayed - before) - change + vload(p->compensation + c);
            after = vround_to_storage(f, before + wanted);
            vstore(p->compensation + c, wanted - (after - before));
        } else if (rounding == UPDATE_STOCHASTIC) {
            after = vround_at_random(f, after, vrandom_words(key, (uint32_t)(p->first + c)));
        }
        vstore(p->weights + c, after);
    }
}

// This is `moment_encode`, with the dither of `moment_dither`.
INLINE vuint vmoment_encode(vfloat value, float amax, const bool is_signed, vuint random) {
    const vfloat dither =
        (__builtin_convertvector((vint)(is_signed ? random >> 16 : random & 0xFFFF), vfloat) + 0.5f) *
        0x1p-16f;
    const vfloat any_share = (vfloat)vmagnitude(value) / amax;
    const vint has_code = (value != 0) & (any_share <= 1);
    const vfloat share = vkeep(has_code, any_share);
    vfloat top = vsplat(1);
    vint steps = vsplat_int(1 << (MOMENT_DECADES - 1 + !is_signed));
    UNROLLED for (int decade = MOMENT_DECADES - 2; decade >= 0; decade--) {
        const vint below = share <= moment_decade_top(decade);
        top = vselect(below, vsplat(moment_decade_top(decade)), top);
        steps -= below & 1 << (decade + !is_signed);
    }
    const vint below_top = __builtin_convertvector(
        (1 - share / top) * __builtin_convertvector(steps, vfloat) / 0.9f + dither, vint);
    const vint level = vmax_int(vsplat_int(0), 2 * steps - (1 << !is_signed) - below_top);
    return (vuint)(has_code & (is_signed ? level | ((level > 0) & (value < 0) & 0x80) : level + 1));
}

INLINE void encode_moments(MomentBlock *block, const float *values, int64_t count, const bool is_signed,
                           uint64_t key, int64_t first) {
    const float amax = block->amax = moment_amax(values, (int)count);
    for (int64_t c = 0; c < count; c += LANES)
        vstore_bytes(block->codes + c,
                     vpack8(vmoment_encode(vload(values + c), amax, is_signed,
                                           vrandom_words(~key, (uint32_t)(first + c)))),
                     min_i64(LANES, count - c));
}

static void decode_moments(float *values, const MomentBlock *block, int64_t count, const float *shares) {
    const float amax = block->amax;
    for (int64_t i = 0; i < count; i++) values[i] = shares[block->codes[i]];
    // A share of 0 stays 0 beside an amax that is not finite.
    EACH_VECTOR(c, n, round_up(count, LANES),
                vstore(values + c, vkeep(vload(values + c) != 0, vload(values + c) * amax)));
}

static void load(float *to, void *data, Format format, const Piece *p) {
    const Tensor array = tensor_of(data, 1, p->first + p->count, (Cast){format, NULL});
    widen((Block){to, 1, p->count, PIECE}, &array, 0, p->first);
}

static void store(void *data, Format format, float *values, const Piece *p) {
    const Tensor array = tensor_of(data, 1, p->first + p->count, (Cast){format, NULL});
    Caster caster = caster_begin(array.cast);
    caster_store(&caster, &array, 0, p->first, (Block){values, 1, p->count, PIECE});
}

static void load_moments(Piece *p, const LowPrecisionJob *job) {
    const LowPrecisionAdamW *op = job->op;
    if (!op->kind.coded_moments) {
        load(p->m, op->m, op->kind.moments, p);
        load(p->v, op->v, op->kind.moments, p);
        return;
    }
    for (int64_t at = 0; at < p->count; at += MOMENT_BLOCK) {
        const int64_t block = (p->first + at) / MOMENT_BLOCK, count = min_i64(MOMENT_BLOCK, p->count - at);
        decode_moments(p->m + at, (const MomentBlock *)op->m + block, count, job->shares[true]);
        decode_moments(p->v + at, (const MomentBlock *)op->v + block, count, job->shares[false]);
    }
}

static void store_moments(Piece *p, const LowPrecisionJob *job) {
    const LowPrecisionAdamW *op = job->op;
    if (!op->kind.coded_moments) {
        store(op->m, op->kind.moments, p->m, p);
        store(op->v, op->kind.moments, p->v, p);
        return;
    }
    for (int64_t at = 0; at < p->count; at += MOMENT_BLOCK) {
        const int64_t block = (p->first + at) / MOMENT_BLOCK, count = min_i64(MOMENT_BLOCK, p->count - at);
        encode_moments((MomentBlock *)op->m + block, p->m + at, count, true, job->key, p->first + at);
        encode_moments((MomentBlock *)op->v + block, p->v + at, count, false, job->key, p->first + at);
    }
}

static void low_precision_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const LowPrecisionJob *job = argument;
    const LowPrecisionAdamW *op = job->op;
    const OptimizerKind kind = op->kind;
    Piece p = {0};
    for (int64_t index = split_begin(job->pieces, task); index < split_end(job->pieces, task); index++) {
        p.first = index * PIECE;
        p.count = min_i64(PIECE, op->count - p.first);
        load(p.weights, op->weights, kind.weights, &p);
        load_moments(&p, job);
        if (op->compensation) load(p.compensation, op->compensation, kind.weights, &p);
        WITH_FORMAT(kind.arithmetic, update_moments, &p, op)
        WITH_FORMAT(kind.weights, move_weights, &p, kind.rounding, job->key)
        store(op->weights, kind.weights, p.weights, &p);
        store_moments(&p, job);
        if (op->compensation) store(op->compensation, kind.weights, p.compensation, &p);
    }
}

void cpu_low_precision_adamw(Backend *backend, const LowPrecisionAdamW *op) {
    if (op->step->record.skipped) return;
    LowPrecisionJob job = {.op = op,
                           .pieces = split_rows(ceil_div(op->count, PIECE), PIECE),
                           .key = random_key(op->key, (uint64_t)op->step->updates)};
    for (int is_signed = 0; op->kind.coded_moments && is_signed < 2; is_signed++)
        for (int code = 0; code < MOMENT_CODES; code++)
            job.shares[is_signed][code] = moment_decode((uint8_t)code, 1, is_signed);
    pool_run(as_cpu(backend)->pool, low_precision_task, &job, job.pieces.tasks);
}

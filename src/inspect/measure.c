// These passes over a tensor count its values, cast them, compare them with fp32's, and try Adam's update.
#include <stdlib.h>

#include "src/base/progress_bar.h"
#include "src/inspect/scanner.h"

// The first pass finds the amax, which the scaled casts of the second need.
typedef struct {
    HistogramBin bins[HISTOGRAM_BINS];
    uint64_t nonfinite;
    uint32_t amax_bits;
    bool has_nan;
} Census;

typedef struct {
    Subject *subject;
    const Schemes *schemes;
    Census census;
    float *row_amaxes; // [rows], if a row is longer than a piece; else NULL
} Job;

static void count_piece(void *result, const Reader *reader, Piece piece, const void *context) {
    (void)context;
    Census *c = result;
    const float *values = reader->buffers[0];
    uint32_t amax = 0;
    for (int64_t i = 0; i < piece.rows * piece.cols; i++) {
        const uint32_t magnitude = magnitude_bits(values[i]);
        if (histogram_takes(magnitude)) {
            c->bins[histogram_bin_of(magnitude)].count++;
            c->bins[histogram_bin_of(magnitude)].squares += histogram_square(magnitude);
            amax = magnitude > amax ? magnitude : amax;
        } else if (magnitude != 0) {
            c->nonfinite++;
            c->has_nan |= magnitude > F32_INFINITY;
        }
    }
    c->amax_bits = amax;
}

static void merge_census(void *context, const void *result, Piece piece) {
    Job *job = context;
    const Census *part = result;
    for (int b = 0; b < HISTOGRAM_BINS; b++) {
        job->census.bins[b].count += part->bins[b].count;
        job->census.bins[b].squares += part->bins[b].squares;
    }
    job->census.nonfinite += part->nonfinite;
    job->census.has_nan |= part->has_nan;
    job->census.amax_bits = (uint32_t)max_i64(job->census.amax_bits, part->amax_bits);
    if (!job->row_amaxes) return;
    float *amax = &job->row_amaxes[piece.first / job->subject->stored.cols];
    *amax = fmaxf(*amax, float_from_bits(part->amax_bits));
}

// A recording has already given the whole tensor's figures, which a sample's can only fall short of.
static void keep_census(Subject *s, const Census *c) {
    s->amax = fmax(s->amax, float_from_bits(c->amax_bits));
    s->nonfinite = fmax(s->nonfinite, (double)c->nonfinite);
    s->has_nan |= c->has_nan;
    int end = HISTOGRAM_BINS;
    while (end > 0 && c->bins[end - 1].count == 0) end--;
    while (s->first_bin < end && c->bins[s->first_bin].count == 0) s->first_bin++;
    s->bin_count = end - s->first_bin;
    s->bins = allocate((size_t)s->bin_count + 1, sizeof *s->bins);
    memcpy(s->bins, c->bins + s->first_bin, (size_t)s->bin_count * sizeof *s->bins);
}

// Sums (a - b)^2 in doubles, since the squares of small gradients are below fp32's range. `b` may be NULL.
static inline double squared_distance(const float *a, const float *b, int64_t count) {
    enum { CHAINS = 8 };
    double sums[CHAINS] = {0}, total = 0;
    int64_t i = 0;
    for (; i + CHAINS <= count; i += CHAINS) {
        for (int k = 0; k < CHAINS; k++) {
            const double difference = a[i + k] - (b ? b[i + k] : 0);
            sums[k] += difference * difference;
        }
    }
    for (; i < count; i++) total += pow(a[i] - (b ? b[i] : 0), 2);
    for (int k = 0; k < CHAINS; k++) total += sums[k];
    return total;
}

// Sets infinities and NaNs to zero, since no cast is to blame for them. Returns how many there were.
static double drop_nonfinite(float *values, int64_t count) {
    int32_t dropped = 0;
    for (int64_t i = 0; i < count; i++) {
        const bool finite = magnitude_bits(values[i]) < F32_INFINITY;
        dropped += !finite;
        values[i] = finite ? values[i] : 0;
    }
    return dropped;
}

// The CPU's kernel takes 128 columns at a time, so rows that share no scale are run together into such lines.
static Piece widened(Piece piece, const OperandFormat *how) {
    const int64_t count = piece.rows * piece.cols;
    if (how->scaling == SCALING_ROW || (how->block && piece.cols % how->block != 0)) return piece;
    return count % LARGEST_BLOCK ? (Piece){piece.first, 1, count}
                                 : (Piece){piece.first, count / LARGEST_BLOCK, LARGEST_BLOCK};
}

// Rounds the first buffer into the second. A scale that spans several pieces is handed to the cast.
static CastCounts cast_piece(const Reader *r, Piece piece, OperandFormat how, const Job *job) {
    r->scale->scale = scale_for_amax(operand_ceiling(&how), (float)fmin(job->subject->amax, FLT_MAX), 1);
    if (how.scaling == SCALING_ROW && job->row_amaxes) {
        const uint32_t amax = float_bits(job->row_amaxes[piece.first / job->subject->stored.cols]);
        r->scale->scale = operand_block_scale(&how, format_largest(how.format), amax, 1).factor;
        how.scaling = SCALING_CURRENT;
    }
    piece = widened(piece, &how);
    CastCounts counts = {0};
    OperandCast cast = {.out = fp32_tensor(r->buffers[1], piece.rows, piece.cols),
                        .in = fp32_tensor(r->buffers[0], piece.rows, piece.cols),
                        .how = how,
                        .scales = how.scaling == SCALING_ROW ? r->buffers[2] : NULL};
    cast.out.cast.counts = &counts;
    cast.out.scale = operand_has_tensor_scale(&how) ? r->scale : NULL;
    r->backend->cast_operand(r->backend, &cast);
    return counts;
}

static void try_casts(void *result, const Reader *r, Piece piece, const void *context) {
    const Job *job = context;
    const int64_t count = piece.rows * piece.cols;
    const double nonfinite = job->census.nonfinite ? drop_nonfinite(r->buffers[0], count) : 0;
    const double squares = squared_distance(r->buffers[0], NULL, count);
    for (int t = 0; t < job->schemes->count; t++) {
        const CastCounts counts = cast_piece(r, piece, job->schemes->items[t].how, job);
        ((Damage *)result)[t] = (Damage){.nonzero = (double)counts.nonzero + nonfinite,
                                         .flushed = (double)counts.flushed,
                                         .saturated = (double)counts.overflowed,
                                         .errors = squared_distance(r->buffers[0], r->buffers[1], count),
                                         .squares = squares};
    }
}

static void merge_casts(void *context, const void *result, Piece piece) {
    (void)piece;
    const Job *job = context;
    for (int t = 0; t < job->schemes->count; t++)
        damage_add(&job->subject->damage[t], (const Damage *)result + t, 1);
}

static void compare_with_repeat(void *result, const Reader *r, Piece piece, const void *context) {
    const Subject *s = context;
    const int64_t count = piece.rows * piece.cols;
    float *as_run = r->buffers[0], *exact = r->buffers[1];
    Damage *d = result;
    stored_tensor_read(exact, &s->repeat->stored, piece.first, count);
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(exact[i])) as_run[i] = exact[i] = 0; // A mask is infinite on purpose.
        d->nonzero += exact[i] != 0;
        d->flushed += exact[i] != 0 && as_run[i] == 0;
    }
    d->errors = squared_distance(exact, as_run, count);
    d->squares = squared_distance(exact, NULL, count);
}

static void merge_comparison(void *context, const void *result, Piece piece) {
    (void)piece;
    damage_add(&((Subject *)context)->from_repeat, result, 1);
}

static bool rounds_away(Format f, float weight, float change) {
    if (f == FORMAT_FP32) return weight - change == weight;
    const float kept = format_round(f, weight, true);
    return format_round(f, kept - change, true) == kept;
}

// The moments as they stand give the update that Adam has just made, and the next one is much like it.
static void try_update(void *result, const Reader *r, Piece piece, const void *context) {
    const Subject *s = context;
    const AdamSetup *a = &s->adam;
    const AdamStep step = adam_step(&a->rule, a->updates ? a->updates : INT64_MAX, a->lr);
    const int64_t count = piece.rows * piece.cols;
    float *weights = r->buffers[0], *m = r->buffers[1], *v = r->buffers[2];
    stored_tensor_read(m, &s->m->stored, piece.first, count);
    stored_tensor_read(v, &s->v->stored, piece.first, count);
    Updates *u = result;
    for (int64_t i = 0; i < count; i++) {
        const float root = sqrtf(v[i]) * step.v_correction,
                    change = step.step_size * m[i] / (root + step.epsilon);
        u->of[WITH_GRADIENT] += m[i] != 0 || v[i] != 0;
        u->of[ZERO_MOMENT] += m[i] != 0 && v[i] == 0;
        if (root > 0 && root < step.epsilon) {
            u->of[SWAMPED]++;
            u->swamped_exponents += log2f(root);
        }
        if (change == 0 || !isfinite(change) || !isfinite(weights[i])) continue;
        u->of[MOVING]++;
        u->of[LOST] += rounds_away(a->weight_format, weights[i], change);
        u->of[LOST_IN_BF16] += rounds_away(FORMAT_BF16, weights[i], change);
    }
}

static void merge_updates(void *context, const void *result, Piece piece) {
    (void)piece;
    Updates *sum = &((Subject *)context)->updates;
    const Updates *part = result;
    for (int i = 0; i < UPDATE_COUNTS; i++) sum->of[i] += part->of[i];
    sum->swamped_exponents += part->swamped_exponents;
}

static void measure_subject(Subject *s, const Scanner *scanner, const Schemes *schemes) {
    Job job = {.subject = s, .schemes = schemes};
    if (s->stored.cols > PIECE_VALUES) job.row_amaxes = allocate((size_t)s->stored.rows + 1, sizeof(float));
    scanner_run(scanner, s, &(ScanPass){sizeof(Census), count_piece, merge_census}, &job);
    keep_census(s, &job.census);
    s->damage = allocate((size_t)schemes->count, sizeof *s->damage);
    scanner_run(scanner, s, &(ScanPass){(size_t)schemes->count * sizeof(Damage), try_casts, merge_casts},
                &job);
    free(job.row_amaxes);
    if (s->repeat)
        scanner_run(scanner, s, &(ScanPass){sizeof(Damage), compare_with_repeat, merge_comparison}, s);
    if (s->m) scanner_run(scanner, s, &(ScanPass){sizeof(Updates), try_update, merge_updates}, s);
}

bool survey_measure(Survey *survey, Error *error) {
    const SurveyOptions *o = survey->options;
    Scanner scanner;
    const bool opened = scanner_open(&scanner, o->isa, o->threads, error);
    ProgressBar bar = progress_bar_begin("inspect", survey->count);
    for (int64_t i = 0; opened && i < survey->count; i++) {
        if (i > 0)
            progress_bar_count(&bar, "tensor", i + 1); // A small file is done before this shows anything.
        measure_subject(&survey->subjects[i], &scanner, &o->schemes);
    }
    progress_bar_end(&bar);
    scanner_close(&scanner);
    return opened && safetensors_check(survey->file, error);
}

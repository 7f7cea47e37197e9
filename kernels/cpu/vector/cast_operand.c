// This file makes the casts of numerics/operand_format.h.
// It works on panels of whole blocks, which stay in the cache between passes.
#include "kernels/cpu/vector/cast.h"
#include "kernels/cpu/vector/convert.h"
#include "kernels/cpu/vector/operations.h"

enum { WIDTH = LARGEST_BLOCK, SHORT_PANEL = 16 };

typedef struct {
    const Cpu *cpu;
    const OperandCast *op;
    int64_t height, across; // rows per panel, and panels across the tensor
    RowSplit panels;
    bool measuring; // whether this pass only measures amaxes
    Cast cast;
    float tensor_scale, largest;
    CastLimits limits;
    uint64_t key;
} OperandJob;

// Each element of a row has its block scale here, and the factor that takes it to its code.
typedef struct {
    float block_scales[WIDTH], factors[WIDTH];
    float stored_units[WIDTH]; // See `operand_stored_unit`.
} RowScales;

static void set_scales(RowScales *s, const OperandJob *job, int left, int count, BlockScale scale) {
    const float stored = operand_stored_unit(&job->op->how, scale.unit, job->tensor_scale);
    for (int c = left; c < left + count; c++) {
        s->block_scales[c] = scale.unit;
        s->factors[c] = scale.factor;
        s->stored_units[c] = stored;
    }
}

// Applies the Hadamard transform down the columns, to each whole group of rows.
static void transform_panel(Block panel) {
    for (int64_t top = 0; top + HADAMARD_SIZE <= panel.rows; top += HADAMARD_SIZE) {
        for (int c = 0; c < WIDTH; c += LANES) {
            vfloat x[HADAMARD_SIZE];
            UNROLLED for (int i = 0; i < HADAMARD_SIZE; i++) x[i] =
                vload(block_row(panel, top + i) + c) * hadamard_sign(i);
            UNROLLED for (int half = 1; half < HADAMARD_SIZE; half *= 2) {
                UNROLLED for (int i = 0; i < HADAMARD_SIZE; i++) {
                    if (i & half) continue;
                    const vfloat a = x[i], b = x[i + half];
                    x[i] = a + b;
                    x[i + half] = a - b;
                }
            }
            UNROLLED for (int i = 0; i < HADAMARD_SIZE; i++) vstore(block_row(panel, top + i) + c, x[i]);
        }
    }
}

// Returns each lane's largest finite magnitude in `rows` x `cols` values.
INLINE vint lane_amaxes(const float *corner, int64_t rows, int cols) {
    vint amax = {0};
    for (int64_t r = 0; r < rows; r++) {
        for (int c = 0; c < cols; c += LANES) {
            const vint magnitude = vmagnitude(vload(corner + r * WIDTH + c));
            amax = vmax_int(amax, magnitude & (magnitude < (int32_t)F32_INFINITY));
        }
    }
    return amax;
}

// Chooses the block scales that these `rows` rows share.
static void choose_scales(RowScales *s, const OperandJob *job, const float *first_row, int64_t rows) {
    const OperandFormat how = job->op->how;
    if (job->op->axis == SUM_OVER_ROWS && !how.square) {
        float amaxes[WIDTH];
        for (int c = 0; c < WIDTH; c += LANES)
            vstore(amaxes + c, (vfloat)lane_amaxes(first_row + c, rows, LANES));
        for (int c = 0; c < WIDTH; c++)
            set_scales(s, job, c, 1,
                       operand_block_scale(&how, job->largest, float_bits(amaxes[c]), job->tensor_scale));
        return;
    }
    for (int left = 0; left < WIDTH; left += how.block) {
        const uint32_t amax = (uint32_t)vlargest_int(lane_amaxes(first_row + left, rows, how.block));
        const BlockScale scale = operand_block_scale(&how, job->largest, amax, job->tensor_scale);
        for (int c = left; c < left + how.block; c += LANES) set_scales(s, job, c, LANES, scale);
    }
}

// This is where some rows of a panel lie in the tensor.
typedef struct {
    int64_t top, left, rows, cols;
} Place;

static void store_block_scales(const RowScales *s, const OperandCast *op, Place at) {
    const int block = op->how.block;
    if (op->axis == SUM_OVER_ROWS)
        for (int64_t c = 0; c < at.cols; c++)
            op->scales[(at.left + c) * ceil_div(op->in.rows, block) + at.top / block] = s->block_scales[c];
    for (int64_t r = 0; op->axis == SUM_OVER_COLS && r < at.rows; r++)
        for (int64_t c = 0; c < at.cols; c += block)
            op->scales[(at.top + r) * ceil_div(op->in.cols, block) + (at.left + c) / block] =
                s->block_scales[c];
}

static void load_line_scales(RowScales *s, const OperandJob *job, Place at) {
    const float *units = job->op->scales;
    if (job->op->axis == SUM_OVER_COLS)
        set_scales(s, job, 0, WIDTH, (BlockScale){units[at.top], 1 / units[at.top]});
    for (int c = 0; job->op->axis == SUM_OVER_ROWS && c < WIDTH; c++) {
        const float unit = c < at.cols ? units[at.left + c] : 1;
        set_scales(s, job, c, 1, (BlockScale){unit, 1 / unit});
    }
}

static void find_scales(RowScales *s, const OperandJob *job, const float *first_row, Place at) {
    const OperandCast *op = job->op;
    if (op->how.block)
        choose_scales(s, job, first_row, at.rows);
    else if (op->how.scaling == SCALING_ROW)
        load_line_scales(s, job, at);
    else
        set_scales(s, job, 0, WIDTH, (BlockScale){1, job->tensor_scale});
    if (op->how.block && op->scales) store_block_scales(s, op, at);
}

// The scales' array holds each line's amax for now. Magnitudes are in the same order as their bits.
static void measure_lines(const OperandCast *op, Block panel, Place at) {
    uint32_t amaxes[WIDTH];
    const bool of_rows = op->axis == SUM_OVER_COLS;
    for (int64_t r = 0; of_rows && r < at.rows; r++)
        amaxes[r] = (uint32_t)vlargest_int(lane_amaxes(block_row(panel, r), 1, WIDTH));
    for (int c = 0; !of_rows && c < WIDTH; c += LANES) {
        const vint amax = lane_amaxes(panel.data + c, at.rows, LANES);
        memcpy(amaxes + c, &amax, sizeof amax);
    }
    uint32_t *shared = (uint32_t *)op->scales + (of_rows ? at.top : at.left);
    for (int64_t i = 0; i < (of_rows ? at.rows : at.cols); i++) atomic_max(shared + i, amaxes[i]);
}

typedef struct {
    vint nonzero, kept, normal, beyond, nonfinite, amax;
} Tally;

// `first` is the index of the row's first element in the tensor.
INLINE void round_row(float *row, const RowScales *s, const OperandJob *job, int64_t first, Tally *t,
                      const bool stochastic) {
    const Format f = job->op->how.format;
    const CastLimits limits = job->limits;
    const vint largest = vsplat_int((int32_t)float_bits(job->largest));
    const uint64_t key = job->key;
    for (int c = 0; c < WIDTH; c += LANES) {
        const vfloat x = vload(row + c), scaled = x * vload(s->factors + c);
        const vint input = vmagnitude(x), magnitude = vmagnitude(scaled),
                   finite = input < (int32_t)F32_INFINITY;
        t->nonzero -= input > 0;
        t->nonfinite -= ~finite;
        t->kept -= finite & (magnitude > (int32_t)limits.zero);
        t->normal -= finite & (magnitude > (int32_t)limits.subnormal);
        t->beyond -= finite & (magnitude > (int32_t)limits.finite);
        t->amax = vmax_int(t->amax, input & finite);
        const vfloat clipped = (vfloat)vmin_int(magnitude, largest);
        const vfloat rounded =
            stochastic ? vround_magnitude_at_random(f, clipped, vrandom_words(key, (uint32_t)(first + c)))
                       : vround_magnitude(f, clipped);
        const vfloat value =
            (vfloat)((vint)rounded | ((vint)scaled ^ magnitude)) * vload(s->stored_units + c);
        vstore(row + c, vselect(magnitude > (int32_t)F32_INFINITY, scaled, value));
    }
}

static void round_panel(Block panel, const OperandJob *job, Place at, Caster *caster) {
    const OperandFormat *how = &job->op->how;
    const bool row_by_row =
        (how->block || how->scaling == SCALING_ROW) && job->op->axis == SUM_OVER_COLS && !how->square;
    int64_t first = at.top * job->op->in.cols + at.left;
    RowScales scales;
    if (!row_by_row) find_scales(&scales, job, panel.data, at);
    Tally t = {0};
    for (int64_t r = 0; r < panel.rows; r++, first += job->op->in.cols) {
        if (row_by_row)
            find_scales(&scales, job, block_row(panel, r), (Place){at.top + r, at.left, 1, at.cols});
        if (how->stochastic)
            round_row(block_row(panel, r), &scales, job, first, &t, true);
        else
            round_row(block_row(panel, r), &scales, job, first, &t, false);
    }
    const CastCounts counts = {.nonzero = (uint64_t)vsum_int(t.nonzero),
                               .flushed = (uint64_t)vsum_int(t.nonzero - t.nonfinite - t.kept),
                               .subnormal = (uint64_t)vsum_int(t.kept - t.normal),
                               .overflowed = (uint64_t)vsum_int(t.beyond),
                               .nonfinite = (uint64_t)vsum_int(t.nonfinite),
                               .amax_bits = (uint32_t)vlargest_int(t.amax)};
    cast_counts_add(&caster->tally, &counts);
}

static void operand_task(const void *argument, int64_t task, int thread) {
    const OperandJob *job = argument;
    const OperandCast *op = job->op;
    Caster counter = caster_begin(job->cast), storer = caster_begin((Cast){op->out.cast.format, NULL});
    for (int64_t index = split_begin(job->panels, task); index < split_end(job->panels, task); index++) {
        const int64_t top = index / job->across * job->height, left = index % job->across * WIDTH;
        const Block panel = {thread_scratch(job->cpu, thread), min_i64(job->height, op->in.rows - top),
                             min_i64(WIDTH, op->in.cols - left), WIDTH};
        if (panel.cols < WIDTH) memset(panel.data, 0, (size_t)panel.rows * WIDTH * sizeof *panel.data);
        widen(panel, &op->in, top, left);
        if (op->how.hadamard && op->axis == SUM_OVER_ROWS) transform_panel(panel);
        const Place at = {top, left, panel.rows, panel.cols};
        if (job->measuring && op->how.scaling == SCALING_ROW) {
            measure_lines(op, panel, at);
            continue;
        }
        if (job->measuring) {
            const CastCounts seen = {.nonzero = 1,
                                     .amax_bits =
                                         (uint32_t)vlargest_int(lane_amaxes(panel.data, panel.rows, WIDTH))};
            cast_counts_add(&counter.tally, &seen);
            continue;
        }
        round_panel(panel, job, at, &counter);
        caster_store(&storer, &op->out, top, left, panel);
    }
    caster_finish(&counter);
}

static void choose_line_scales(OperandJob job) {
    const OperandCast *op = job.op;
    const int64_t lines = op->axis == SUM_OVER_COLS ? op->in.rows : op->in.cols;
    memset(op->scales, 0, (size_t)lines * sizeof *op->scales);
    job.measuring = true;
    job.cast.counts = NULL;
    pool_run(job.cpu->pool, operand_task, &job, job.panels.tasks);
    for (int64_t i = 0; i < lines; i++)
        op->scales[i] = operand_block_scale(&op->how, job.largest, float_bits(op->scales[i]), 1).unit;
}

void cpu_cast_operand(Backend *backend, const OperandCast *op) {
    const OperandFormat *how = &op->how;
    OperandJob job = {
        .cpu = as_cpu(backend),
        .op = op,
        .height = how->block && (op->axis == SUM_OVER_ROWS || how->square) ? how->block : SHORT_PANEL,
        .across = ceil_div(op->in.cols, WIDTH),
        .cast = op->out.cast,
        .tensor_scale = 1,
        .largest = format_largest(how->format),
        .limits = cast_limits(how->format),
        .key = how->stochastic ? random_key(op->key, (uint64_t)*op->counter) : 0,
    };
    job.panels = split_rows(ceil_div(op->in.rows, job.height) * job.across, job.height * WIDTH);
    if (how->scaling == SCALING_ROW) choose_line_scales(job);
    if (op->out.scale) {
        CastCounts own = {0};
        OperandJob trial = job;
        trial.measuring = true;
        trial.cast.counts = &own;
        if (!delayed_scale_ready(op->out.scale))
            pool_run(job.cpu->pool, operand_task, &trial, job.panels.tasks);
        job.tensor_scale = delayed_scale_choose(op->out.scale, own.amax_bits);
        op->out.scale->inverse_scale = 1 / job.tensor_scale;
    }
    pool_run(job.cpu->pool, operand_task, &job, job.panels.tasks);
}

// These kernels dequantize packed weights to fp32, and round fp32 weights to their quantization levels.
#include "kernels/cpu/vector/packed.h"

#include "kernels/cpu/vector/gemm.h"
#include "kernels/cpu/vector/operations.h"

// Dequantizes LANES outputs from `col` on, for the inputs from `k` up to `end`.
INLINE void unpack_lanes(const CodeKind kind, float *to, const PackedMatrix *m, int64_t k, int64_t end,
                         int64_t col) {
    for (int64_t group = k / m->group; k < end; group++) {
        const int64_t at = packed_level_index(m, group, col);
        const vfloat scales = vload_scales(m, at),
                     zeros = __builtin_convertvector(vload_zeros(m, at), vfloat);
        const uint32_t *words = m->words + packed_word_index(m, group, col);
        const int per_word = codes_per_word(kind);
        const int64_t first = group * m->group, stop = min_i64(end, first + m->group);
        for (int64_t word = (k - first) / per_word; k < stop; word++) {
            const vuint codes = vload_words(words + word * PANEL);
            UNROLLED for (int place = 0; place < per_word; place++) {
                if (first + word * per_word + place != k || k == stop) continue;
                vstore(to, scales * (vcode_at(kind, codes, place) * place_factor(kind, place) - zeros) *
                               m->input_scales[k]);
                k++;
                to += NR;
            }
        }
    }
}

void unpack_panels(float *panels, const PackedMatrix *m, int64_t k, int64_t col, int64_t depth,
                   int64_t cols) {
    for (int64_t c = 0; c < round_up(cols, NR); c += LANES)
        WITH_CODES(m->kind, unpack_lanes, panels + c / NR * panel_floats(depth) + c % NR, m, k, k + depth,
                   col + c)
}

typedef struct {
    const WeightRounding *op;
    RowSplit outputs;
} RoundingJob;

static void rounding_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const RoundingJob *job = argument;
    const WeightRounding *op = job->op;
    const int64_t group = op->packing.group ? op->packing.group : op->inputs;
    for (int64_t k = 0; k < op->inputs; k += group) {
        for (int64_t n = split_begin(job->outputs, task); n < split_end(job->outputs, task); n++) {
            const int64_t at = k * op->input_step + n * op->output_step;
            round_group(op->out + at, op->in + at, min_i64(group, op->inputs - k), op->input_step,
                        &op->packing);
        }
    }
}

void cpu_round_weights(Backend *backend, const WeightRounding *op) {
    const RoundingJob job = {op, split_rows(op->outputs, op->inputs)};
    pool_run(as_cpu(backend)->pool, rounding_task, &job, job.outputs.tasks);
}

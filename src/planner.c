#include "src/planner.h"

SiteFormats formats_at(const Planner *p, const char *prefix, const char *role) {
    SiteFormats formats = recipe_site(p->model->recipe, &p->model->config, prefix, role);
    if (format_bytes(formats.stored) == 1)
        formats.stored = format_in_fp32(formats.stored); // fp8 is for operands
    formats.operand.floor_unit = p->model->options.floor_units;
    return formats;
}

static CastCounts *plan_counts(Planner *p, const char *role, bool saturates, int64_t scale_index) {
    const int64_t index = p->site_count++;
    if (!placing(p)) return NULL;
    SiteState *site = &p->model->state.sites[index];
    const SiteState initial = {.of_gradient = strncmp(role, "grad_", 5) == 0,
                               .of_parameter = strcmp(role, "weight") == 0 || strcmp(role, "bias") == 0,
                               .saturates = saturates,
                               .scale_index = (int32_t)scale_index};
    p->backend->upload(p->backend, site, &initial, sizeof initial);
    return &site->counts;
}

Cast plan_cast(Planner *p, const char *prefix, const char *role) {
    const Format format = formats_at(p, prefix, role).stored;
    return (Cast){format, format == FORMAT_FP32 ? NULL : plan_counts(p, role, false, -1)};
}

Tensor plan_tensor(Planner *p, Cast cast, int64_t rows, int64_t cols, SharedKind kind) {
    const int64_t bytes = saturating_multiply(rows, cols * format_bytes(cast.format));
    if (kind == PRIVATE) return tensor_of(arena_take(p->arena, bytes, 1), rows, cols, cast);
    p->model->shared_bytes[kind] = max_i64(p->model->shared_bytes[kind], bytes);
    return tensor_of(p->shared[kind], rows, cols, cast);
}

static DelayedScale *plan_scale(Planner *p, const Quantizer *how, const char *site) {
    const int64_t index = p->scale_count++;
    const ModelOptions *o = &p->model->options;
    const bool delayed = how->scaling == SCALING_DELAYED;
    snprintf(p->model->scaled_sites[index], sizeof *p->model->scaled_sites, "%s", delayed ? site : "");
    if (!placing(p)) return NULL;
    const DelayedScale initial = {.dequantize = 1,
                                  .ceiling = ldexpf(quantizer_ceiling(how), delayed ? -o->amax_margin : 0),
                                  .length = delayed ? o->amax_history : 0};
    p->backend->upload(p->backend, &p->model->state.scales[index], &initial, sizeof initial);
    return &p->model->state.scales[index];
}

static Tensor plan_quantized(Planner *p, const MatmulInput *input, const char *site, const char *role,
                             SummedAxis axis, SharedKind kind) {
    const Quantizer *how = &input->how;
    const bool scaled = quantizer_has_tensor_scale(how);
    const Cast cast = {quantizer_is_plain_fp8(how) ? how->format : quantizer_container(how),
                       plan_counts(p, role, true, scaled ? p->scale_count : -1)};
    Tensor t = plan_tensor(p, cast, input->source.rows, input->source.cols, kind);
    if (scaled) t.scale = plan_scale(p, how, site);
    if (how->block && p->backend->multiplies_blocks(p->backend, how)) {
        const int64_t units = axis == SUM_OVER_COLS ? t.rows * ceil_div(t.cols, how->block)
                                                    : t.cols * ceil_div(t.rows, how->block);
        t.units = (BlockUnits){ARENA_ARRAY(p->arena, float, units), how->format, how->block, how->square};
    }
    return t;
}

static uint64_t key_of(uint64_t seed, const char *site) {
    uint64_t key = random_key(seed, STREAM_ROUNDING);
    for (const char *c = site; *c; c++) key = random_bits(key, (uint8_t)*c);
    return key;
}

MatmulInput plan_operands(Planner *p, Tensor source, const char *prefix, const char *role, SharedKind kind,
                          SharedKind rows_kind) {
    const SiteFormats formats = formats_at(p, prefix, role);
    if (!formats.quantized) return plain_input(source, source);
    char site[56], along_rows[64];
    snprintf(site, sizeof site, "%s.%s", prefix, role);
    snprintf(along_rows, sizeof along_rows, "%s.rows", site);
    MatmulInput input = {.source = source,
                         .quantized = true,
                         .how = formats.operand,
                         .key = key_of(p->model->options.seed, site)};
    const bool two_casts = input.how.block || input.how.hadamard;
    const bool transposed = quantizer_is_plain_fp8(&input.how) && p->backend->transposes_fp8;
    Tensor *first = &input.along[SUM_OVER_COLS];
    *first = plan_quantized(p, &input, site, role, SUM_OVER_COLS, two_casts || transposed ? kind : rows_kind);
    if (transposed)
        first->transposed =
            plan_tensor(p, first->cast, padded_depth(source.rows), source.cols, rows_kind).data;
    input.along[SUM_OVER_ROWS] =
        two_casts ? plan_quantized(p, &input, along_rows, role, SUM_OVER_ROWS, rows_kind) : *first;
    const bool native = input.how.block ? p->backend->multiplies_blocks(p->backend, &input.how)
                                        : first->cast.format == input.how.format &&
                                              !p->backend->emulates(p->backend, input.how.format);
    p->model->emulated_operands += !native;
    return input;
}

#include "src/model/planner.h"

SiteFormats formats_at(const Planner *p, const char *prefix, const char *role) {
    SiteFormats formats = recipe_site(p->model->recipe, &p->model->config, prefix, role);
    if (format_bytes(formats.stored) == 1)
        formats.stored = format_in_fp32(formats.stored); // fp8 is for operands
    formats.operand.floor_block_scale = p->model->options.floor_units;
    return formats;
}

// Takes the site with no more than its figures filled in.
static CastCounts *plan_site(Planner *p, const char *prefix, const char *role, Site site,
                             int64_t scale_index) {
    const int64_t index = p->site_count++;
    snprintf(site.name, sizeof site.name, "%s.%s", prefix, role);
    site.role_start = (int)strlen(prefix) + 1;
    site.format = (Format)(site.format & ~FORMAT_IN_FP32_FLAG);
    if (!placing(p)) return NULL;
    SiteState *state = &p->model->state.sites[index];
    if (site.parameter.data) site.parameter.cast.counts = &state->counts;
    p->model->sites[index] = site;
    const bool of_parameter = strcmp(role, "weight") == 0 || strcmp(role, "bias") == 0;
    const SiteState initial = {.of_gradient = strncmp(role, "grad_", 5) == 0,
                               .of_parameter = of_parameter,
                               .saturates = site.second ||
                                            (format_specials(site.format) == SPECIALS_NONE && !of_parameter),
                               .scale_index = (int32_t)scale_index,
                               .format = site.format,
                               .has_blocks = site.scaling >= SCALING_BLOCK};
    p->backend->upload(p->backend, state, &initial, sizeof initial);
    return &state->counts;
}

Cast plan_cast(Planner *p, const char *prefix, const char *role, double per_token, int64_t per_pass) {
    const Site site = {
        .format = formats_at(p, prefix, role).stored, .per_token = per_token, .per_pass = (double)per_pass};
    return (Cast){site.format, plan_site(p, prefix, role, site, -1)};
}

void plan_uncast_parameter(Planner *p, Tensor source, const char *role) {
    const Site site = {
        .format = source.cast.format, .per_pass = (double)(source.rows * source.cols), .parameter = source};
    plan_site(p, p->parameter.prefix, role, site, -1);
}

static void *plan_bytes(Planner *p, int64_t bytes, SharedKind kind) {
    const bool read_on_side_stream =
        kind >= SHARED_GRAD_BRANCH && p->model->uses_side_stream; // so it has to last
    if (kind == PRIVATE || read_on_side_stream) return arena_take(p->arena, bytes, 1);
    if (kind >= SHARED_GRAD_BRANCH && p->model->options.forward_only) return NULL;
    Arena region = {p->shared[kind], kind == SHARED_LAYER ? p->layer_used : 0};
    void *data = arena_take(&region, bytes, 1);
    if (kind == SHARED_LAYER) p->layer_used = region.used;
    p->model->shared_bytes[kind] = max_i64(p->model->shared_bytes[kind], region.used);
    return data;
}

Tensor plan_tensor(Planner *p, Cast cast, int64_t rows, int64_t cols, SharedKind kind) {
    const int64_t bytes = saturating_multiply(rows, cols * format_bytes(cast.format));
    return tensor_of(plan_bytes(p, bytes, kind), rows, cols, cast);
}

static DelayedScale *plan_scale(Planner *p, const OperandFormat *how, const char *site) {
    const int64_t index = p->scale_count++;
    const ModelOptions *o = &p->model->options;
    const bool delayed = how->scaling == SCALING_DELAYED;
    snprintf(p->model->scaled_sites[index], sizeof *p->model->scaled_sites, "%s", delayed ? site : "");
    if (!placing(p)) return NULL;
    const DelayedScale initial = {.inverse_scale = 1,
                                  .ceiling = ldexpf(operand_ceiling(how), delayed ? -o->amax_margin : 0),
                                  .length = delayed ? o->amax_history : 0};
    p->backend->upload(p->backend, &p->model->state.scales[index], &initial, sizeof initial);
    return &p->model->state.scales[index];
}

static Tensor plan_operand_cast(Planner *p, const MatmulInput *input, const char *prefix, const char *role,
                                SummedAxis axis, SharedKind kind) {
    const OperandFormat *how = &input->how;
    const bool scaled = operand_has_tensor_scale(how);
    const Site second = {.format = how->format, .scaling = how->scaling, .second = true};
    const Cast cast = {operand_is_plain_fp8(how) ? how->format : operand_storage_format(how),
                       plan_site(p, prefix, role, second, scaled ? p->scale_count : -1)};
    char site[64];
    snprintf(site, sizeof site, "%s.%s%s", prefix, role, axis == SUM_OVER_ROWS ? ".rows" : "");
    Tensor t = tensor_of(NULL, input->source.rows, input->source.cols, cast);
    const int64_t depth = axis == SUM_OVER_COLS ? t.cols : t.rows,
                  lines = axis == SUM_OVER_COLS ? t.rows : t.cols;
    const int64_t code_bytes = how->block ? p->backend->block_code_bytes(p->backend, how, lines, depth) : 0;
    if (code_bytes) t.blocks = (Blocks){how->format, how->block, how->square};
    t.data = code_bytes ? plan_bytes(p, code_bytes, kind) : plan_tensor(p, cast, t.rows, t.cols, kind).data;
    if (scaled) t.scale = plan_scale(p, how, site);
    return t;
}

static uint64_t key_of(uint64_t seed, const char *site) {
    uint64_t key = random_key(seed, STREAM_ROUNDING);
    for (const char *c = site; *c; c++) key = random_bits(key, (uint8_t)*c);
    return key;
}

MatmulInput plan_operands(Planner *p, Tensor source, const char *prefix, const char *role,
                          const MatmulKind matmuls[2], SharedKind kind, SharedKind rows_kind) {
    const SiteFormats formats = formats_at(p, prefix, role);
    MatmulInput input = plain_input(source, source);
    if (!formats.quantized) return input;
    char site[64];
    snprintf(site, sizeof site, "%s.%s", prefix, role);
    input.quantized = true;
    input.how = formats.operand;
    input.key = key_of(p->model->options.seed, site);
    const bool for_cols = formats.quantized & matmuls[SUM_OVER_COLS],
               for_rows = formats.quantized & matmuls[SUM_OVER_ROWS];
    const bool shared = for_cols && for_rows && !input.how.block && !input.how.hadamard;
    const bool transposed = for_rows && operand_is_plain_fp8(&input.how) && p->backend->transposes_fp8;
    Tensor *cols = &input.along[SUM_OVER_COLS], *rows = &input.along[SUM_OVER_ROWS];
    if (for_cols)
        *cols = plan_operand_cast(p, &input, prefix, role, SUM_OVER_COLS,
                                  shared && !transposed ? rows_kind : kind);
    if (for_rows)
        *rows =
            shared ? *cols
                   : plan_operand_cast(p, &input, prefix, role, SUM_OVER_ROWS, transposed ? kind : rows_kind);
    if (transposed)
        rows->transposed = plan_tensor(p, rows->cast, padded_depth(source.rows), source.cols, rows_kind).data;
    if (shared) *cols = *rows;
    const Tensor *first = for_cols ? cols : rows;
    const bool native = input.how.block ? first->blocks.size != 0
                                        : first->cast.format == input.how.format &&
                                              !p->backend->emulates(p->backend, input.how.format);
    p->model->emulated_operands += !native;
    return input;
}

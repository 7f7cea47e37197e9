// Gives every tensor of the model its format, from the recipe, and its place in the arena.
#include <stdlib.h>

#include "src/files.h"
#include "src/model.h"

typedef struct {
    Model *model;
    Arena *arena;
    Backend *backend;
    Parameter parameter; // the latest one taken from the table
    void *shared[SHARED_KINDS];
    int64_t site_count, scale_count, copy_count;
} Planner;

#define PRIVATE SHARED_KINDS // in place of a kind: the tensor has memory of its own

void model_create(Model *model, const ModelConfig *config, const Recipe *recipe, int64_t max_sequences,
                  Format weights_format, int64_t padded_count) {
    const size_t most_per_kind = 12 * ((size_t)config->layers + 1); // parameters, or operands
    *model = (Model){
        .config = *config,
        .recipe = recipe,
        .max_rows = max_sequences * config->context,
        .parameter_count = parameter_total(config),
        .weights = tensor_of(NULL, 1, padded_count, (Cast){weights_format, NULL}),
        .layers = allocate((size_t)config->layers, sizeof(Layer)),
        .casts = allocate(most_per_kind, sizeof *model->casts),
        .scaled_sites = allocate(most_per_kind, sizeof *model->scaled_sites),
    };
}

void model_destroy(Model *model) {
    free(model->layers);
    free(model->casts);
    free(model->scaled_sites);
}

int64_t model_state_bytes(const Model *model) {
    return round_up(sizeof(StepState), ARENA_ALIGNMENT) +
           model->state.site_count * (int64_t)sizeof(SiteState);
}

Extents model_extents(const Model *model) {
    const ModelConfig *c = &model->config;
    return (Extents){model->max_rows, c->context, c->width, c->heads, c->vocab, 4 * c->width};
}

static bool placing(const Planner *p) { return p->arena->base != NULL; }

static SiteFormats formats_at(const Planner *p, const char *prefix, const char *role) {
    char site[96];
    snprintf(site, sizeof site, "%s.%s", prefix, role);
    return recipe_site(p->model->recipe, site);
}

// Every narrow cast gets counters of its own.
static Cast counted_cast(Planner *p, Format format, const char *role, int64_t scale_index) {
    if (format == FORMAT_FP32) return (Cast){format, NULL};
    const int64_t index = p->site_count++;
    if (!placing(p)) return (Cast){format, NULL};
    SiteState *site = &p->model->state.sites[index];
    const SiteState initial = {.of_gradient = strncmp(role, "grad_", 5) == 0,
                               .of_parameter = strcmp(role, "weight") == 0 || strcmp(role, "bias") == 0,
                               .scale_index = (int32_t)scale_index};
    p->backend->upload(p->backend, site, &initial, sizeof initial);
    return (Cast){format, &site->counts};
}

static Cast plan_cast(Planner *p, const char *prefix, const char *role) {
    return counted_cast(p, formats_at(p, prefix, role).stored, role, -1);
}

static Tensor plan_tensor(Planner *p, Cast cast, int64_t rows, int64_t cols, SharedKind kind) {
    const int64_t bytes = saturating_multiply(rows, cols * format_bytes(cast.format));
    if (kind == PRIVATE) return tensor_of(arena_take(p->arena, bytes, 1), rows, cols, cast);
    p->model->shared_bytes[kind] = max_i64(p->model->shared_bytes[kind], bytes);
    return tensor_of(p->shared[kind], rows, cols, cast);
}

static Tensor plan_activation(Planner *p, const char *prefix, const char *role, int64_t cols,
                              SharedKind kind) {
    return plan_tensor(p, plan_cast(p, prefix, role), p->model->max_rows, cols, kind);
}

// Values that are rounded on their way into something else, and never stored.
static Tensor plan_unstored(Planner *p, const char *prefix, const char *role, int64_t cols) {
    return tensor_of(NULL, p->model->max_rows, cols, plan_cast(p, prefix, role));
}

// Adds the quantized copy, where the recipe scales the site, and that one's transposed copy where it pays.
static MatmulInput plan_operand(Planner *p, Tensor source, const char *prefix, const char *role,
                                SharedKind kind, SharedKind transposed_kind) {
    const SiteFormats formats = formats_at(p, prefix, role);
    if (formats.scaling == SCALING_NONE) return (MatmulInput){source, source};
    const int64_t index = p->scale_count++;
    snprintf(p->model->scaled_sites[index], sizeof *p->model->scaled_sites, "%s.%s", prefix, role);
    Tensor operand =
        plan_tensor(p, counted_cast(p, formats.operand, role, index), source.rows, source.cols, kind);
    if (p->backend->transposes_fp8)
        operand.transposed =
            plan_tensor(p, operand.cast, padded_depth(source.rows), source.cols, transposed_kind).data;
    if (placing(p)) {
        operand.scale = &p->model->state.scales[index];
        const DelayedScale initial = {.dequantize = 1, .format = formats.operand};
        p->backend->upload(p->backend, operand.scale, &initial, sizeof initial);
    }
    return (MatmulInput){source, operand};
}

// The next row of the parameter table. The plan takes them in the table's order.
static Tensor next_parameter(Planner *p, float **gradient) {
    const Parameter *row = &p->parameter;
    parameter_next(&p->parameter, &p->model->config);
    *gradient = placing(p) ? p->model->gradients + row->offset : NULL;
    const Tensor *all = &p->model->weights;
    return tensor_of(placing(p) ? tensor_at(all, 0, row->offset) : NULL, row->rows, row->cols, all->cast);
}

static MatmulInput add_cast(Planner *p, MatmulInput cast) {
    const Tensor *t = &cast.operand;
    const int64_t copies = format_bytes(t->cast.format) == 1 && p->backend->transposes_fp8 ? 2 : 1;
    p->model->cast_bytes += copies * t->rows * t->cols * format_bytes(t->cast.format);
    return p->model->casts[p->model->cast_count++] = cast;
}

// A parameter is rounded once, from the model's weights, whichever kind of cast it gets.
static MatmulInput plan_cast_parameter(Planner *p, const char *role, float **gradient) {
    const Tensor source = next_parameter(p, gradient);
    const char *prefix = p->parameter.prefix;
    const SiteFormats formats = formats_at(p, prefix, role);
    if (formats.scaling != SCALING_NONE)
        return add_cast(p, plan_operand(p, source, prefix, role, PRIVATE, PRIVATE));
    if (formats.stored == source.cast.format) return (MatmulInput){source, source};
    const Tensor copy = plan_tensor(p, plan_cast(p, prefix, role), source.rows, source.cols, PRIVATE);
    if (source.cast.format == FORMAT_FP32) {
        const NarrowCopy entry = {p->parameter.offset, parameter_size(&p->parameter), copy.data,
                                  formats.stored};
        if (placing(p))
            p->backend->upload(p->backend, &p->model->copies[p->copy_count], &entry, sizeof entry);
        p->copy_count++;
    }
    return add_cast(p, (MatmulInput){source, copy});
}

// The embeddings and the norms read fp32.
static const float *plan_wide_parameter(Planner *p, float **gradient) {
    const Tensor source = next_parameter(p, gradient);
    if (source.cast.format == FORMAT_FP32) return source.data;
    const Tensor wide = plan_tensor(p, (Cast){FORMAT_FP32, NULL}, source.rows, source.cols, PRIVATE);
    return add_cast(p, (MatmulInput){source, wide}).operand.data;
}

static Norm plan_norm(Planner *p) {
    const int64_t rows = p->model->max_rows;
    Norm norm;
    norm.weight = plan_wide_parameter(p, &norm.dweight);
    norm.bias = plan_wide_parameter(p, &norm.dbias);
    norm.input = ARENA_ARRAY(p->arena, float, saturating_multiply(rows, p->model->config.width));
    norm.mean = ARENA_ARRAY(p->arena, float, rows);
    norm.rstd = ARENA_ARRAY(p->arena, float, rows);
    return norm;
}

// How a linear layer is wired in.
enum {
    KEEPS_INPUT = 1 << 0, // something else reads its input in the backward pass
    AFTER_GELU = 1 << 1,  // its input gradient goes straight through GELU's derivative
    ENDS_BRANCH = 1 << 2, // its output is added to the residual stream
    MAKES_LOGITS = 1 << 3,
};

static Tensor plan_grad_output(Planner *p, const char *prefix, const Tensor *output, unsigned wiring) {
    const Cast cast = plan_cast(p, prefix, "grad_output");
    const int64_t rows = output->rows, cols = output->cols;
    if ((wiring & ENDS_BRANCH) && cast.format == FORMAT_FP32)
        return fp32_tensor(p->model->dresidual, rows, cols);
    if ((wiring & MAKES_LOGITS) && cast.format == output->cast.format)
        return tensor_of(output->data, rows, cols, cast);
    return plan_tensor(p, cast, rows, cols, wiring & ENDS_BRANCH ? SHARED_GRAD_BRANCH : SHARED_GRAD_WIDE);
}

static Linear plan_linear(Planner *p, unsigned wiring) {
    Linear l = {.out_major = wiring & MAKES_LOGITS};
    l.weight = plan_cast_parameter(p, "weight", &l.dweight);
    l.bias = plan_cast_parameter(p, "bias", &l.dbias);
    const char *prefix = p->parameter.prefix;
    const int64_t in = p->parameter.fan_in, out = p->parameter.cols;

    const bool input_is_brief =
        formats_at(p, prefix, "input").scaling != SCALING_NONE && !(wiring & KEEPS_INPUT);
    const Tensor input = plan_activation(p, prefix, "input", in, input_is_brief ? SHARED_INPUT : PRIVATE);
    l.input = plan_operand(p, input, prefix, "input", p->backend->transposes_fp8 ? SHARED_OPERAND : PRIVATE,
                           PRIVATE);
    l.output = wiring & ENDS_BRANCH ? plan_unstored(p, prefix, "output", out)
                                    : plan_activation(p, prefix, "output", out, PRIVATE);

    l.grad_output = plan_operand(p, plan_grad_output(p, prefix, &l.output, wiring), prefix, "grad_output",
                                 SHARED_GRAD_OPERAND, SHARED_GRAD_TRANSPOSED);
    l.grad_input = wiring & AFTER_GELU ? plan_unstored(p, prefix, "grad_input", in)
                                       : plan_activation(p, prefix, "grad_input", in, SHARED_GRAD_INPUT);
    l.grad_weight = plan_cast(p, prefix, "grad_weight");
    l.grad_bias = plan_cast(p, prefix, "grad_bias");
    return l;
}

static void plan_attention(Planner *p, Layer *layer, int number) {
    const ModelConfig *c = &p->model->config;
    char prefix[32];
    snprintf(prefix, sizeof prefix, "h.%d.attn", number);
    layer->attn_input = layer->qkv.output;
    layer->attn_grad_input = layer->qkv.grad_output.source;
    layer->logsumexp = ARENA_ARRAY(p->arena, float, saturating_multiply(p->model->max_rows, c->heads));
    layer->probs = plan_cast(p, prefix, "probs");
    layer->grad_scores = plan_cast(p, prefix, "grad_scores");
    if (!c->qk_norm) return;
    snprintf(prefix, sizeof prefix, "h.%d.attn.qk_norm", number);
    layer->attn_input = plan_activation(p, prefix, "output", 3 * c->width, PRIVATE);
    layer->attn_grad_input = plan_activation(p, prefix, "grad_output", 3 * c->width, SHARED_GRAD_NORMED);
}

static void plan_layers(Planner *p) {
    Model *m = p->model;
    m->wte = plan_wide_parameter(p, &m->dwte);
    m->wpe = plan_wide_parameter(p, &m->dwpe);
    for (int i = 0; i < m->config.layers; i++) {
        Layer *layer = &m->layers[i];
        layer->ln_1 = plan_norm(p);
        layer->qkv = plan_linear(p, 0);
        plan_attention(p, layer, i);
        layer->attn_proj = plan_linear(p, KEEPS_INPUT | ENDS_BRANCH);
        layer->ln_2 = plan_norm(p);
        layer->fc = plan_linear(p, 0);
        layer->mlp_proj = plan_linear(p, AFTER_GELU | ENDS_BRANCH);
    }
    m->ln_f = plan_norm(p);
    m->head = plan_linear(p, MAKES_LOGITS);
}

// What the layers point into. Its sizes are known only once they have been measured.
static void plan_common(Planner *p) {
    Model *m = p->model;
    m->state.step = ARENA_ARRAY(p->arena, StepState, 1);
    m->state.sites = ARENA_ARRAY(p->arena, SiteState, m->state.site_count);
    m->state.scales = ARENA_ARRAY(p->arena, DelayedScale, m->scale_count);
    m->copies = ARENA_ARRAY(p->arena, NarrowCopy, m->copy_count);
    m->weights.data = arena_take(p->arena, m->weights.cols, format_bytes(m->weights.cast.format));
    m->gradients = ARENA_ARRAY(p->arena, float, m->weights.cols);
    m->dresidual = ARENA_ARRAY(p->arena, float, saturating_multiply(m->max_rows, m->config.width));
    for (int kind = 0; kind < SHARED_KINDS; kind++)
        p->shared[kind] = arena_take(p->arena, m->shared_bytes[kind], 1);
}

void model_plan(Model *model, Arena *arena, Backend *backend) {
    Planner p = {.model = model, .arena = arena, .backend = backend};
    model->cast_count = model->cast_bytes = 0;
    if (placing(&p)) plan_common(&p);
    plan_layers(&p);
    model->state.site_count = p.site_count;
    model->scale_count = p.scale_count;
    model->copy_count = p.copy_count;
    if (!placing(&p)) plan_common(&p);
}

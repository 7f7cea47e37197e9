// Gives every tensor of the model its format, from the recipe, and its place in the arena.
#include <stdlib.h>

#include "src/base/files.h"
#include "src/model/planner.h"
#include "src/storage/quantized_file.h"

ModelOptions model_options_of(const Settings *s, int64_t max_rows) {
    return (ModelOptions){
        .max_rows = max_rows,
        .seed = (uint64_t)s->seed,
        .amax_history = (int)s->amax_history,
        .amax_margin = (int)s->amax_margin,
        .floor_units = strcmp(s->scale_rounding, "floor") == 0,
        .logit_rows = s->logit_rows,
        .recompute = s->recompute,
    };
}

void model_create(Model *model, const ModelConfig *config, const Recipe *recipe,
                  const ModelOptions *options) {
    const size_t parameters = (size_t)parameter_tensors(config) + 1; // at most twice as many casts and scales
    *model = (Model){
        .config = *config,
        .recipe = recipe,
        .options = *options,
        .max_rows = options->max_rows,
        .parameter_count = parameter_total(config),
        .weights = tensor_of(NULL, 1, options->padded_count, (Cast){options->weights_format, NULL}),
        .layers = allocate((size_t)config->layers, sizeof(Layer)),
        .packed = allocate(parameters, sizeof *model->packed),
        .casts = allocate(2 * parameters, sizeof *model->casts),
        .scaled_sites = allocate(2 * parameters, sizeof *model->scaled_sites),
    };
}

void model_destroy(Model *model) {
    free(model->layers);
    free(model->packed);
    free(model->casts);
    free(model->sites);
    free(model->scaled_sites);
}

int64_t model_state_bytes(const Model *model) {
    return round_up(sizeof(StepState), ARENA_ALIGNMENT) +
           model->state.site_count * (int64_t)sizeof(SiteState);
}

Extents model_extents(const Model *model) {
    const ModelConfig *c = &model->config;
    return (Extents){
        model->max_rows,        c->context, c->width, c->heads, model->padded_vocab, 4 * c->width,
        model->uses_side_stream};
}

static Tensor plan_activation(Planner *p, const char *prefix, const char *role, int64_t cols,
                              SharedKind kind) {
    return plan_tensor(p, plan_cast(p, prefix, role, (double)cols, 0), p->model->max_rows, cols, kind);
}

// Values that are rounded on their way into something else, and never stored.
static Tensor plan_unstored(Planner *p, const char *prefix, const char *role, int64_t cols) {
    return tensor_of(NULL, p->model->max_rows, cols, plan_cast(p, prefix, role, (double)cols, 0));
}

// The next row of the parameter table. The plan takes them in the table's order.
static Tensor next_parameter(Planner *p, float **gradient) {
    const Parameter *row = &p->parameter;
    parameter_next(&p->parameter, &p->model->config);
    *gradient = p->model->gradients ? p->model->gradients + row->offset : NULL;
    const Tensor *all = &p->model->weights;
    if (row->packing.kind) p->model->packed[row->number] = packed_plan(&p->model->config, row, p->arena);
    return tensor_of(placing(p) && !row->packing.kind ? tensor_at(all, 0, row->offset) : NULL, row->rows,
                     row->cols, all->cast);
}

static MatmulInput add_cast(Planner *p, MatmulInput cast, int64_t bytes_each) {
    p->model->cast_bytes += bytes_each * parameter_size(&p->parameter);
    return p->model->casts[p->model->cast_count++] = cast;
}

// The parameter in its stored format: the master itself, or a copy. The head's are padded to `padded_vocab`
// outputs with zeros, which no cast touches.
static Tensor plan_stored_parameter(Planner *p, Tensor source, const char *role, bool of_head) {
    const char *prefix = p->parameter.prefix;
    const Format format = formats_at(p, prefix, role).stored;
    const int64_t size = parameter_size(&p->parameter),
                  padding = of_head ? p->model->padded_vocab - p->model->config.vocab : 0;
    const bool uncast = format == source.cast.format, is_vector = p->parameter.rank == 1;
    if (uncast) plan_uncast_parameter(p, source, role);
    if (uncast && !padding) return source;
    const Tensor copy = plan_tensor(p, uncast ? (Cast){format, NULL} : plan_cast(p, prefix, role, 0, size),
                                    source.rows + (is_vector ? 0 : padding),
                                    source.cols + (is_vector ? padding : 0), PRIVATE);
    if (is_16_bit_copy(&source, &copy)) {
        const WeightCopy entry = {p->parameter.offset, size, copy.data, format};
        if (placing(p))
            p->backend->upload(p->backend, &p->model->copies[p->copy_count], &entry, sizeof entry);
        p->copy_count++;
    }
    add_cast(p, plain_input(source, tensor_of(copy.data, source.rows, source.cols, copy.cast)),
             format_bytes(format));
    return copy;
}

// For quantization-aware training: both matmuls read the levels, and the gradient goes straight to the
// master.
static MatmulInput plan_rounded_weight(Planner *p, Tensor source, Packing packing, bool out_major) {
    plan_uncast_parameter(p, source, "weight");
    MatmulInput weight =
        plain_input(source, plan_tensor(p, (Cast){FORMAT_FP32, NULL}, source.rows, source.cols, PRIVATE));
    weight.packing = packing;
    weight.out_major = out_major;
    p->model->emulated_operands++;
    return add_cast(p, weight, sizeof(float));
}

// A weight is rounded once, from the master, whichever kind of cast a matmul reads.
static MatmulInput plan_weight(Planner *p, Tensor source, bool out_major) {
    const char *prefix = p->parameter.prefix;
    const Packing packing = formats_at(p, prefix, "weight").packing;
    if (packing.kind) return plan_rounded_weight(p, source, packing, out_major);
    const MatmulKind matmuls[] = {out_major ? MATMUL_FORWARD : MATMUL_GRAD_INPUT,
                                  out_major ? MATMUL_GRAD_INPUT : MATMUL_FORWARD};
    const unsigned quantized = formats_at(p, prefix, "weight").quantized;
    Tensor stored = source;
    if (quantized == (MATMUL_FORWARD | MATMUL_GRAD_INPUT))
        plan_uncast_parameter(p, source, "weight");
    else
        stored = plan_stored_parameter(p, source, "weight", out_major);
    if (!quantized) return plain_input(source, stored);

    const int64_t before = p->arena->used;
    MatmulInput weight = plan_operands(p, source, prefix, "weight", matmuls, PRIVATE, PRIVATE);
    p->model->cast_bytes += p->arena->used - before;
    add_cast(p, weight, 0);
    for (int axis = 0; axis < 2; axis++)
        if (!(quantized & matmuls[axis])) weight.along[axis] = stored;
    return weight;
}

// The embeddings and the norms read fp32.
static const float *plan_fp32_parameter(Planner *p, Tensor source) {
    if (source.cast.format == FORMAT_FP32) return source.data;
    const Tensor wide = plan_tensor(p, (Cast){FORMAT_FP32, NULL}, source.rows, source.cols, PRIVATE);
    return add_cast(p, plain_input(source, wide), sizeof(float)).along[0].data;
}

static Norm plan_norm(Planner *p, SharedKind input_kind) {
    const int64_t rows = p->model->max_rows;
    Norm norm;
    norm.weight = plan_fp32_parameter(p, next_parameter(p, &norm.dweight));
    norm.bias = plan_fp32_parameter(p, next_parameter(p, &norm.dbias));
    norm.residual = plan_cast(p, p->parameter.prefix, "residual", (double)p->model->config.width, 0);
    norm.grad_residual =
        plan_cast(p, p->parameter.prefix, "grad_residual", (double)p->model->config.width, 0);
    norm.input = plan_tensor(p, (Cast){FORMAT_FP32, NULL}, rows, p->model->config.width, input_kind).data;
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

static Tensor plan_grad_output(Planner *p, const char *prefix, const Tensor *output, int64_t outputs,
                               unsigned wiring) {
    const int64_t rows = output->rows, cols = output->cols;
    const Cast cast = plan_cast(p, prefix, "grad_output", (double)outputs, 0);
    if ((wiring & ENDS_BRANCH) && cast.format == FORMAT_FP32)
        return tensor_of(p->model->dresidual, rows, cols, cast);
    if ((wiring & MAKES_LOGITS) && cast.format == output->cast.format)
        return tensor_of(output->data, rows, cols, cast);
    return plan_tensor(p, cast, rows, cols, wiring & ENDS_BRANCH ? SHARED_GRAD_BRANCH : SHARED_GRAD_WIDE);
}

// The rows of a pass go through the head in equal chunks.
static int64_t logit_rows(const Planner *p) {
    const Model *m = p->model;
    const int64_t most =
        m->options.logit_rows ? m->options.logit_rows : ceil_div(p->backend->logits_at_once, m->config.vocab);
    const int64_t each = ceil_div(m->max_rows, ceil_div(m->max_rows, most));
    return min_i64(min_i64(most, m->max_rows), round_up(each, p->backend->logits_multiple));
}

// Padding would shift a quantizer's random numbers, and cost a 32-bit weight a copy that it can do without.
static int64_t padded_vocab(const Planner *p) {
    const ModelConfig *c = &p->model->config;
    const SiteFormats weight = formats_at(p, "lm_head", "weight");
    const bool pads = format_bytes(weight.stored) == 2 && !weight.quantized && !weight.packing.kind &&
                      !c->embedding.kind && !formats_at(p, "lm_head", "grad_output").quantized;
    return round_up(c->vocab, pads ? p->backend->logits_multiple : 1);
}

// All of a linear layer but its parameters, which `l` has already.
static Linear plan_activations(Planner *p, Linear l, const char *prefix, unsigned wiring) {
    const Tensor *weight = &l.weight.source;
    const int64_t in = l.out_major ? weight->cols : weight->rows,
                  out = l.out_major ? weight->rows : weight->cols;
    static const MatmulKind OF_INPUT[] = {MATMUL_FORWARD, MATMUL_GRAD_WEIGHT},
                            OF_GRADIENT[] = {MATMUL_GRAD_INPUT, MATMUL_GRAD_WEIGHT};
    const bool input_is_brief =
        formats_at(p, prefix, "input").quantized == (MATMUL_FORWARD | MATMUL_GRAD_WEIGHT) &&
        !(wiring & KEEPS_INPUT);
    const Tensor input = plan_activation(p, prefix, "input", in, input_is_brief ? SHARED_INPUT : p->kept);
    l.input = plan_operands(p, input, prefix, "input", OF_INPUT, SHARED_OPERAND, p->kept);
    l.output = wiring & ENDS_BRANCH
                   ? plan_unstored(p, prefix, "output", out)
                   : plan_tensor(p, plan_cast(p, prefix, "output", (double)out, 0),
                                 wiring & MAKES_LOGITS ? logit_rows(p) : input.rows,
                                 wiring & MAKES_LOGITS ? p->model->padded_vocab : out, p->kept);

    l.grad_input = wiring & AFTER_GELU ? plan_unstored(p, prefix, "grad_input", in)
                                       : plan_activation(p, prefix, "grad_input", in, SHARED_GRAD_INPUT);
    l.grad_weight = plan_cast(p, prefix, "grad_weight", 0, in * out);
    if (!l.out_major || p->model->config.head == HEAD_OWN)
        l.grad_bias = plan_cast(p, prefix, "grad_bias", 0, out);
    l.grad_output = plan_operands(p, plan_grad_output(p, prefix, &l.output, out, wiring), prefix,
                                  "grad_output", OF_GRADIENT, SHARED_GRAD_OPERAND, SHARED_GRAD_ALONG_ROWS);
    const Format accumulator = formats_at(p, prefix, "accumulator").stored;
    l.accumulator = accumulator == FORMAT_FP32 ? 0 : accumulator;
    p->model->emulated_operands +=
        l.accumulator || p->backend->emulates(p->backend, l.weight.along[0].cast.format);
    return l;
}

static Linear plan_linear(Planner *p, unsigned wiring) {
    Linear l = {.out_major = wiring & MAKES_LOGITS};
    l.weight = plan_weight(p, next_parameter(p, &l.dweight), l.out_major);
    l.packed = p->model->packed[p->parameter.number];
    if (!l.out_major || p->model->config.head == HEAD_OWN)
        l.bias = plan_stored_parameter(p, next_parameter(p, &l.dbias), "bias", l.out_major);
    return plan_activations(p, l, p->parameter.prefix, wiring);
}

static KvCache plan_cache(Planner *p, Format of_keys) {
    const ModelConfig *c = &p->model->config;
    KvCache cache = p->model->options.cache;
    if (!cache.format) cache.format = format_is_packed(of_keys) ? of_keys : FORMAT_FP32;
    const int64_t bytes = format_bytes(cache.format);
    cache.codes = arena_take(p->arena, saturating_multiply(2 * c->width, cache.capacity), bytes);
    if (bytes == 1) cache.scales = ARENA_ARRAY(p->arena, float, 2 * c->heads * cache.capacity);
    return cache;
}

static void plan_attention(Planner *p, Layer *layer, int number) {
    const ModelConfig *c = &p->model->config;
    char prefix[32];
    layer->attn_input = layer->qkv.output;
    layer->attn_grad_input = layer->qkv.grad_output.source;
    if (c->qk_norm) {
        snprintf(prefix, sizeof prefix, "h.%d.attn.qk_norm", number);
        layer->attn_input = plan_activation(p, prefix, "output", 3 * c->width, p->kept);
        layer->attn_grad_input = plan_activation(p, prefix, "grad_output", 3 * c->width, SHARED_GRAD_NORMED);
    }
    snprintf(prefix, sizeof prefix, "h.%d.attn", number);
    const double seen = (double)c->heads * (double)(c->context + 1) / 2; // by a token, on average
    layer->logsumexp = ARENA_ARRAY(p->arena, float, saturating_multiply(p->model->max_rows, c->heads));
    layer->scores = plan_cast(p, prefix, "scores", seen, 0);
    layer->probs = plan_cast(p, prefix, "probs", seen, 0);
    layer->grad_scores = plan_cast(p, prefix, "grad_scores", seen, 0);
    if (p->model->options.cache.capacity) layer->cache = plan_cache(p, layer->attn_input.cast.format);
}

static void plan_layers(Planner *p) {
    Model *m = p->model;
    const Tensor table = next_parameter(p, &m->dwte);
    m->wte = plan_fp32_parameter(p, table);
    Linear tied = {.out_major = true, .dweight = m->dwte, .packed = m->packed[p->parameter.number]};
    if (m->config.head == HEAD_TIED) { // here, since the copies are in the parameters' order
        snprintf(p->parameter.prefix, sizeof p->parameter.prefix, "lm_head");
        tied.weight = plan_weight(p, table, true);
    }
    m->wpe = plan_fp32_parameter(p, next_parameter(p, &m->dwpe));
    p->kept = m->options.recompute || m->options.forward_only ? SHARED_LAYER : PRIVATE;
    for (int i = 0; i < m->config.layers; i++) {
        Layer *layer = &m->layers[i];
        p->layer_used = 0;
        layer->ln_1 = plan_norm(p, PRIVATE);
        layer->qkv = plan_linear(p, 0);
        plan_attention(p, layer, i);
        layer->attn_proj = plan_linear(p, KEEPS_INPUT | ENDS_BRANCH);
        layer->ln_2 = plan_norm(p, p->kept);
        layer->fc = plan_linear(p, 0);
        layer->mlp_proj = plan_linear(p, AFTER_GELU | ENDS_BRANCH);
    }
    p->kept = PRIVATE;
    m->ln_f = plan_norm(p, PRIVATE);
    m->head = m->config.head == HEAD_TIED ? plan_activations(p, tied, "lm_head", MAKES_LOGITS)
                                          : plan_linear(p, MAKES_LOGITS);
}

// What the layers point into. Its sizes are known only once they have been measured.
static void plan_common(Planner *p) {
    Model *m = p->model;
    m->state.step = ARENA_ARRAY(p->arena, StepState, 1);
    m->state.sites = ARENA_ARRAY(p->arena, SiteState, m->state.site_count);
    m->state.scales = ARENA_ARRAY(p->arena, DelayedScale, m->scale_count);
    m->copies = ARENA_ARRAY(p->arena, WeightCopy, m->copy_count);
    m->weights.data = arena_take(p->arena, m->weights.cols, format_bytes(m->weights.cast.format));
    if (!m->options.forward_only) {
        m->gradients = ARENA_ARRAY(p->arena, float, m->weights.cols);
        m->dresidual = ARENA_ARRAY(p->arena, float, saturating_multiply(m->max_rows, m->config.width));
    }
    for (int kind = 0; kind < SHARED_KINDS; kind++)
        p->shared[kind] = arena_take(p->arena, m->shared_bytes[kind], 1);
}

void model_plan(Model *model, Arena *arena, Backend *backend) {
    Planner p = {.model = model, .arena = arena, .backend = backend};
    model->padded_vocab = padded_vocab(&p);
    model->uses_side_stream =
        !model->options.recompute && !model->options.forward_only &&
        saturating_multiply(model->max_rows, model->config.width) < backend->side_stream_below;
    model->cast_count = model->cast_bytes = model->emulated_operands = 0;
    if (placing(&p)) model->sites = allocate((size_t)model->state.site_count, sizeof *model->sites);
    if (placing(&p)) plan_common(&p);
    plan_layers(&p);
    model->state.site_count = p.site_count;
    model->scale_count = p.scale_count;
    model->copy_count = p.copy_count;
    if (!placing(&p)) plan_common(&p);
}

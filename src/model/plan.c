// Gives every tensor of the model its format, from the recipe, and its place in the arena.
// The sites are added in the order of the forward pass, which is how the first overflow is found.
#include <stdlib.h>

#include "src/model/planner.h"

void model_create(Model *model, const ModelConfig *config, const Recipe *recipe, const ModelOptions *options,
                  const ModelSetup *setup) {
    const size_t tensors = (size_t)parameter_tensors(config);
    *model = (Model){
        .config = *config,
        .recipe = recipe,
        .options = *options,
        .setup = *setup,
        .parameter_count = parameter_total(config),
        .weights = tensor_of(NULL, 1, setup->padded_count, (Cast){setup->weights_format, NULL}),
        .layers = allocate((size_t)config->layers, sizeof(Layer)),
        .packed = allocate(tensors, sizeof *model->packed),
        .weight_casts = allocate(2 * tensors, sizeof *model->weight_casts), // a copy and an operand cast each
    };
}

void model_destroy(Model *model) {
    free(model->layers);
    free(model->packed);
    free(model->weight_casts);
    free(model->sites);
    free(model->scale_names);
}

int64_t model_state_bytes(const Model *model) {
    return round_up(sizeof(StepState), ARENA_ALIGNMENT) +
           model->state.site_count * (int64_t)sizeof(SiteState);
}

static int64_t widest_layer(const ModelConfig *c) {
    int64_t widest = c->width;
    for (ModuleId module = FIRST_IN_LAYER; module <= LAST_IN_LAYER; module++)
        widest = max_i64(widest, dimension_size(MODULES[module].outputs, c));
    return widest;
}

Extents model_extents(const Model *model) {
    const ModelConfig *c = &model->config;
    return (Extents){.rows = model->setup.max_rows,
                     .context = c->context,
                     .width = c->width,
                     .heads = c->heads,
                     .head_size = c->width / c->heads,
                     .vocab = model->padded_vocab,
                     .widest_layer = widest_layer(c),
                     .side_stream_matmuls = model->uses_side_stream};
}

// Parameters

// Returns a parameter's part of the model's weights, and points `gradient` at its part of the gradients.
static Tensor plan_parameter(Planner *p, Module module, Role role, float **gradient) {
    Model *m = p->model;
    const Parameter parameter = parameter_of(&m->config, module, role);
    *gradient = m->gradients ? m->gradients + parameter.offset : NULL;
    if (parameter.packing.kind)
        m->packed[parameter.index] = parameter_plan_packed(&parameter, &m->config, p->arena);
    void *data = placing(p) && !parameter.packing.kind ? tensor_at(&m->weights, 0, parameter.offset) : NULL;
    return tensor_of(data, parameter.rows, parameter.cols, m->weights.cast);
}

static MatmulInput add_weight_cast(Planner *p, MatmulInput cast, int64_t bytes) {
    p->model->weight_cast_bytes += bytes;
    p->model->weight_casts[p->model->weight_cast_count++] = cast;
    return cast;
}

static MatmulInput add_fp32_copy(Planner *p, MatmulInput cast) {
    const Tensor *source = &cast.source;
    cast.along[0] = cast.along[1] =
        plan_tensor(p, (Cast){FORMAT_FP32, NULL}, source->rows, source->cols, PRIVATE);
    return add_weight_cast(p, cast, source->rows * source->cols * (int64_t)sizeof(float));
}

// The embeddings and the norms read fp32, so low-precision master weights get a copy for them.
static const float *plan_fp32_view(Planner *p, Tensor source) {
    if (source.cast.format == FORMAT_FP32) return source.data;
    return add_fp32_copy(p, (MatmulInput){.source = source}).along[0].data;
}

// A tied head has sites of its own, but the token embeddings' parameter.
static Parameter parameter_at(const Planner *p, TensorId site) {
    const ModelConfig *c = &p->model->config;
    const bool is_head_weight = site.module.id == MODULE_HEAD && site.role == ROLE_WEIGHT;
    return parameter_of(c, is_head_weight ? head_weight_owner(c) : site.module, site.role);
}

// Returns a linear layer's weight or bias in the format of its site: the master itself, or a working copy.
// The head's copies are padded to `padded_vocab` outputs with zeros, which no cast touches.
static Tensor plan_working_copy(Planner *p, TensorId id, Tensor source) {
    Model *m = p->model;
    const Format format = formats_at(p, id).stored;
    const int64_t size = source.rows * source.cols;
    const int64_t padding = id.module.id == MODULE_HEAD ? m->padded_vocab - m->config.vocab : 0;
    const bool uncast = format == source.cast.format;
    if (uncast) plan_uncast_parameter(p, id, source);
    if (uncast && !padding) return source;

    const Cast cast = uncast ? (Cast){format, NULL} : plan_parameter_cast(p, id, size);
    const Tensor copy = id.role == ROLE_BIAS
                            ? plan_tensor(p, cast, 1, source.cols + padding, PRIVATE)
                            : plan_tensor(p, cast, source.rows + padding, source.cols, PRIVATE);
    if (is_16_bit_copy(&source, &copy)) {
        const WeightCopy entry = {
            .first = parameter_at(p, id).offset, .count = size, .data = copy.data, .format = format};
        if (placing(p)) p->backend->upload(p->backend, &m->copies[p->copy_count], &entry, sizeof entry);
        p->copy_count++;
    }
    const Tensor unpadded = tensor_of(copy.data, source.rows, source.cols, cast);
    add_weight_cast(p, plain_input(source, unpadded), size * format_bytes(format));
    return copy;
}

// A weight is rounded once, from the master, whichever kind of cast a matmul reads.
static MatmulInput plan_weight(Planner *p, TensorId id, Tensor source) {
    const bool out_major = MODULES[id.module.id].out_major;
    const SiteFormats formats = formats_at(p, id);
    if (formats.packing.kind) { // Both matmuls read the rounded weight, and its gradient goes to the master.
        plan_uncast_parameter(p, id, source);
        p->model->emulated_operands++;
        return add_fp32_copy(
            p, (MatmulInput){.source = source, .packing = formats.packing, .out_major = out_major});
    }
    Tensor stored = source;
    if (formats.cast_for == tensor_read_by(id))
        plan_uncast_parameter(p, id, source);
    else
        stored = plan_working_copy(p, id, source);
    if (!formats.cast_for) return plain_input(source, stored);

    const Readers readers = {.matmuls = {[SUM_OVER_COLS] = out_major ? MATMUL_FORWARD : MATMUL_GRAD_INPUT,
                                         [SUM_OVER_ROWS] = out_major ? MATMUL_GRAD_INPUT : MATMUL_FORWARD},
                             .memory = {PRIVATE, PRIVATE}};
    const int64_t before = p->arena->used;
    MatmulInput weight = plan_operands(p, id, source, readers);
    add_weight_cast(p, weight, p->arena->used - before);
    for (int axis = 0; axis < 2; axis++)
        if (!(formats.cast_for & readers.matmuls[axis])) weight.along[axis] = stored;
    return weight;
}

// Linear layers

// These flags say how a linear layer is wired in.
enum {
    KEEPS_INPUT = 1 << 0, // Another operation reads its input in the backward pass.
    AFTER_GELU = 1 << 1,  // Its input's gradient goes straight through GELU's derivative.
};

static Tensor plan_activation(Planner *p, TensorId id, int64_t cols, SharedKind kind) {
    return plan_tensor(p, plan_activation_cast(p, id, (double)cols), p->model->setup.max_rows, cols, kind);
}

// These values are rounded on their way into something else, and never stored.
static Tensor plan_unstored(Planner *p, TensorId id, int64_t cols) {
    return tensor_of(NULL, p->model->setup.max_rows, cols, plan_activation_cast(p, id, (double)cols));
}

// The rows of a pass go through the head in equal chunks.
static int64_t logit_rows(const Planner *p) {
    const Model *m = p->model;
    const int64_t rows = m->setup.max_rows, usual = ceil_div(p->backend->logits_at_once, m->config.vocab);
    const int64_t most = m->options.logit_rows ? m->options.logit_rows : usual;
    return min_i64(min_i64(most, rows),
                   round_up(ceil_div(rows, ceil_div(rows, most)), p->backend->logits_multiple));
}

// Padding would shift a cast's random numbers, and would cost an fp32 weight a copy that it can do without.
static int64_t padded_vocab(const Planner *p) {
    const ModelConfig *c = &p->model->config;
    const SiteFormats weight = formats_at(p, (TensorId){top_module(MODULE_HEAD), ROLE_WEIGHT});
    const SiteFormats gradient = formats_at(p, (TensorId){top_module(MODULE_HEAD), ROLE_GRAD_OUTPUT});
    const bool pads = format_bytes(weight.stored) == 2 && !weight.cast_for && !weight.packing.kind &&
                      !c->embedding_packing.kind && !gradient.cast_for;
    return round_up(c->vocab, pads ? p->backend->logits_multiple : 1);
}

static Tensor plan_output(Planner *p, Module module, int64_t outputs) {
    const TensorId id = {module, ROLE_OUTPUT};
    if (MODULES[module.id].ends_branch) return plan_unstored(p, id, outputs);
    if (module.id != MODULE_HEAD) return plan_activation(p, id, outputs, p->kept);
    return plan_tensor(p, plan_activation_cast(p, id, (double)outputs), logit_rows(p), p->model->padded_vocab,
                       p->kept);
}

// Where the formats agree, the gradient is the residual stream's own, or it overwrites the logits.
static Tensor plan_grad_output(Planner *p, Module module, const Tensor *output, int64_t outputs) {
    const bool ends_branch = MODULES[module.id].ends_branch;
    const Cast cast = plan_activation_cast(p, (TensorId){module, ROLE_GRAD_OUTPUT}, (double)outputs);
    if (ends_branch && cast.format == FORMAT_FP32)
        return tensor_of(p->model->dresidual, output->rows, output->cols, cast);
    if (module.id == MODULE_HEAD && cast.format == output->cast.format)
        return tensor_of(output->data, output->rows, output->cols, cast);
    return plan_tensor(p, cast, output->rows, output->cols,
                       ends_branch ? SHARED_GRAD_BRANCH : SHARED_GRAD_HIDDEN);
}

// `master` is the weight, or for a tied head the token embeddings.
static void plan_linear_weight(Planner *p, Linear *l, Module module, Tensor master) {
    const TensorId id = {module, ROLE_WEIGHT}, accumulator = {module, ROLE_ACCUMULATOR};
    l->out_major = MODULES[module.id].out_major;
    l->weight = plan_weight(p, id, master);
    l->packed = p->model->packed[parameter_at(p, id).index];
    list_site(p, accumulator); // It has no counters, and so no row in the model's table.
    const Format sums = formats_at(p, accumulator).stored;
    l->accumulator = sums == FORMAT_FP32 ? 0 : sums;
    p->model->emulated_operands +=
        l->accumulator || p->backend->emulates(p->backend, l->weight.along[0].cast.format);
}

static void plan_linear(Planner *p, Linear *l, Module module, unsigned wiring) {
    const ModelConfig *c = &p->model->config;
    const int64_t in = dimension_size(MODULES[module.id].inputs, c),
                  out = dimension_size(MODULES[module.id].outputs, c);
    const bool has_bias = parameter_exists(c, module.id, ROLE_BIAS);
    if (parameter_exists(c, module.id, ROLE_WEIGHT))
        plan_linear_weight(p, l, module, plan_parameter(p, module, ROLE_WEIGHT, &l->dweight));
    if (has_bias)
        l->bias = plan_working_copy(p, (TensorId){module, ROLE_BIAS},
                                    plan_parameter(p, module, ROLE_BIAS, &l->dbias));

    const TensorId input = {module, ROLE_INPUT};
    const bool only_casts_last =
        formats_at(p, input).cast_for == tensor_read_by(input) && !(wiring & KEEPS_INPUT);
    const Readers of_input = {.matmuls = {MATMUL_FORWARD, MATMUL_GRAD_WEIGHT},
                              .memory = {SHARED_OPERAND, p->kept}};
    l->input = plan_operands(
        p, input, plan_activation(p, input, in, only_casts_last ? SHARED_INPUT : p->kept), of_input);
    l->output = plan_output(p, module, out);

    // The backward pass meets these in the opposite order.
    const TensorId grad_input = {module, ROLE_GRAD_INPUT}, grad_output = {module, ROLE_GRAD_OUTPUT};
    l->grad_input = wiring & AFTER_GELU ? plan_unstored(p, grad_input, in)
                                        : plan_activation(p, grad_input, in, SHARED_GRAD_INPUT);
    l->grad_weight = plan_parameter_cast(p, (TensorId){module, ROLE_GRAD_WEIGHT}, in * out);
    if (has_bias) l->grad_bias = plan_parameter_cast(p, (TensorId){module, ROLE_GRAD_BIAS}, out);
    const Readers of_gradient = {.matmuls = {MATMUL_GRAD_INPUT, MATMUL_GRAD_WEIGHT},
                                 .memory = {SHARED_GRAD_OPERAND, SHARED_GRAD_ALONG_ROWS}};
    l->grad_output = plan_operands(p, grad_output, plan_grad_output(p, module, &l->output, out), of_gradient);
}

// The other modules

static void plan_norm(Planner *p, Norm *norm, Module module, SharedKind input_kind) {
    const int64_t rows = p->model->setup.max_rows, width = p->model->config.width;
    norm->weight = plan_fp32_view(p, plan_parameter(p, module, ROLE_WEIGHT, &norm->dweight));
    norm->bias = plan_fp32_view(p, plan_parameter(p, module, ROLE_BIAS, &norm->dbias));
    norm->residual = plan_activation_cast(p, (TensorId){module, ROLE_RESIDUAL}, (double)width);
    norm->grad_residual = plan_activation_cast(p, (TensorId){module, ROLE_GRAD_RESIDUAL}, (double)width);
    norm->input = plan_tensor(p, (Cast){FORMAT_FP32, NULL}, rows, width, input_kind).data;
    norm->mean = ARENA_ARRAY(p->arena, float, rows);
    norm->rstd = ARENA_ARRAY(p->arena, float, rows);
}

static KvCache plan_cache(Planner *p, Format keys) {
    const ModelConfig *c = &p->model->config;
    KvCache cache = p->model->setup.cache;
    if (!cache.format) cache.format = format_is_packed(keys) ? keys : FORMAT_FP32;
    const int64_t bytes = format_bytes(cache.format);
    cache.codes = arena_take(p->arena, saturating_multiply(2 * c->width, cache.capacity), bytes);
    if (bytes == 1) cache.scales = ARENA_ARRAY(p->arena, float, 2 * c->heads * cache.capacity);
    return cache;
}

static void plan_attention(Planner *p, Layer *l, int layer) {
    const ModelConfig *c = &p->model->config;
    const Module qk_norm = {MODULE_QK_NORM, layer}, attention = {MODULE_ATTENTION, layer};
    l->attn_input = l->qkv.output;
    l->attn_grad_input = l->qkv.grad_output.source;
    if (c->qk_norm) {
        const int64_t cols = dimension_size(DIM_QKV, c);
        l->attn_input = plan_activation(p, (TensorId){qk_norm, ROLE_OUTPUT}, cols, p->kept);
        l->attn_grad_input =
            plan_activation(p, (TensorId){qk_norm, ROLE_GRAD_OUTPUT}, cols, SHARED_GRAD_NORMED);
    }
    const double scores_per_token = (double)c->heads * (double)(c->context + 1) / 2; // under the causal mask
    l->logsumexp = ARENA_ARRAY(p->arena, float, saturating_multiply(p->model->setup.max_rows, c->heads));
    l->scores = plan_activation_cast(p, (TensorId){attention, ROLE_SCORES}, scores_per_token);
    l->probs = plan_activation_cast(p, (TensorId){attention, ROLE_PROBS}, scores_per_token);
    l->grad_scores = plan_activation_cast(p, (TensorId){attention, ROLE_GRAD_SCORES}, scores_per_token);
    if (p->model->setup.cache.capacity) l->cache = plan_cache(p, l->attn_input.cast.format);
}

static void plan_layer(Planner *p, Layer *l, int layer) {
    p->layer_used = 0;
    l->first_parameter = parameter_of(&p->model->config, (Module){FIRST_IN_LAYER, layer}, ROLE_WEIGHT).offset;
    // Recomputation starts from this norm's input, so each layer keeps its own.
    plan_norm(p, &l->ln_1, (Module){MODULE_ATTN_NORM, layer}, PRIVATE);
    plan_linear(p, &l->qkv, (Module){MODULE_QKV, layer}, 0);
    plan_attention(p, l, layer);
    plan_linear(p, &l->attn_proj, (Module){MODULE_ATTN_PROJ, layer}, KEEPS_INPUT);
    plan_norm(p, &l->ln_2, (Module){MODULE_MLP_NORM, layer}, p->kept);
    plan_linear(p, &l->fc, (Module){MODULE_FC, layer}, 0);
    plan_linear(p, &l->mlp_proj, (Module){MODULE_MLP_PROJ, layer}, AFTER_GELU);
}

// A branch leaves the residual stream at one norm, and joins it again just before the next.
static void link_branch(Norm *start, const Linear *first, const Linear *last, Norm *next) {
    start->feeds = first;
    next->previous = start;
    next->follows = last;
}

static void link_norms(Model *m) {
    for (Layer *l = m->layers, *end = l + m->config.layers; l < end; l++) {
        Norm *next = l + 1 < end ? &l[1].ln_1 : &m->ln_f;
        l->next_norm = next;
        link_branch(&l->ln_1, &l->qkv, &l->attn_proj, &l->ln_2);
        link_branch(&l->ln_2, &l->fc, &l->mlp_proj, next);
    }
    m->ln_f.feeds = &m->head;
}

static void plan_modules(Planner *p) {
    Model *m = p->model;
    const Tensor tokens = plan_parameter(p, top_module(MODULE_TOKENS), ROLE_WEIGHT, &m->dwte);
    m->wte = plan_fp32_view(p, tokens);
    if (m->config.head == HEAD_TIED) { // AdamW wants the working copies in the order of their parameters.
        m->head.dweight = m->dwte;
        plan_linear_weight(p, &m->head, top_module(MODULE_HEAD), tokens);
    }
    m->wpe = plan_fp32_view(p, plan_parameter(p, top_module(MODULE_POSITIONS), ROLE_WEIGHT, &m->dwpe));
    p->kept = m->options.recompute || m->setup.forward_only ? SHARED_LAYER : PRIVATE;
    for (int i = 0; i < m->config.layers; i++) plan_layer(p, &m->layers[i], i);
    p->kept = PRIVATE;
    plan_norm(p, &m->ln_f, top_module(MODULE_FINAL_NORM), PRIVATE);
    plan_linear(p, &m->head, top_module(MODULE_HEAD), 0);
    link_norms(m);
}

// The modules point into these arrays, whose sizes are only known once the modules have been measured.
static void plan_common(Planner *p) {
    Model *m = p->model;
    m->state.step = ARENA_ARRAY(p->arena, StepState, 1);
    m->state.sites = ARENA_ARRAY(p->arena, SiteState, m->state.site_count);
    m->state.scales = ARENA_ARRAY(p->arena, DelayedScale, m->scale_count);
    m->copies = ARENA_ARRAY(p->arena, WeightCopy, m->copy_count);
    m->weights.data = arena_take(p->arena, m->weights.cols, format_bytes(m->weights.cast.format));
    if (!m->setup.forward_only) {
        m->gradients = ARENA_ARRAY(p->arena, float, m->weights.cols);
        m->dresidual = ARENA_ARRAY(p->arena, float, saturating_multiply(m->setup.max_rows, m->config.width));
    }
    for (int kind = 0; kind < SHARED_KINDS; kind++)
        p->shared[kind] = arena_take(p->arena, m->shared_bytes[kind], 1);
}

static void plan(Planner *p) {
    Model *m = p->model;
    m->padded_vocab = padded_vocab(p);
    m->uses_side_stream =
        !m->options.recompute && !m->setup.forward_only &&
        saturating_multiply(m->setup.max_rows, m->config.width) < p->backend->side_stream_below;
    m->weight_cast_count = m->weight_cast_bytes = m->emulated_operands = 0;
    if (placing(p)) {
        m->sites = allocate((size_t)m->state.site_count, sizeof *m->sites);
        m->scale_names = allocate((size_t)m->scale_count, sizeof *m->scale_names);
        plan_common(p);
    }
    plan_modules(p);
    m->state.site_count = p->site_count;
    m->scale_count = p->scale_count;
    m->copy_count = p->copy_count;
    if (!placing(p)) plan_common(p);
}

void model_plan(Model *model, Arena *arena, Backend *backend) {
    plan(&(Planner){.model = model, .arena = arena, .backend = backend});
}

// Every recipe has the same sites, so the plainest one will do.
SiteList model_list_sites(const ModelConfig *config, Backend *backend) {
    Model model;
    SiteList sites = {0};
    model_create(&model, config, recipe_fp32(), &(ModelOptions){0},
                 &(ModelSetup){.max_rows = 1, .weights_format = FORMAT_FP32});
    plan(&(Planner){.model = &model, .arena = &(Arena){0}, .backend = backend, .listed = &sites});
    model_destroy(&model);
    return sites;
}

bool model_check_recipe(const ModelConfig *config, const Recipe *recipe, RecipeUse use, Backend *backend,
                        Error *error) {
    const SiteList sites = model_list_sites(config, backend);
    const bool valid = recipe_check(recipe, config, sites, use, error);
    free(sites.ids);
    return valid;
}

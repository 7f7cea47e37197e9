// The forward and backward passes, written once for every recipe and every back end.
#include "src/model/model.h"

static const Tensor NONE = {0};
static const Byproducts NO_BYPRODUCTS = {0};

// A cast or a tensor as this pass uses it.
static Cast pass_cast(const Pass *pass, Cast cast) {
    const bool hides_infinity =
        format_specials(cast.format) == SPECIALS_NONE; // only its counts can skip the step
    if (pass->repeating || (!pass->counting && !(pass->training && hides_infinity))) cast.counts = NULL;
    if (pass->counts_fp32_sites && cast.counts && cast.format == FORMAT_FP32)
        cast.format = format_in_fp32(FORMAT_FP32);
    return cast;
}

static Tensor pass_tensor(const Pass *pass, Tensor t) {
    t.rows = pass->rows;
    t.cast = pass_cast(pass, t.cast);
    return t;
}

static Tensor residual(const Pass *pass, float *data) {
    return fp32_tensor(data, pass->rows, pass->model->config.width);
}

static bool rounds_or_counts(const Pass *pass, Cast cast) {
    return pass_cast(pass, cast).format != FORMAT_FP32;
}

// Rounds a part of the residual stream where it lies, if the recipe has that narrow.
static void round_residual(const Pass *pass, float *data, Cast cast) {
    if (!rounds_or_counts(pass, cast)) return;
    Tensor t = residual(pass, data);
    t.cast = pass_cast(pass, (Cast){format_in_fp32(cast.format), cast.counts});
    pass->backend->cast_tensor(pass->backend, &t, &t);
}

static CastContext cast_context(const Pass *pass, int64_t rows) {
    return (CastContext){
        .backend = pass->backend,
        .rows = rows,
        .counts = pass->counting && !pass->repeating,
        .counts_operands = pass->training && !pass->repeating,
        .both_axes = pass->training,
        .salt = pass->salt,
        .counter = &pass->model->state.step->updates,
        .amaxes_to = pass->amaxes_to,
        .histories_are_empty = pass->histories_are_empty,
        .scales_are_ready = pass->scales_are_ready,
    };
}

static void make_operands(const Pass *pass, const MatmulInput *input) {
    const CastContext context = cast_context(pass, pass->rows);
    operands_make(input, &context);
}

// What a linear layer wants from the operation that produces its input.
static Byproducts for_input_of(const Pass *pass, const Linear *l) {
    const CastContext context = cast_context(pass, pass->rows);
    return (Byproducts){.fp8 = operands_byproduct(&l->input, &context)};
}

// Likewise of its output's gradient, whose column sums are the bias's gradient.
static Byproducts for_gradient_of(const Pass *pass, const Linear *l) {
    const CastContext context = cast_context(pass, pass->rows);
    const int64_t outputs = l->out_major ? l->weight.source.rows : l->weight.source.cols;
    return (Byproducts){operands_byproduct(&l->grad_output, &context),
                        {l->dbias, outputs, pass_cast(pass, l->grad_bias), pass->overwrites}};
}

// After an operation that makes none itself.
static void make_byproducts(const Pass *pass, Byproducts also, const MatmulInput *of) {
    const Tensor source = pass_tensor(pass, of->source);
    pass->backend->byproducts(pass->backend, &also, &source);
}

static Operand activation_operand(const Pass *pass, const MatmulInput *input, SummedAxis axis) {
    return (Operand){pass_tensor(pass, input->along[axis]), axis};
}

static Operand weight_operand(const Linear *l, bool summed_over_inputs) {
    const SummedAxis axis = l->out_major == summed_over_inputs ? SUM_OVER_COLS : SUM_OVER_ROWS;
    return (Operand){l->weight.along[axis], axis};
}

void model_cast_weights(const Pass *pass, bool copies_are_fresh) {
    for (const MatmulInput *c = pass->model->casts; c < pass->model->casts + pass->model->cast_count; c++) {
        if (copies_are_fresh && !c->quantized && is_16_bit_copy(&c->source, &c->along[0])) continue;
        CastContext context = cast_context(pass, c->source.rows);
        context.both_axes = true;
        context.salt = 0; // all ranks round the weights alike
        context.amaxes_to = NULL;
        pass->backend->byproducts(pass->backend, &(Byproducts){.fp8 = operands_byproduct(c, &context)},
                                  &c->source);
        operands_make(c, &context);
    }
    for (int64_t i = 0; pass->counts_fp32_sites && i < pass->model->state.site_count; i++) {
        Tensor t = pass->model->sites[i].parameter;
        t.cast = pass_cast(pass, t.cast);
        if (t.data) pass->backend->cast_tensor(pass->backend, &t, &t);
    }
}

// output = input . weight + bias. The caller fills in what becomes of that: the epilogue and its tensors.
static void linear_forward(const Pass *pass, const Linear *l, Matmul m) {
    make_operands(pass, &l->input);
    m.out = pass_tensor(pass, m.out);
    m.aux = pass_tensor(pass, m.aux);
    m.a = activation_operand(pass, &l->input, SUM_OVER_COLS);
    m.b = weight_operand(l, true);
    m.bias = l->bias;
    m.accumulator = l->accumulator;
    m.product = pass_cast(pass, l->output.cast);
    m.packed = l->packed;
    m.tanh_gelu = pass->model->config.tanh_gelu;
    pass->backend->matmul(pass->backend, &m);
}

typedef struct {
    Backend *backend;
    Matmul matmul;
} SideMatmul;

static void multiply(void *argument) {
    const SideMatmul *work = argument;
    work->backend->matmul(work->backend, &work->matmul);
}

// dweight += input^T . grad_output
static void weight_gradient(const Pass *pass, const Linear *l) {
    const Tensor dweight = fp32_tensor(l->dweight, l->weight.source.rows, l->weight.source.cols);
    SideMatmul work = {
        pass->backend,
        {
            .out = dweight,
            .aux = pass->overwrites ? NONE : dweight,
            .a = activation_operand(pass, l->out_major ? &l->grad_output : &l->input, SUM_OVER_ROWS),
            .b = activation_operand(pass, l->out_major ? &l->input : &l->grad_output, SUM_OVER_ROWS),
            .accumulator = l->accumulator,
            .product = pass_cast(pass, l->grad_weight),
            .epilogue = EPILOGUE_ADD,
        }};
    // The residual stream's gradient does not last: the next norm adds to it.
    if (pass->model->uses_side_stream && l->grad_output.along[SUM_OVER_ROWS].data != pass->model->dresidual)
        pass->backend->on_side_stream(pass->backend, multiply, &work);
    else
        multiply(&work);
}

// The weight's gradient, and grad_input = grad_output . weight^T, of which `m` says what becomes.
static void linear_backward(const Pass *pass, const Linear *l, Matmul m) {
    make_operands(pass, &l->grad_output);
    weight_gradient(pass, l);
    m.out = pass_tensor(pass, m.out);
    m.aux = pass_tensor(pass, m.aux);
    m.a = activation_operand(pass, &l->grad_output, SUM_OVER_COLS);
    m.b = weight_operand(l, false);
    m.accumulator = l->accumulator;
    m.product = pass_cast(pass, l->grad_input.cast);
    m.tanh_gelu = pass->model->config.tanh_gelu;
    pass->backend->matmul(pass->backend, &m);
}

// Every norm feeds one linear layer. The head casts its input itself, a chunk at a time.
static LayerNorm layernorm_of(const Pass *pass, const Norm *norm, const Linear *fed) {
    return (LayerNorm){pass_tensor(pass, fed->input.source),
                       norm->mean,
                       norm->rstd,
                       norm->input,
                       norm->weight,
                       norm->bias,
                       fed == &pass->model->head ? NO_BYPRODUCTS : for_input_of(pass, fed)};
}

// Adds the output of a branch's last layer to the residual stream, and applies the stream's next norm.
static void end_branch(const Pass *pass, const Linear *last, const Norm *start, const Norm *next,
                       const Linear *fed) {
    const LayerNorm norm = layernorm_of(pass, next, fed);
    const bool fused = !rounds_or_counts(pass, next->residual);
    linear_forward(pass, last,
                   (Matmul){.epilogue = EPILOGUE_ADD,
                            .out = residual(pass, next->input),
                            .aux = residual(pass, start->input),
                            .norm = fused ? &norm : NULL});
    if (fused) return;
    round_residual(pass, next->input, next->residual);
    pass->backend->layernorm_forward(pass->backend, &norm);
}

// Goes back from the input of `fed` through its norm into the residual stream's gradient. `earlier` is the
// layer whose output last joined the stream, and so takes that gradient next; NULL at the embeddings.
static void norm_backward(const Pass *pass, const Norm *norm, const Linear *fed, const Linear *earlier) {
    const Model *m = pass->model;
    const bool narrows = earlier && earlier->grad_output.source.data != m->dresidual;
    const bool fused = narrows || !rounds_or_counts(pass, norm->grad_residual);
    const LayerNorm op = layernorm_of(pass, norm, fed);
    const LayerNormGradients gradients = {
        .dresidual = m->dresidual,
        .accumulate = norm != &m->ln_f,
        .rounded_copy = narrows ? pass_tensor(pass, earlier->grad_output.source) : NONE,
        .dweight = norm->dweight,
        .dbias = norm->dbias,
        .dout = pass_tensor(pass, fed->grad_input),
        .overwrite = pass->overwrites,
        .also = earlier && fused ? for_gradient_of(pass, earlier) : NO_BYPRODUCTS,
    };
    pass->backend->layernorm_backward(pass->backend, &gradients, &op);
    round_residual(pass, m->dresidual, norm->grad_residual);
    if (earlier && !narrows) round_residual(pass, m->dresidual, earlier->grad_output.source.cast);
    if (earlier && !fused) make_byproducts(pass, for_gradient_of(pass, earlier), &earlier->grad_output);
}

static Attention attention_of(const Pass *pass, const Layer *layer) {
    const ModelConfig *c = &pass->model->config;
    return (Attention){
        .out = pass_tensor(pass, layer->attn_proj.input.source),
        .logsumexp = layer->logsumexp,
        .qkv = pass_tensor(pass, layer->attn_input),
        .context = c->context,
        .heads = c->heads,
        .scale = c->attn_scale ? (float)sqrt((double)c->heads / (double)c->width) : 1,
        .probabilities = pass_cast(pass, layer->probs),
        .scores = pass_cast(pass, layer->scores),
    };
}

static Embedding embedding_of(const Pass *pass) {
    const ModelConfig *c = &pass->model->config;
    return (Embedding){
        pass->inputs,           pass->rows, c->context, c->width, c->vocab, (float)c->embed_gain,
        pass->model->packed[1], pass->order};
}

static void norm_forward(const Pass *pass, const Norm *norm, const Linear *fed) {
    const LayerNorm op = layernorm_of(pass, norm, fed);
    pass->backend->layernorm_forward(pass->backend, &op);
}

// From the output of the layer's first norm to the input of its last linear layer.
static void layer_forward(const Pass *pass, const Layer *l) {
    Backend *backend = pass->backend;
    const Attention attention = attention_of(pass, l);
    const Tensor qkv = pass_tensor(pass, l->qkv.output);
    linear_forward(pass, &l->qkv, (Matmul){.out = qkv});
    if (pass->model->config.qk_norm) backend->qk_norm_forward(backend, &attention.qkv, &qkv, attention.heads);
    if (l->cache.codes)
        backend->attention_cached(backend, &attention, &l->cache, pass->position);
    else
        backend->attention_forward(backend, &attention);
    make_byproducts(pass, for_input_of(pass, &l->attn_proj), &l->attn_proj.input);
    end_branch(pass, &l->attn_proj, &l->ln_1, &l->ln_2, &l->fc);
    linear_forward(pass, &l->fc,
                   (Matmul){.epilogue = EPILOGUE_GELU,
                            .out = l->mlp_proj.input.source,
                            .aux = l->fc.output,
                            .also = for_input_of(pass, &l->mlp_proj)});
}

void model_begin_layer(const Pass *pass, int64_t layer) {
    const Layer *l = &pass->model->layers[layer];
    norm_forward(pass, &l->ln_1, &l->qkv);
    layer_forward(pass, l);
}

void model_end_layer(const Pass *pass, int64_t layer) {
    const Model *m = pass->model;
    const Layer *l = &m->layers[layer];
    const bool last = layer == m->config.layers - 1;
    end_branch(pass, &l->mlp_proj, &l->ln_2, last ? &m->ln_f : &l[1].ln_1, last ? &m->head : &l[1].qkv);
}

// Brings back the activations that later layers have overwritten. The scales are as they were, and so the
// bits.
static void layer_repeat(const Pass *pass, int64_t layer) {
    Pass again = *pass;
    again.repeating = true;
    again.amaxes_to = NULL;
    model_begin_layer(&again, layer);
    make_operands(&again, &pass->model->layers[layer].mlp_proj.input);
}

static void layer_backward(const Pass *pass, const Layer *l, const Linear *earlier) {
    Backend *backend = pass->backend;
    linear_backward(pass, &l->mlp_proj,
                    (Matmul){.epilogue = EPILOGUE_GELU_BACKWARD,
                             .out = l->fc.grad_output.source,
                             .aux = l->fc.output,
                             .also = for_gradient_of(pass, &l->fc)});
    linear_backward(pass, &l->fc, (Matmul){.out = l->fc.grad_input});
    norm_backward(pass, &l->ln_2, &l->fc, &l->attn_proj);

    const Attention attention = attention_of(pass, l);
    const Tensor dout = pass_tensor(pass, l->attn_proj.grad_input),
                 dinput = pass_tensor(pass, l->attn_grad_input);
    const Tensor qkv = pass_tensor(pass, l->qkv.output), dqkv = pass_tensor(pass, l->qkv.grad_output.source);
    linear_backward(pass, &l->attn_proj, (Matmul){.out = dout});
    backend->attention_backward(backend, &dinput, pass_cast(pass, l->grad_scores), &dout, &attention);
    if (pass->model->config.qk_norm)
        backend->qk_norm_backward(backend, &dqkv, &dinput, &qkv, attention.heads);
    make_byproducts(pass, for_gradient_of(pass, &l->qkv), &l->qkv.grad_output);
    linear_backward(pass, &l->qkv, (Matmul){.out = l->qkv.grad_input});
    norm_backward(pass, &l->ln_1, &l->qkv, earlier);
}

void model_embed(const Pass *pass) {
    const Model *m = pass->model;
    const Embedding embedding = embedding_of(pass);
    const Norm *first = &m->layers[0].ln_1;
    pass->backend->embed_forward(pass->backend, first->input, m->wte,
                                 m->wpe + pass->position * m->config.width, &embedding);
    round_residual(pass, first->input, first->residual);
}

void model_forward(const Pass *pass) {
    model_embed(pass);
    model_begin_layer(pass, 0);
    for (int64_t i = 0; i < pass->model->config.layers; i++) {
        if (i > 0)
            layer_forward(pass, &pass->model->layers[i]); // the end of the one before has made its norm
        model_end_layer(pass, i);
    }
}

// The head as it meets the rows from `first`. Its logits and its casts start over at their own row 0.
static Linear head_from(const Model *m, int64_t first) {
    Linear head = m->head;
    Tensor *input = &head.input.source;
    for (int axis = 0; axis < 2; axis++)
        if (head.input.along[axis].data == input->data)
            head.input.along[axis].data = tensor_at(input, first, 0);
    input->data = tensor_at(input, first, 0);
    if (head.grad_input.data) head.grad_input.data = tensor_at(&head.grad_input, first, 0);
    return head;
}

static Pass chunk_of(const Pass *pass, int64_t first, int64_t rows) {
    Pass chunk = *pass;
    chunk.rows = rows;
    chunk.overwrites &= first == 0;
    chunk.salt += (uint64_t)first << 24; // above any sequence's number
    return chunk;
}

void model_logits(const Pass *pass, int64_t first_row, int64_t rows) {
    const Pass chunk = chunk_of(pass, first_row, rows);
    const Linear head = head_from(pass->model, first_row);
    make_byproducts(&chunk, for_input_of(&chunk, &head), &head.input);
    linear_forward(&chunk, &head, (Matmul){.out = head.output});
}

static void await_weight_gradients(const Pass *pass) {
    if (pass->model->uses_side_stream) pass->backend->join_side_stream(pass->backend);
}

// Logits, loss and the way back through the head, so that only one chunk of logits ever exists.
static void run_head(const Pass *pass, int64_t first, int64_t rows) {
    const Pass chunk = chunk_of(pass, first, rows);
    const Linear head = head_from(pass->model, first);
    if (first > 0 && pass->training)
        await_weight_gradients(pass); // that of the chunk before reads its logits
    model_logits(pass, first, rows);
    const CrossEntropy loss = {
        .loss_sum = pass->loss_sum,
        .dlogits = pass->training ? pass_tensor(&chunk, head.grad_output.source) : NONE,
        .logits = pass_tensor(&chunk, head.output),
        .targets = pass->targets + first,
        .gradient_factor = pass->gradient_factor,
        .loss_scale = &pass->model->state.step->scaler.scale,
        .padding = head.output.cols - pass->model->config.vocab,
    };
    pass->backend->cross_entropy(pass->backend, &loss);
    if (!pass->training) return;
    make_byproducts(&chunk, for_gradient_of(&chunk, &head), &head.grad_output);
    linear_backward(&chunk, &head, (Matmul){.out = head.grad_input});
}

// A batch reaches only some rows of the tables, so theirs are the only gradients that have to be cleared.
static void embed_backward(const Pass *pass) {
    const Model *m = pass->model;
    const Embedding embedding = embedding_of(pass);
    float *first = m->config.head == HEAD_TIED ? m->dwpe : m->dwte; // a tied head has written its table's
    const float *end = m->dwpe + m->config.positions * m->config.width;
    if (pass->overwrites) pass->backend->zero(pass->backend, first, (end - first) * (int64_t)sizeof *first);
    pass->backend->embed_backward(pass->backend, m->dwte, m->dwpe, m->dresidual, &embedding);
}

static void model_backward(const Pass *pass) {
    const Model *m = pass->model;
    const int64_t last = m->config.layers - 1;
    norm_backward(pass, &m->ln_f, &m->head, &m->layers[last].mlp_proj);
    for (int64_t i = last; i >= 0; i--) {
        if (m->options.recompute && i < last) layer_repeat(pass, i);
        layer_backward(pass, &m->layers[i], i > 0 ? &m->layers[i - 1].mlp_proj : NULL);
        if (pass->gradients_to || i == 0) pass->backend->finish_sums(pass->backend);
        if (pass->gradients_to)
            exchange_gradients(pass->gradients_to, m->layers[i].ln_1.dweight - m->gradients);
    }
    await_weight_gradients(pass);
    embed_backward(pass);
}

void model_run(const Pass *pass) {
    model_forward(pass);
    const int64_t most = pass->model->head.output.rows, chunks = ceil_div(pass->model->max_rows, most);
    const int64_t each =
        min_i64(most, round_up(ceil_div(pass->rows, chunks), pass->backend->logits_multiple));
    for (int64_t first = 0; first < pass->rows; first += each)
        run_head(pass, first, min_i64(each, pass->rows - first));
    if (pass->training) model_backward(pass);
}

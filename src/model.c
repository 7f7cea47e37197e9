// The forward and backward passes, written once for every recipe and every back end.
#include "src/model.h"

static const Tensor NONE = {0};

// A cast or a tensor as this pass uses it.
static Cast pass_cast(const Pass *pass, Cast cast) {
    const bool hides_infinity =
        format_specials(cast.format) == SPECIALS_NONE; // only its counts can skip the step
    if (pass->repeating || (!pass->counting && !(pass->training && hides_infinity))) cast.counts = NULL;
    if (pass->counting_wide && cast.counts && cast.format == FORMAT_FP32)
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
    pass->backend->quantize(pass->backend, &t, &t);
}

static Occasion occasion_of(const Pass *pass, int64_t rows) {
    return (Occasion){
        .backend = pass->backend,
        .rows = rows,
        .counts = pass->counting && !pass->repeating,
        .counts_quantized = pass->training && !pass->repeating,
        .both_axes = pass->training,
        .salt = pass->salt,
        .counter = &pass->model->state.step->updates,
        .amaxes_to = pass->amaxes_to,
        .histories_are_empty = pass->histories_are_empty,
    };
}

static void make_operands(const Pass *pass, const MatmulInput *input) {
    const Occasion occasion = occasion_of(pass, pass->rows);
    operands_make(input, &occasion);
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
        if (copies_are_fresh && !c->quantized && is_narrow_copy(&c->source, &c->along[0])) continue;
        Occasion occasion = occasion_of(pass, c->source.rows);
        occasion.both_axes = true;
        occasion.salt = 0; // all ranks round the weights alike
        occasion.amaxes_to = NULL;
        operands_make(c, &occasion);
    }
    for (int64_t i = 0; pass->counting_wide && i < pass->model->state.site_count; i++) {
        Tensor t = pass->model->sites[i].parameter;
        t.cast = pass_cast(pass, t.cast);
        if (t.data) pass->backend->quantize(pass->backend, &t, &t);
    }
}

// out = epilogue(input . weight + bias, aux), and then `norm` unless it is NULL
static void linear_forward(const Pass *pass, const Linear *l, Epilogue epilogue, Tensor out, Tensor aux,
                           const LayerNorm *norm) {
    make_operands(pass, &l->input);
    const Matmul matmul = {
        .out = pass_tensor(pass, out),
        .aux = pass_tensor(pass, aux),
        .a = activation_operand(pass, &l->input, SUM_OVER_COLS),
        .b = weight_operand(l, true),
        .bias = l->bias,
        .accumulator = l->accumulator,
        .product = pass_cast(pass, l->output.cast),
        .epilogue = epilogue,
        .norm = norm,
        .packed = l->packed,
        .tanh_gelu = pass->model->config.tanh_gelu,
    };
    pass->backend->matmul(pass->backend, &matmul);
}

// dbias += the sum of grad_output's rows; dweight += input^T . grad_output; out = epilogue(grad_output .
// weight^T, aux)
static void linear_backward(const Pass *pass, const Linear *l, Epilogue epilogue, Tensor out, Tensor aux) {
    Backend *backend = pass->backend;
    const Tensor unquantized = pass_tensor(pass, l->grad_output.source);
    if (l->dbias) backend->column_sums(backend, l->dbias, pass_cast(pass, l->grad_bias), &unquantized);

    make_operands(pass, &l->grad_output);
    const Tensor dweight = fp32_tensor(l->dweight, l->weight.source.rows, l->weight.source.cols);
    const Matmul for_weight = {
        .out = dweight,
        .aux = dweight,
        .a = activation_operand(pass, l->out_major ? &l->grad_output : &l->input, SUM_OVER_ROWS),
        .b = activation_operand(pass, l->out_major ? &l->input : &l->grad_output, SUM_OVER_ROWS),
        .accumulator = l->accumulator,
        .product = pass_cast(pass, l->grad_weight),
        .epilogue = EPILOGUE_ADD,
    };
    backend->matmul(backend, &for_weight);

    const Matmul for_input = {
        .out = pass_tensor(pass, out),
        .aux = pass_tensor(pass, aux),
        .a = activation_operand(pass, &l->grad_output, SUM_OVER_COLS),
        .b = weight_operand(l, false),
        .accumulator = l->accumulator,
        .product = pass_cast(pass, l->grad_input.cast),
        .epilogue = epilogue,
        .tanh_gelu = pass->model->config.tanh_gelu,
    };
    backend->matmul(backend, &for_input);
}

// Every norm feeds one linear layer.
static LayerNorm layernorm_of(const Pass *pass, const Norm *norm, const Linear *fed) {
    return (LayerNorm){
        pass_tensor(pass, fed->input.source), norm->mean, norm->rstd, norm->input, norm->weight, norm->bias};
}

// Adds the output of a branch's last layer to the residual stream, and applies the stream's next norm.
static void end_branch(const Pass *pass, const Linear *last, const Norm *start, const Norm *next,
                       const Linear *fed) {
    const LayerNorm norm = layernorm_of(pass, next, fed);
    const bool fused = !rounds_or_counts(pass, next->residual);
    linear_forward(pass, last, EPILOGUE_ADD, residual(pass, next->input), residual(pass, start->input),
                   fused ? &norm : NULL);
    if (fused) return;
    round_residual(pass, next->input, next->residual);
    pass->backend->layernorm_forward(pass->backend, &norm);
}

// Goes back from the input of `fed` through its norm into the residual stream's gradient. `earlier` is the
// layer whose output last joined the stream, and so takes that gradient next; NULL at the embeddings.
static void norm_backward(const Pass *pass, const Norm *norm, const Linear *fed, const Linear *earlier) {
    const Model *m = pass->model;
    const bool narrows = earlier && earlier->grad_output.source.data != m->dresidual;
    const LayerNorm op = layernorm_of(pass, norm, fed);
    const LayerNormGradients gradients = {
        .dresidual = m->dresidual,
        .accumulate = norm != &m->ln_f,
        .narrowed = narrows ? pass_tensor(pass, earlier->grad_output.source) : NONE,
        .dweight = norm->dweight,
        .dbias = norm->dbias,
        .dout = pass_tensor(pass, fed->grad_input),
    };
    pass->backend->layernorm_backward(pass->backend, &gradients, &op);
    round_residual(pass, m->dresidual, norm->grad_residual);
    if (earlier && !narrows) round_residual(pass, m->dresidual, earlier->grad_output.source.cast);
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
        pass->inputs,          pass->rows, c->context, c->width, c->vocab, (float)c->embed_gain,
        pass->model->packed[1]};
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
    linear_forward(pass, &l->qkv, EPILOGUE_STORE, qkv, NONE, NULL);
    if (pass->model->config.qk_norm) backend->qk_norm_forward(backend, &attention.qkv, &qkv, attention.heads);
    if (l->cache.codes)
        backend->attention_cached(backend, &attention, &l->cache, pass->position);
    else
        backend->attention_forward(backend, &attention);
    end_branch(pass, &l->attn_proj, &l->ln_1, &l->ln_2, &l->fc);
    linear_forward(pass, &l->fc, EPILOGUE_GELU, l->mlp_proj.input.source, l->fc.output, NULL);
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
    linear_backward(pass, &l->mlp_proj, EPILOGUE_GELU_BACKWARD, l->fc.grad_output.source, l->fc.output);
    linear_backward(pass, &l->fc, EPILOGUE_STORE, l->fc.grad_input, NONE);
    norm_backward(pass, &l->ln_2, &l->fc, &l->attn_proj);

    const Attention attention = attention_of(pass, l);
    const Tensor dout = pass_tensor(pass, l->attn_proj.grad_input),
                 dinput = pass_tensor(pass, l->attn_grad_input);
    const Tensor qkv = pass_tensor(pass, l->qkv.output), dqkv = pass_tensor(pass, l->qkv.grad_output.source);
    linear_backward(pass, &l->attn_proj, EPILOGUE_STORE, dout, NONE);
    backend->attention_backward(backend, &dinput, pass_cast(pass, l->grad_scores), &dout, &attention);
    if (pass->model->config.qk_norm)
        backend->qk_norm_backward(backend, &dqkv, &dinput, &qkv, attention.heads);
    linear_backward(pass, &l->qkv, EPILOGUE_STORE, l->qkv.grad_input, NONE);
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
    chunk.salt += (uint64_t)first << 24; // above any sequence's number
    return chunk;
}

void model_logits(const Pass *pass, int64_t first_row, int64_t rows) {
    const Pass chunk = chunk_of(pass, first_row, rows);
    const Linear head = head_from(pass->model, first_row);
    linear_forward(&chunk, &head, EPILOGUE_STORE, head.output, NONE, NULL);
}

// Logits, loss and the way back through the head, so that only one chunk of logits ever exists.
static void run_head(const Pass *pass, int64_t first, int64_t rows) {
    const Pass chunk = chunk_of(pass, first, rows);
    const Linear head = head_from(pass->model, first);
    model_logits(pass, first, rows);
    const CrossEntropy loss = {
        .loss_sum = pass->loss_sum,
        .dlogits = pass->training ? pass_tensor(&chunk, head.grad_output.source) : NONE,
        .logits = pass_tensor(&chunk, head.output),
        .targets = pass->targets + first,
        .gradient_factor = pass->gradient_factor,
        .loss_scale = &pass->model->state.step->scaler.scale,
    };
    pass->backend->cross_entropy(pass->backend, &loss);
    if (pass->training) linear_backward(&chunk, &head, EPILOGUE_STORE, head.grad_input, NONE);
}

static void model_backward(const Pass *pass) {
    const Model *m = pass->model;
    const int64_t last = m->config.layers - 1;
    norm_backward(pass, &m->ln_f, &m->head, &m->layers[last].mlp_proj);
    for (int64_t i = last; i >= 0; i--) {
        if (m->options.recompute && i < last) layer_repeat(pass, i);
        layer_backward(pass, &m->layers[i], i > 0 ? &m->layers[i - 1].mlp_proj : NULL);
        if (pass->gradients_to)
            exchange_gradients(pass->gradients_to, m->layers[i].ln_1.dweight - m->gradients);
    }
    const Embedding embedding = embedding_of(pass);
    pass->backend->embed_backward(pass->backend, m->dwte, m->dwpe, m->dresidual, &embedding);
}

void model_run(const Pass *pass) {
    model_forward(pass);
    const int64_t chunks = ceil_div(pass->model->max_rows, pass->model->head.output.rows);
    const int64_t each = ceil_div(pass->rows, chunks);
    for (int64_t first = 0; first < pass->rows; first += each)
        run_head(pass, first, min_i64(each, pass->rows - first));
    if (pass->training) model_backward(pass);
}

#include "src/quantize/calibration.h"

#include <stdlib.h>

enum { PASS_ROWS = 1024, RANDOM_TOKENS = 1024 }; // Random tokens only have to show which inputs are huge.

static int64_t bytes_of(Matrix m) { return m.rows * m.cols * (int64_t)sizeof(float); }

// Returns the part of the stream that one pass takes from that token on.
static Matrix stream_from(const Calibration *c, int64_t first) {
    return matrix_rows(c->residual, first,
                       min_i64(c->predictor.model.setup.max_rows, c->residual.rows - first));
}

static bool embed_all(Calibration *c, const Dataset *data, Error *error) {
    const Model *m = &c->predictor.model;
    const int64_t context = m->config.context, windows = c->residual.rows / context;
    int32_t *tokens = allocate(2 * (size_t)m->setup.max_rows, sizeof *tokens);
    bool done = true;
    for (int64_t first = 0; done && first < c->residual.rows; first += m->setup.max_rows) {
        const Matrix part = stream_from(c, first);
        if (data->train_count)
            dataset_spread_batch((Batch){tokens, tokens + m->setup.max_rows, part.rows / context}, data,
                                 first / context, windows);
        for (int64_t i = 0; !data->train_count && i < part.rows; i++)
            tokens[i] = (int32_t)(random_bits(0, (uint64_t)(first + i)) % (uint64_t)m->config.vocab);
        const Pass pass = predictor_pass(&c->predictor, tokens, part.rows, 0);
        model_embed(&pass);
        done =
            pass.backend->download(pass.backend, part.data, m->layers[0].ln_1.input, bytes_of(part), error);
    }
    free(tokens);
    return done;
}

static int64_t count_windows(const Inputs *inputs, int64_t tokens) {
    const Dataset *data = &inputs->data;
    const int64_t context = inputs->model.config.context;
    return data->train_count ? min_i64(ceil_div(tokens, context), dataset_whole_windows(data))
                             : ceil_div(RANDOM_TOKENS, context);
}

static PredictorShape shape_of(const Inputs *inputs, int64_t tokens) {
    const int64_t context = inputs->model.config.context;
    return (PredictorShape){.rows = min_i64(count_windows(inputs, tokens), ceil_div(PASS_ROWS, context)) *
                                    context,
                            .logit_rows = 1,
                            .advice = "lower --context"};
}

CalibrationBytes calibration_bytes(const Inputs *inputs, int64_t tokens) {
    const ModelConfig *c = &inputs->model.config;
    const PredictorShape shape = shape_of(inputs, tokens);
    const InferenceOptions options = {0};
    return (CalibrationBytes){.predictor = predictor_bytes(inputs, &options, recipe_fp32(), shape),
                              .activations = (count_windows(inputs, tokens) * c->context * c->width +
                                              shape.rows * widest_in_layer(c)) *
                                             (int64_t)sizeof(float)};
}

bool calibration_open(Calibration *c, const Inputs *inputs, int64_t tokens, Backend *cpu, Error *error) {
    const ModelConfig *config = &inputs->model.config;
    *c = (Calibration){
        .cpu = cpu, .residual = matrix_new(count_windows(inputs, tokens) * config->context, config->width)};
    return predictor_open(&c->predictor, inputs, &(InferenceOptions){0}, recipe_fp32(),
                          shape_of(inputs, tokens), error) &&
           embed_all(c, &inputs->data, error) && dataset_check(&inputs->data, error);
}

void calibration_close(Calibration *c) {
    predictor_close(&c->predictor);
    free(c->residual.data);
}

void statistics_free(InputStatistics *seen) {
    free(seen->hessian.data);
    free(seen->amax);
    free(seen->sums);
    *seen = (InputStatistics){0};
}

static bool add_inputs(InputStatistics *seen, const Calibration *c, const Linear *linear, int64_t rows,
                       Error *error) {
    Backend *backend = c->predictor.backend;
    const Matrix x = matrix_new(rows, linear->input.source.cols);
    if (!seen->amax) {
        seen->hessian = matrix_new(x.cols, x.cols);
        seen->amax = allocate((size_t)x.cols, sizeof(float));
        seen->sums = allocate((size_t)x.cols, sizeof(double));
    }
    seen->tokens += rows;
    const bool read = backend->download(backend, x.data, linear->input.source.data, bytes_of(x), error);
    algebra_add_product(c->cpu, seen->hessian, x, x);
    for (int64_t r = 0; r < rows; r++) {
        const float *row = matrix_row(x, r);
        for (int64_t k = 0; k < x.cols; k++) seen->sums[k] += row[k];
        for (int64_t k = 0; k < x.cols; k++)
            seen->amax[k] = fabsf(row[k]) > seen->amax[k] ? fabsf(row[k]) : seen->amax[k];
    }
    free(x.data);
    for (int64_t k = 0; read && k < x.cols; k++)
        if (!isfinite(matrix_row(seen->hessian, k)[k]))
            return BAD_INPUT(error,
                             "the model's activations overflow even in fp32, so it cannot be quantized");
    return read;
}

static Pass run_layer(const Calibration *c, int layer, Matrix part, LayerMode mode) {
    const Pass pass = {.backend = c->predictor.backend, .model = &c->predictor.model, .rows = part.rows};
    const Layer *l = &pass.model->layers[layer];
    pass.backend->upload(pass.backend, l->ln_1.input, part.data, bytes_of(part));
    layer_forward(&pass, l, mode);
    return pass;
}

bool calibration_observe(InputStatistics seen[MODULE_COUNT], Calibration *c, int layer, Error *error) {
    const Model *m = &c->predictor.model;
    for (int64_t first = 0; first < c->residual.rows; first += m->setup.max_rows) {
        const Pass pass = run_layer(c, layer, stream_from(c, first), LAYER_INPUTS_ONLY);
        for (ModuleId id = FIRST_IN_LAYER; id <= LAST_IN_LAYER; id++) {
            const Linear *linear = model_linear(m, (Module){id, layer});
            if (linear && !add_inputs(&seen[id], c, linear, pass.rows, error)) return false;
        }
    }
    return true;
}

void calibration_replace(Calibration *c, Module linear, Matrix weights, Matrix bias) {
    Backend *backend = c->predictor.backend;
    const Linear *l = model_linear(&c->predictor.model, linear);
    const Matrix transposed = matrix_new(l->out_major ? weights.cols : 0, weights.rows);
    for (int64_t n = 0; n < transposed.rows; n++)
        for (int64_t k = 0; k < transposed.cols; k++)
            matrix_row(transposed, n)[k] = matrix_row(weights, k)[n];
    backend->upload(backend, l->weight.source.data, l->out_major ? transposed.data : weights.data,
                    bytes_of(weights));
    free(transposed.data);
    if (bias.data) backend->upload(backend, l->bias.data, bias.data, bytes_of(bias));
}

bool calibration_advance(InputStatistics *at_head, Calibration *c, int layer, Error *error) {
    const Model *m = &c->predictor.model;
    const bool last = layer == m->config.layers - 1;
    for (int64_t first = 0; first < c->residual.rows; first += m->setup.max_rows) {
        const Matrix part = stream_from(c, first);
        const Pass pass = run_layer(c, layer, part, LAYER_ALONE);
        const bool read =
            last ? add_inputs(at_head, c, &m->head, pass.rows, error)
                 : pass.backend->download(pass.backend, part.data, m->layers[layer].next_norm->input,
                                          bytes_of(part), error);
        if (!read) return false;
    }
    return true;
}

#include "src/infer/predictor.h"

#include <inttypes.h>

#include "src/storage/quantized_file.h"

static void plan(Predictor *p, Arena *arena) {
    model_plan(&p->model, arena, p->backend);
    p->feed = ARENA_ARRAY(arena, int32_t, 2 * p->model.max_rows);
    p->loss_sum = ARENA_ARRAY(arena, double, 1);
}

static KvCache cache_of(const char *format, int64_t capacity) {
    const bool integers = strcmp(format, "int8") == 0;
    return (KvCache){.capacity = capacity,
                     .integers = integers,
                     .format = integers || strcmp(format, "e4m3") == 0 ? FORMAT_E4M3
                               : strcmp(format, "fp16") == 0           ? FORMAT_FP16
                                                                       : 0};
}

bool predictor_open(Predictor *p, const Experiment *e, const Settings *s, const Recipe *recipe,
                    PredictorShape shape, Error *error) {
    Backend *backend = e->backend;
    *p = (Predictor){.backend = backend};
    ModelOptions options = model_options_of(s, shape.rows);
    options.weights_format = recipe->optimizer.weights;
    options.padded_count = parameter_total(&e->config);
    options.forward_only = true;
    options.cache = cache_of(s->kv_cache, shape.cached);
    if (shape.logit_rows) options.logit_rows = shape.logit_rows;
    model_create(&p->model, &e->config, recipe, &options);
    if (e->config.blocks.kind && recipe != recipe_from_name("fp32"))
        return BAD_INPUT(error, "%s is quantized, and computes as it was quantized to; leave --recipe out",
                         s->model);
    if (!recipe_check(recipe, &e->config, error)) return false;
    Arena arena = {0};
    plan(p, &arena);
    const Extents extents = model_extents(&p->model);
    const int64_t bytes = saturating_add(arena.used, backend->scratch_bytes(backend, &extents));
    if (bytes > backend->memory_bytes)
        return BAD_INPUT(
            error, "%s needs %" PRId64 " bytes (%.1f GiB) of memory in %s, and --device %s has %.1f GiB",
            s->model, bytes, (double)bytes / 0x1p30, recipe->name, backend->device,
            (double)backend->memory_bytes / 0x1p30);
    void *memory;
    if (!backend->reserve(backend, &memory, arena.used, &extents, error)) return false;
    plan(p, &(Arena){.base = memory});
    const ParameterArray weights = {backend, p->model.weights.data, NULL, options.weights_format,
                                    CODING_NONE};
    if (!weights_load(&weights, &e->config, &e->init, "", error)) return false;
    for (Parameter row = {0}; parameter_next(&row, &e->config);)
        if (row.packing.kind &&
            !packed_load(backend, &p->model.packed[row.number], &e->config, &row, &e->init, error))
            return false;
    model_cast_weights(&(Pass){.backend = backend, .model = &p->model}, false);
    return true;
}

void predictor_close(Predictor *p) {
    if (p->backend) p->backend->release(p->backend);
    model_destroy(&p->model);
}

Pass predictor_pass(const Predictor *p, const int32_t *inputs, int64_t rows, int64_t position) {
    p->backend->upload(p->backend, p->feed, inputs, rows * (int64_t)sizeof *inputs);
    return (Pass){.backend = p->backend,
                  .model = &p->model,
                  .inputs = p->feed,
                  .targets = p->feed + p->model.max_rows,
                  .rows = rows,
                  .position = position,
                  .loss_sum = p->loss_sum};
}

bool predictor_add_loss(double *sum, const Predictor *p, Batch batch, Error *error) {
    Backend *backend = p->backend;
    const Pass pass = predictor_pass(p, batch.inputs, batch.rows * p->model.config.context, 0);
    backend->upload(backend, p->feed + p->model.max_rows, batch.targets,
                    pass.rows * (int64_t)sizeof *batch.targets);
    backend->upload(backend, p->loss_sum, sum, sizeof *sum);
    model_run(&pass);
    return backend->download(backend, sum, p->loss_sum, sizeof *sum, error);
}

bool predictor_logits(float *logits, const Pass *pass, int64_t first_row, int64_t rows, Error *error) {
    const Tensor *output = &pass->model->head.output;
    const Format format = output->cast.format;
    const int64_t vocab = pass->model->config.vocab, count = rows * vocab;
    const int64_t run = output->cols == vocab ? count : vocab; // that lies between two paddings
    model_logits(pass, first_row, rows);
    for (int64_t at = 0; at < count; at += run)
        if (!pass->backend->download(pass->backend, (char *)logits + at * format_bytes(format),
                                     tensor_at(output, at / vocab, 0), run * format_bytes(format), error))
            return false;
    for (int64_t i = count - 1; format_bytes(format) == 2 && i >= 0;
         i--) { // widened in place, so from the end
        uint16_t code;
        memcpy(&code, (const char *)logits + 2 * i, sizeof code);
        logits[i] =
            format == FORMAT_BF16 ? float_from_bits((uint32_t)code << 16) : format_decode(FORMAT_FP16, code);
    }
    return true;
}

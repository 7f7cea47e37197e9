#include "src/quantize/quantizer.h"

#include <stdlib.h>

#include "kernels/host/machine.h"
#include "src/base/progress_bar.h"
#include "src/quantize/calibration.h"
#include "src/storage/quantized_file.h"

const char *const METHOD_NAMES[METHODS] = {"rtn", "gptq", "awq"};

Scheme scheme_of(const Settings *s) {
    Method method = METHOD_RTN;
    while (method < METHOD_AWQ && strcmp(METHOD_NAMES[method], s->method) != 0) method++;
    return (Scheme){codes_called(s->weights), method, strcmp(s->activations, "int8") == 0};
}

ModelConfig quantized_config(const ModelConfig *source, Scheme scheme, const Settings *s) {
    ModelConfig c = *source;
    const CodeKind embedding = codes_called(s->embedding);
    const bool grouped = settings_given(s, &s->group), narrow_embedding = code_bits(embedding) == 4;
    c.blocks = (Packing){scheme.weights, grouped ? s->group : usual_group(scheme.weights),
                         s->zero_point && codes_are_integers(scheme.weights)};
    c.embedding = (Packing){embedding, grouped && narrow_embedding ? s->group : usual_group(embedding),
                            s->zero_point && embedding == CODES_INT4};
    c.integer_inputs = scheme.integer_inputs;
    return c;
}

typedef struct {
    const Experiment *experiment;
    const Settings *settings;
    ModelConfig config; // the quantized one
    Method method;
    Backend *cpu;
    Calibration calibration;
    PackedMatrix *packed; // by row of the parameter table; its words start its memory
    Matrix *changed;      // likewise, the fp32 parameters that are not the source's any more
    ProgressBar progress;
} Job;

// A packed one as [inputs, outputs]. The file has been checked.
static Matrix read_weights(const Job *job, const Parameter *p) {
    StoredTensor stored;
    Error never;
    safetensors_find(&stored, &job->experiment->init, p->name, &never);
    const bool as_stored = parameter_in_block(p) || !p->packing.kind;
    const Matrix w = as_stored ? matrix_new(p->rows, p->cols) : matrix_new(p->cols, p->rows);
    float *row = allocate((size_t)p->cols, sizeof *row);
    for (int64_t r = 0; r < p->rows; r++) {
        stored_tensor_read(as_stored ? matrix_row(w, r) : row, &stored, r * p->cols, p->cols);
        for (int64_t c = 0; !as_stored && c < p->cols; c++) matrix_row(w, c)[r] = row[c];
    }
    free(row);
    safetensors_release(&job->experiment->init);
    return w;
}

// The fp32 parameter after a packed one: a matrix's bias, or the positions after the token embeddings.
static Matrix change_next(Job *job, Parameter p) {
    parameter_next(&p, &job->config);
    return job->changed[p.number] = read_weights(job, &p);
}

static Rounding begin_rounding(Job *job, const Parameter *p, InputStatistics seen) {
    Arena arena = {0};
    packed_plan(&job->config, p, &arena);
    job->packed[p->number] = packed_plan(&job->config, p, &(Arena){allocate((size_t)arena.used, 1), 0});
    return (Rounding){job->cpu, p->packing, read_weights(job, p), seen, &job->packed[p->number]};
}

static void scale_inputs(const Rounding *r, void (*choose)(float *, const Rounding *)) {
    float *factors = choose ? allocate((size_t)r->weights.rows, sizeof *factors) : NULL;
    if (choose) choose(factors, r);
    rounding_scale_inputs(r, factors);
    free(factors);
}

static void round_linear(Job *job, const Parameter *p, InputStatistics seen, int64_t layer, int linear) {
    const Settings *s = job->settings;
    const Rounding r = begin_rounding(job, p, seen);
    scale_inputs(&r, job->config.integer_inputs  ? input_scales_for_integers
                     : job->method == METHOD_AWQ ? input_scales_by_awq
                                                 : NULL);
    rounding_choose_levels(&r, job->method != METHOD_RTN && code_bits(r.packing.kind) == 4);
    const double damping = job->method == METHOD_GPTQ ? rounding_by_gptq(&r, s->damping, s->act_order) : 0;
    if (job->method != METHOD_GPTQ) rounding_to_nearest(&r);
    if (damping > s->damping) {
        char note[160];
        snprintf(note, sizeof note, "the Hessian of %s is singular, and needed a damping of %g", p->name,
                 damping);
        progress_bar_note(&job->progress, note);
    }
    for (int64_t k = 0; k < r.weights.rows; k++)
        for (int64_t n = 0; n < r.weights.cols; n++) matrix_row(r.weights, k)[n] *= r.packed->input_scales[k];
    const Matrix bias = job->method == METHOD_RTN ? (Matrix){0} : change_next(job, *p);
    if (bias.data) {
        const Matrix original = read_weights(job, p);
        rounding_correct_bias(bias.data, original, r.weights, &seen);
        free(original.data);
    }
    calibration_replace(&job->calibration, layer, linear, r.weights, bias);
    free(r.weights.data);
}

// What all tokens have in common need not be rounded. In the head it moves every logit alike, which no
// softmax sees, and the embeddings' can be added with the positions.
static void center_tokens(Job *job, const Parameter *p, Matrix table) {
    const Matrix means = matrix_new(1, table.rows);
    rounding_center(means.data, table);
    const Matrix positions = strcmp(p->prefix, "lm_head") == 0 ? (Matrix){0} : change_next(job, *p);
    for (int64_t i = 0; i < positions.rows * positions.cols; i++)
        positions.data[i] += means.data[i % means.cols];
    free(means.data);
}

// A few of the head's inputs can be a hundred times the rest, so whatever the method, it gets AWQ's scales.
// It is rounded to nearest, because a tied head is also read as the embeddings.
static void round_embeddings(Job *job, InputStatistics at_head) {
    for (Parameter p = {0}; parameter_next(&p, &job->config);) {
        if (!p.packing.kind || parameter_in_block(&p)) continue;
        const bool is_head = job->config.head == HEAD_TIED || strcmp(p.prefix, "lm_head") == 0;
        const Rounding r = begin_rounding(job, &p, at_head);
        center_tokens(job, &p, r.weights);
        scale_inputs(&r, is_head ? input_scales_by_awq : NULL);
        rounding_choose_levels(&r, false);
        rounding_to_nearest(&r);
        free(r.weights.data);
    }
}

static bool round_all(Job *job, Error *error) {
    const bool observes = job->method != METHOD_RTN || job->config.integer_inputs;
    InputStatistics seen[LINEARS] = {0}, at_head = {0};
    Parameter p = {0};
    bool done = true;
    for (int64_t layer = 0; done && layer < job->config.layers; layer++) {
        progress_bar_count(&job->progress, "layer", layer + 1);
        done = !observes || calibration_observe(seen, &job->calibration, layer, error);
        for (int i = 0; i < LINEARS; statistics_free(&seen[i++])) {
            while (parameter_next(&p, &job->config) && !(p.packing.kind && parameter_in_block(&p))) continue;
            if (done) round_linear(job, &p, seen[i], layer, i);
        }
        done = done && calibration_advance(&at_head, &job->calibration, layer, error);
    }
    if (done) round_embeddings(job, at_head);
    statistics_free(&at_head);
    progress_bar_end(&job->progress);
    return done;
}

static bool write_file(const Job *job, const char *path, Error *error) {
    int64_t bytes;
    cJSON *header = weights_header(&bytes, &job->config, &job->experiment->vocabulary);
    cJSON_AddStringToObject(json_member(header, METADATA_KEY), "ampc_method", METHOD_NAMES[job->method]);
    TensorWriter writer;
    tensor_writer_open(&writer, path, header, bytes, true);
    for (Parameter p = {0}; parameter_next(&p, &job->config);) {
        if (p.packing.kind)
            packed_write(&writer, &job->config, &p, &job->packed[p.number]);
        else if (job->changed[p.number].data)
            tensor_writer_add(&writer, job->changed[p.number].data,
                              parameter_size(&p) * (int64_t)sizeof(float));
        else
            tensor_writer_copy(&writer, &job->experiment->init, p.name);
    }
    return tensor_writer_close(&writer, error);
}

bool quantize_model(int64_t *bytes, const char *folder, Scheme scheme, const Experiment *e, const Settings *s,
                    Error *error) {
    char label[32];
    snprintf(label, sizeof label, "%s %s", CODE_NAMES[scheme.weights], METHOD_NAMES[scheme.method]);
    const int64_t rows = parameter_tensors(&e->config) + 1;
    Job job = {.experiment = e,
               .settings = s,
               .config = quantized_config(&e->config, scheme, s),
               .method = scheme.method,
               .packed = allocate((size_t)rows, sizeof(PackedMatrix)),
               .changed = allocate((size_t)rows, sizeof(Matrix)),
               .progress = progress_bar_begin(label, e->config.layers, 0)};
    const bool on_cpu = e->backend->threads > 0;
    const Path path = path_join(folder, WEIGHTS_FILE);
    const bool done = algebra_open(&job.cpu, on_cpu ? s->isa : "auto",
                                   on_cpu ? e->backend->threads : (int)machine_cores(), error) &&
                      calibration_open(&job.calibration, e, s, job.cpu, error) && round_all(&job, error) &&
                      write_file(&job, path.text, error);
    *bytes = file_size(path.text);
    calibration_close(&job.calibration);
    if (job.cpu) job.cpu->close(job.cpu);
    for (int64_t i = 0; i < rows; i++) free(job.packed[i].words), free(job.changed[i].data);
    free(job.packed);
    free(job.changed);
    return done;
}

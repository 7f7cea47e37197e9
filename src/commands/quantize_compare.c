// `quantize --compare`: each scheme's size, quality and speed, from the file that it really writes.
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "src/base/progress_bar.h"
#include "src/infer/sampler.h"
#include "src/quantize/quantizer.h"
#include "src/storage/quantized_file.h"
#include "src/storage/saved_model.h"

enum { LOGIT_ROWS = 256, TIMED_TOKENS = 64 };

static const Scheme USUAL[] = {
    {CODES_INT8, METHOD_RTN, false}, {CODES_INT8, METHOD_RTN, true},   {CODES_E4M3, METHOD_RTN, false},
    {CODES_INT4, METHOD_RTN, false}, {CODES_INT4, METHOD_GPTQ, false}, {CODES_INT4, METHOD_AWQ, false},
    {CODES_E2M1, METHOD_RTN, false}, {CODES_E2M1, METHOD_GPTQ, false},
};
enum { MOST_SCHEMES = sizeof USUAL / sizeof *USUAL };

typedef struct {
    const Experiment *base;
    const Settings *settings;
    int64_t windows;
    float *hidden; // [windows, context, D]: the input of fp32's head, from which its logits come back cheaply
    bool has_hidden;
    cJSON *rows;
} Comparison;

// Sums over the tokens.
typedef struct {
    double loss, divergence, agreements;
} Score;

// The divergence is Kullback and Leibler's, of the model's predictions q from fp32's p.
static void score_token(Score *score, const float *p, const float *q, int64_t count, int32_t target) {
    int64_t best_p = 0, best_q = 0;
    for (int64_t i = 1; i < count; i++)
        best_p = p[i] > p[best_p] ? i : best_p, best_q = q[i] > q[best_q] ? i : best_q;
    double sum_p = 0, sum_q = 0, gaps = 0;
    for (int64_t i = 0; i < count; i++) {
        const float log_p = p[i] - p[best_p], log_q = q[i] - q[best_q], weight = expf(log_p);
        sum_p += weight, sum_q += expf(log_q), gaps += weight * (log_p - log_q);
    }
    score->loss += log(sum_q) - (q[target] - q[best_q]);
    score->divergence += gaps / sum_p + log(sum_q / sum_p);
    score->agreements += best_p == best_q;
}

// The first model is fp32 itself, which leaves its hidden states for the others.
static bool score_window(Score *score, Comparison *c, const Predictor *model, const Predictor *reference,
                         int64_t window, Error *error) {
    const ModelConfig *config = &c->base->config;
    const int64_t T = config->context, V = config->vocab, bytes = T * config->width * (int64_t)sizeof(float);
    const int64_t at_once = model->model.head.output.rows;
    int32_t *tokens = allocate(2 * (size_t)T, sizeof *tokens);
    float *p = allocate(2 * (size_t)(at_once * V), sizeof *p), *q = p + at_once * V,
          *hidden = c->hidden + window * T * config->width;
    dataset_validation_batch((Batch){tokens, tokens + T, 1}, &c->base->data, window);
    const Pass pass = predictor_pass(model, tokens, T, 0), exact = predictor_pass(reference, tokens, T, 0);
    model_forward(&pass);
    bool done = c->has_hidden || model->backend->download(model->backend, hidden,
                                                          model->model.head.input.source.data, bytes, error);
    reference->backend->upload(reference->backend, reference->model.head.input.source.data, hidden, bytes);
    for (int64_t first = 0; done && first < T; first += at_once) {
        const int64_t rows = min_i64(at_once, T - first);
        done =
            predictor_logits(p, &exact, first, rows, error) && predictor_logits(q, &pass, first, rows, error);
        for (int64_t r = 0; done && r < rows; r++)
            score_token(score, p + r * V, q + r * V, V, tokens[T + first + r]);
    }
    free(tokens);
    free(p);
    return done;
}

static bool score_model(Score *score, Comparison *c, const Experiment *e, const Recipe *recipe,
                        const char *label, Error *error) {
    const PredictorShape shape = {e->config.context, LOGIT_ROWS, 0};
    Predictor model = {0}, reference = {0};
    bool done = predictor_open(&model, e, c->settings, recipe, shape, error) &&
                predictor_open(&reference, c->base, c->settings, recipe_from_name("fp32"), shape, error);
    ProgressBar progress = progress_bar_begin(label, c->windows, 0);
    for (int64_t window = 0; done && window < c->windows; window++) {
        progress_bar_count(&progress, "window", window + 1);
        done = score_window(score, c, &model, &reference, window, error);
    }
    progress_bar_end(&progress);
    c->has_hidden = true;
    predictor_close(&model);
    predictor_close(&reference);
    return done;
}

static bool time_sampling(double *tokens_per_s, const Experiment *e, const Settings *s, const Recipe *recipe,
                          Error *error) {
    Sampler sampler;
    int32_t token;
    bool done = sampler_open(&sampler, e, s, recipe, TIMED_TOKENS + 2, error);
    if (done) sampler_start(&sampler, (uint16_t[]){0}, 1);
    done = done && sampler_next(&token, &sampler, error);
    const double started = seconds_now();
    for (int i = 0; done && i < TIMED_TOKENS; i++) done = sampler_next(&token, &sampler, error);
    *tokens_per_s = TIMED_TOKENS / (seconds_now() - started);
    sampler_close(&sampler);
    return done;
}

typedef struct {
    const char *format, *activations, *method;
    int64_t bytes;
} Label;

static void add_row(Comparison *c, Label label, Score score, double tokens_per_s) {
    const double tokens = (double)(c->windows * c->base->config.context), loss = score.loss / tokens;
    const double divergence = fmax(0, score.divergence / tokens);
    cJSON *row = json_append_object(c->rows);
    cJSON_AddStringToObject(row, "format", label.format);
    cJSON_AddStringToObject(row, "activations", label.activations);
    cJSON_AddItemToObject(row, "method",
                          label.method ? cJSON_CreateString(label.method) : cJSON_CreateNull());
    cJSON_AddNumberToObject(row, "bytes", (double)label.bytes);
    cJSON_AddNumberToObject(row, "loss", loss);
    cJSON_AddNumberToObject(row, "perplexity", exp(loss));
    cJSON_AddNumberToObject(row, "divergence", isfinite(loss) ? divergence : NAN);
    cJSON_AddNumberToObject(row, "agreement", score.agreements / tokens);
    cJSON_AddNumberToObject(row, "tokens_per_s", tokens_per_s);
}

// In a back end of its own, since fp32's head stays in the first.
static bool measure(Comparison *c, const char *model, const char *recipe_name, Label label, Error *error) {
    const Recipe *recipe = recipe_from_name(recipe_name);
    Settings s = *c->settings;
    snprintf(s.model, sizeof s.model, "%s", model);
    if (strcmp(model, c->settings->model) != 0) *s.tokenizer_from = '\0';
    if (c->base->backend->threads == 0) snprintf(s.isa, sizeof s.isa, "auto"); // in place of the GPU's own
    Experiment e;
    Score score = {0};
    double tokens_per_s = NAN;
    const bool opened = experiment_open_model(&e, &s, error);
    // It stays mapped, and an interrupt then leaves nothing behind.
    if (label.method && !*s.out) unlink(path_join(model, WEIGHTS_FILE).text);
    const bool done =
        opened && score_model(&score, c, &e, recipe, label.format, error) &&
        (time_sampling(&tokens_per_s, &e, &s, recipe, error) || error->status == STATUS_SAFEGUARD);
    experiment_close(&e);
    if (done) add_row(c, label, score, isfinite(score.loss) ? tokens_per_s : NAN);
    return done;
}

// A flag narrows the usual list. A choice that is not on it is tried in each method, or on each format.
static int list_schemes(Scheme *list, const Settings *s) {
    const bool weights = settings_given(s, s->weights), method = settings_given(s, s->method),
               activations = settings_given(s, s->activations);
    const Scheme chosen = scheme_of(s);
    int count = 0;
    if (weights || (activations && chosen.integer_inputs)) {
        for (Method m = METHOD_RTN; m < METHODS; m++)
            if (method ? m == chosen.method : !(chosen.integer_inputs && m == METHOD_AWQ))
                list[count++] = (Scheme){chosen.weights, m, chosen.integer_inputs};
    } else if (method) {
        for (CodeKind kind = CODES_INT8; kind < CODE_KINDS; kind++)
            list[count++] = (Scheme){kind, chosen.method, false};
    } else {
        for (int i = 0; i < MOST_SCHEMES; i++)
            if (!activations || !USUAL[i].integer_inputs) list[count++] = USUAL[i];
    }
    return count;
}

static Path folder_of(const char *parent, Scheme scheme) {
    char name[48];
    snprintf(name, sizeof name, "%s%s_%s", CODE_NAMES[scheme.weights], scheme.integer_inputs ? "_int8" : "",
             METHOD_NAMES[scheme.method]);
    return path_join(parent, name);
}

static bool measure_all(Comparison *c, const char *parent, bool keep, Error *error) {
    const Settings *s = c->settings;
    const int64_t parameters = parameter_total(&c->base->config);
    Scheme schemes[MOST_SCHEMES];
    const int count = list_schemes(schemes, s);
    bool done = true;
    for (int i = 0; done && keep && i < count; i++)
        done = saved_model_claim(folder_of(parent, schemes[i]).text, &c->base->init, s->overwrite, error);
    done = done && measure(c, s->model, "fp32", (Label){"fp32", "fp32", NULL, 4 * parameters}, error) &&
           measure(c, s->model, "fp16", (Label){"fp16", "fp16", NULL, 2 * parameters}, error);
    for (const Scheme *scheme = schemes; done && scheme < schemes + count; scheme++) {
        const Path folder = keep ? folder_of(parent, *scheme) : path_join(parent, ".");
        Label label = {CODE_NAMES[scheme->weights], scheme->integer_inputs ? "int8" : "fp32",
                       METHOD_NAMES[scheme->method], 0};
        done = quantize_model(&label.bytes, folder.text, *scheme, c->base, s, error) &&
               measure(c, folder.text, "fp32", label, error);
    }
    return done;
}

static double number_at(const cJSON *row, const char *key) {
    return cJSON_GetNumberValue(json_member(row, key));
}

static void print_table(const Comparison *c) {
    printf("On %" PRId64 " held-out tokens, in windows of %" PRId64 "\n\n",
           c->windows * c->base->config.context, c->base->config.context);
    printf("%-8s%-13s%-7s%12s%9s%12s%9s%12s%10s%10s\n", "format", "activations", "method", "bytes", "loss",
           "perplexity", "rise", "divergence", "same top", "tokens/s");
    const cJSON *row;
    cJSON_ArrayForEach (row, c->rows) {
        const char *method = cJSON_GetStringValue(json_member(row, "method"));
        printf("%-8s%-13s%-7s%12.0f%9.4f%12.3f%+8.1f%%%12.5f%9.1f%%%10.0f\n", json_text_or(row, "format", ""),
               json_text_or(row, "activations", ""), method ? method : "-", number_at(row, "bytes"),
               number_at(row, "loss"), number_at(row, "perplexity"),
               100 * expm1(number_at(row, "loss") - number_at(c->rows->child, "loss")),
               number_at(row, "divergence"), 100 * number_at(row, "agreement"),
               number_at(row, "tokens_per_s"));
    }
}

bool quantize_and_compare(const Experiment *e, const Settings *s, Error *error) {
    Comparison c = {.base = e, .settings = s, .windows = dataset_validation_windows(&e->data)};
    if (c.windows == 0)
        return BAD_INPUT(error, "--compare needs held-out text of more than one context; raise "
                                "--val-fraction, lower --context, or give --val-data");
    Path scratch = path_join(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "train_gpt-XXXXXX");
    if (!*s->out && !mkdtemp(scratch.text)) return cannot_create(scratch.text, error);
    cJSON *report = cJSON_CreateObject();
    cJSON_AddNumberToObject(report, "tokens", (double)(c.windows * e->config.context));
    c.rows = cJSON_AddArrayToObject(report, "models");
    c.hidden = allocate((size_t)(c.windows * e->config.context * e->config.width), sizeof(float));
    const bool done = measure_all(&c, *s->out ? s->out : scratch.text, *s->out, error);
    free(c.hidden);
    if (!*s->out) rmdir(scratch.text);
    if (done && !s->json) print_table(&c);
    if (done && s->json)
        json_print(report);
    else
        cJSON_Delete(report);
    return done;
}

// `train_gpt quantize`: a model in 4 or 8 bits, or with --compare a table of the ways to get there.
#include <inttypes.h>

#include "src/commands/commands.h"
#include "src/quantize/quantizer.h"
#include "src/storage/quantized_file.h"
#include "src/storage/saved_model.h"

static bool check_flags(const Settings *s, Scheme scheme, Error *error) {
    const bool any_format = s->compare && !settings_given(s, s->weights),
               any_method = s->compare && !settings_given(s, s->method);
    if (!s->compare && !*s->out)
        return BAD_INPUT(error, "quantize needs --out, the folder to write, or --compare");
    if (s->group > 0 && s->group < SMALLEST_GROUP)
        return BAD_INPUT(error, "--group must be at least %d, or 0 for a scale per output channel",
                         SMALLEST_GROUP);
    if (s->zero_point && !any_format && !codes_are_integers(scheme.weights))
        return BAD_INPUT(error, "--zero-point needs --weights int8 or int4");
    if (scheme.integer_inputs && scheme.weights != CODES_INT8)
        return BAD_INPUT(error, "--activations int8 needs --weights int8");
    if (scheme.integer_inputs && scheme.method == METHOD_AWQ)
        return BAD_INPUT(
            error, "--activations int8 chooses the input scales that AWQ would; use --method rtn or gptq");
    return any_method || scheme.method == METHOD_GPTQ ||
           (!settings_given(s, &s->damping) && !settings_given(s, &s->act_order)) ||
           BAD_INPUT(error, "--damping and --act-order need --method gptq");
}

static bool needs_data(const Settings *s, Scheme scheme) {
    return s->compare || scheme.method != METHOD_RTN || settings_given(s, s->data);
}

static bool check_data_flags(const Settings *s, Scheme scheme, Error *error) {
    if (!s->compare && (settings_given(s, s->val_data) || settings_given(s, &s->eval_windows)))
        return BAD_INPUT(error, "--val-data and --eval-windows need --compare");
    const bool about_data = settings_given(s, &s->calibration_tokens) || settings_given(s, s->data_format) ||
                            settings_given(s, &s->val_fraction);
    return !about_data || needs_data(s, scheme) ||
           BAD_INPUT(error, "--calibration-tokens, --data-format and --val-fraction need --data");
}

static bool open_inputs(Experiment *e, Settings *s, Scheme scheme, Error *error) {
    if (!experiment_open_model(e, s, error) || !experiment_check_unquantized(e, error)) return false;
    if (e->config.width > MOST_INTEGER_INPUTS / 4)
        return BAD_INPUT(error, "quantize takes a width of at most %d", MOST_INTEGER_INPUTS / 4);
    return !needs_data(s, scheme) || dataset_open(&e->data, &e->vocabulary, s, error);
}

static bool write_one(const Experiment *e, const Settings *s, Scheme scheme, Error *error) {
    int64_t bytes;
    if (!saved_model_claim(s->out, &e->init, s->overwrite, error) ||
        !quantize_model(&bytes, s->out, scheme, e, s, error))
        return false;
    const double bits = 8 * (double)bytes / (double)parameter_total(&e->config);
    if (!s->json) {
        printf("%s: %" PRId64 " bytes, which is %.2f bits a parameter and %.1f%% of fp32's size\n", s->out,
               bytes, bits, bits / 0.32);
        return true;
    }
    cJSON *json = cJSON_CreateObject();
    cJSON_AddStringToObject(json, "dir", path_absolute(s->out).text);
    cJSON_AddNumberToObject(json, "bytes", (double)bytes);
    cJSON_AddNumberToObject(json, "bits_per_parameter", bits);
    json_print(json);
    return true;
}

bool command_quantize(Settings *s, Error *error) {
    const Scheme scheme = scheme_of(s);
    if (!check_flags(s, scheme, error) || !check_data_flags(s, scheme, error) ||
        !settings_resolve(s, 0, error))
        return false;
    Experiment e;
    const bool done = open_inputs(&e, s, scheme, error) &&
                      (s->compare ? quantize_and_compare(&e, s, error) : write_one(&e, s, scheme, error));
    experiment_close(&e);
    return done;
}

// Matmul throughput per format, and a model's speed and memory per recipe. It needs no data.
#include <inttypes.h>

#include "src/base/format_names.h"
#include "src/commands/commands.h"
#include "src/settings/recipe_list.h"
#include "src/train/throughput.h"

static const Format FORMATS[] = {FORMAT_FP32, FORMAT_TF32, FORMAT_FP16, FORMAT_BF16, FORMAT_E4M3};
enum { FORMAT_COUNT = sizeof FORMATS / sizeof *FORMATS };

typedef struct {
    const Experiment *experiment;
    const Settings *settings;
    double matmul_rates[FORMAT_COUNT];
    cJSON *json;
} Bench;

// A row is shown as soon as it is measured, unless the output is JSON.
#define SHOW(bench, ...) ((void)(!(bench)->settings->json && printf(__VA_ARGS__) >= 0 && fflush(stdout) == 0))

static bool bench_matmuls(Bench *b, Error *error) {
    Backend *backend = b->experiment->backend;
    int64_t size = b->settings->matmul_size;
    if (size == 0 && !throughput_choose_size(&size, backend, error)) return false;
    cJSON *rows = cJSON_AddArrayToObject(b->json, "matmuls");
    SHOW(b, "%-12s %6s %10s\n", "matmul", "size", "TFLOP/s");
    for (int i = 0; i < FORMAT_COUNT; i++) {
        if (!throughput_of_matmul(&b->matmul_rates[i], backend, FORMATS[i], size, b->settings->seconds,
                                  error))
            return false;
        const FormatName own = format_name(FORMATS[i]);
        const char *name = FORMATS[i] == FORMAT_E4M3 ? "fp8" : own.text;
        const bool emulated = backend->emulates(backend, FORMATS[i]);
        cJSON *row = json_append_object(rows);
        cJSON_AddStringToObject(row, "format", name);
        cJSON_AddNumberToObject(row, "size", (double)size);
        cJSON_AddNumberToObject(row, "tflops", b->matmul_rates[i] / 1e12);
        cJSON_AddBoolToObject(row, "emulated", emulated);
        SHOW(b, "%-12s %6" PRId64 " %#10.3g%s\n", name, size, b->matmul_rates[i] / 1e12,
             emulated ? "  emulated" : "");
    }
    return true;
}

// --peak-tflops, or the measured rate of the format that the recipe's blocks multiply in.
static double peak_rate(const Bench *b, const Model *model) {
    if (b->settings->peak_tflops > 0) return b->settings->peak_tflops * 1e12;
    for (int i = 0; i < FORMAT_COUNT; i++)
        if (FORMATS[i] == model->layers[0].fc.weight.along[0].cast.format) return b->matmul_rates[i];
    return b->matmul_rates[0];
}

static void refuse(const Bench *b, cJSON *row, const Recipe *recipe, const char *reason) {
    cJSON_AddStringToObject(row, "refused", reason);
    SHOW(b, "%-12s %s\n", recipe->name, reason);
}

static bool bench_recipe(const Bench *b, cJSON *row, const Recipe *recipe, Error *error) {
    cJSON_AddStringToObject(row, "recipe", recipe->name);
    if (!recipe_check(recipe, &b->experiment->config, error)) return false;
    if (!trainer_check_memory(b->experiment, b->settings, recipe, error)) {
        refuse(b, row, recipe, error->message);
        return true;
    }
    Trainer t;
    double step_seconds;
    const bool timed = trainer_open(&t, b->experiment, b->settings, recipe, error) &&
                       trainer_initialize_weights(&t, error) &&
                       throughput_of_steps(&step_seconds, &t, b->settings->seconds, error);
    if (timed && isnan(step_seconds)) {
        refuse(b, row, recipe, "its loss is not finite, so its speed would mean nothing; `train` says why");
    } else if (timed) {
        const double tokens_per_s = (double)t.batch_tokens / step_seconds;
        const double rate = tokens_per_s * model_flops_per_token(&t.model.config),
                     mfu = rate / peak_rate(b, &t.model);
        cJSON_AddNumberToObject(row, "step_ms", step_seconds * 1e3);
        cJSON_AddNumberToObject(row, "tokens_per_s", tokens_per_s);
        cJSON_AddNumberToObject(row, "tflops", rate / 1e12);
        cJSON_AddNumberToObject(row, "mfu", mfu);
        cJSON_AddNumberToObject(row, "memory_bytes", (double)t.bytes);
        cJSON_AddNumberToObject(row, "bytes_per_parameter", trainer_bytes_per_parameter(&t));
        SHOW(b, "%-12s %10.2f %10.0f %#10.3g %6.1f%% %10.0f\n", recipe->name, step_seconds * 1e3,
             tokens_per_s, rate / 1e12, 100 * mfu, (double)t.bytes / 1e6);
    }
    trainer_close(&t);
    return timed;
}

static bool bench_all(Bench *b, const RecipeList *recipes, Error *error) {
    const Experiment *e = b->experiment;
    experiment_announce(e, b->settings, NULL);
    cJSON_AddStringToObject(b->json, "device", e->backend->description);
    cJSON_AddNumberToObject(b->json, "parameters", (double)parameter_total(&e->config));
    if (!bench_matmuls(b, error)) return false;
    cJSON *rows = cJSON_AddArrayToObject(b->json, "recipes");
    SHOW(b, "\n%-12s %10s %10s %10s %7s %10s\n", "recipe", "ms/step", "tokens/s", "TFLOP/s", "MFU",
         "memory MB");
    for (int i = 0; i < recipes->count; i++)
        if (!bench_recipe(b, json_append_object(rows), recipes->items[i], error)) return false;
    return true;
}

bool command_bench(Settings *s, Error *error) {
    RecipeList recipes;
    if (!recipe_list_parse(&recipes, s, error) || !settings_resolve(s, recipes.features, error)) return false;
    Experiment experiment;
    Bench bench = {.experiment = &experiment, .settings = s, .json = cJSON_CreateObject()};
    const bool done =
        experiment_open_without_data(&experiment, s, error) && bench_all(&bench, &recipes, error);
    experiment_close(&experiment);
    if (done && s->json)
        json_print(bench.json);
    else
        cJSON_Delete(bench.json);
    return done;
}

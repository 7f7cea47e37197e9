// `train_gpt eval`: a model's loss over a whole file, in windows that do not overlap.
#include <inttypes.h>
#include <stdlib.h>

#include "src/commands/commands.h"
#include "src/infer/predictor.h"

enum { PASS_ROWS = 1024 }; // at least

static bool mean_loss(double *loss, const Experiment *e, const Settings *s, const Recipe *recipe,
                      Error *error) {
    const int64_t context = e->config.context, windows = dataset_whole_windows(&e->data);
    const bool cached = settings_given(s, s->kv_cache);
    // Under a scale per tensor, a window's loss would depend on the others of its pass.
    const int64_t at_once = cached || recipe->features & RECIPE_TENSOR_SCALES
                                ? 1
                                : min_i64(windows, ceil_div(PASS_ROWS, context)),
                  rows = at_once * context;
    int32_t *tokens = allocate(2 * (size_t)rows, sizeof *tokens);
    Predictor predictor;
    bool done =
        predictor_open(&predictor, e, s, recipe, (PredictorShape){rows, 0, cached ? context : 0}, error);
    ProgressBar progress = progress_bar_begin("eval", windows, 0);
    *loss = 0;
    for (int64_t first = 0; done && first < windows; first += at_once) {
        const Batch batch = {tokens, tokens + rows, min_i64(at_once, windows - first)};
        progress_bar_count(&progress, "window", first + 1);
        dataset_whole_batch(batch, &e->data, first);
        done = predictor_add_loss(loss, &predictor, batch, error);
    }
    progress_bar_end(&progress);
    predictor_close(&predictor);
    free(tokens);
    *loss /= (double)(windows * context);
    return done;
}

static void print_result(double loss, const Experiment *e, const Settings *s, const Recipe *recipe) {
    const int64_t tokens = dataset_whole_windows(&e->data) * e->config.context;
    if (!s->json) {
        printf("loss %.4f, perplexity %.3f, over %" PRId64 " tokens in windows of %" PRId64 ", in %s\n", loss,
               exp(loss), tokens, e->config.context, recipe->name);
        return;
    }
    cJSON *json = cJSON_CreateObject();
    cJSON_AddNumberToObject(json, "loss", loss);
    cJSON_AddNumberToObject(json, "perplexity", exp(loss));
    cJSON_AddNumberToObject(json, "tokens", (double)tokens);
    json_print(json);
}

bool command_eval(Settings *s, Error *error) {
    const Recipe *recipe;
    if (!inference_recipe(&recipe, s, error)) return false;
    Experiment e;
    double loss;
    const bool done = experiment_open_model(&e, s, error) && experiment_read_whole(&e, s, error) &&
                      mean_loss(&loss, &e, s, recipe, error);
    if (done) print_result(loss, &e, s, recipe);
    experiment_close(&e);
    return done;
}

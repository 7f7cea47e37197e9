#include "src/train/checkpoint.h"

#include <stdlib.h>

#include "src/ranks/ranks.h"
#include "src/storage/tensor_writer.h"

#define FORMAT_VERSION "1"
#define VERSION_KEY "ampc_checkpoint_version"
#define SETTINGS_KEY "ampc_settings"
#define RECIPE_KEY "ampc_recipe"
#define STATE_KEY "ampc_state"
#define MONITOR_KEY "ampc_monitor"
#define UNDERFLOWING_KEY "underflowing_steps"
#define AMAXES STATE_PREFIX "amax_history."
#define SCALE STATE_PREFIX "scale."

// The optimizer's tensors are called state.adam_m.wte.weight and so on.
static Name prefix_of(const OptimizerState *state) {
    Name prefix;
    snprintf(prefix.text, sizeof prefix.text, STATE_PREFIX "%s.", state->name);
    return prefix;
}

// One list of the state's whole numbers serves both writing and reading.
typedef struct {
    const char *key;
    int64_t *value;
} Counter;
enum { COUNTERS = 7 };

static void list_counters(Counter *list, TrainingProgress *p, StepState *state) {
    const Counter all[COUNTERS] = {
        {"step", &p->step},
        {"updates", &state->updates},
        {"clean_steps", &state->scaler.clean_steps},
        {"skips_in_a_row", &p->skips_in_a_row},
        {"rewinds", &p->rewinds},
        {"rewound_from", &p->rewound_from},
        {"bad_losses", &p->bad_losses},
    };
    memcpy(list, all, sizeof all);
}

static cJSON *describe_state(const Trainer *t, StepState state) {
    TrainingProgress progress = t->progress;
    Counter counters[COUNTERS];
    list_counters(counters, &progress, &state);
    cJSON *json = cJSON_CreateObject();
    for (int i = 0; i < COUNTERS; i++)
        cJSON_AddItemToObject(json, counters[i].key, json_exact_number((double)*counters[i].value));
    cJSON_AddItemToObject(json, "loss_scale", json_exact_number(state.scaler.scale));
    cJSON_AddItemToObject(json, "lr_factor", json_exact_number(state.lr_factor));
    cJSON_AddItemToObject(json, "usual_loss", json_exact_number(progress.usual_loss));
    if (t->underflowing_steps > 0)
        cJSON_AddNumberToObject(json, UNDERFLOWING_KEY, (double)t->underflowing_steps);
    return json;
}

static bool parse_state(TrainingProgress *progress, StepState *state, const cJSON *json) {
    Counter counters[COUNTERS];
    list_counters(counters, progress, state);
    for (int i = 0; i < COUNTERS; i++) {
        *counters[i].value = json_count(json_member(json, counters[i].key));
        if (*counters[i].value < 0) return false;
    }
    const double scale = cJSON_GetNumberValue(json_member(json, "loss_scale"));
    if (!(scale >= LOSS_SCALE_MIN && scale <= LOSS_SCALE_MAX)) return false;
    state->scaler.scale = (float)scale;
    state->lr_factor = cJSON_GetNumberValue(json_member(json, "lr_factor"));
    progress->usual_loss = cJSON_GetNumberValue(json_member(json, "usual_loss"));
    progress->updates = state->updates;
    return state->lr_factor >= 0 && state->lr_factor <= 1 && progress->updates <= progress->step;
}

static cJSON *make_header(int64_t *bytes, const Trainer *t, RunNotes notes, const StepState *state) {
    const Model *m = &t->model;
    cJSON *header = weights_header(bytes, &m->config, &t->inputs->model.vocabulary);
    source_files_describe(header, t->inputs->model.source_files);
    cJSON_AddStringToObject(json_member(header, METADATA_KEY), VERSION_KEY, FORMAT_VERSION);
    safetensors_add_json(header, SETTINGS_KEY, cJSON_Duplicate(notes.settings, true));
    if (notes.monitor) safetensors_add_json(header, MONITOR_KEY, cJSON_Duplicate(notes.monitor, true));
    safetensors_add_json(header, STATE_KEY, describe_state(t, *state));
    for (int i = 0; i < t->optimizer.state_count; i++)
        weights_describe(header, bytes, &m->config, prefix_of(&t->optimizer.state[i]).text);
    if (m->recipe->from_file)
        safetensors_add_json(header, RECIPE_KEY, cJSON_Duplicate(m->recipe->json, true));
    for (int64_t i = 0; i < m->scale_count; i++) {
        if (!*m->scale_names[i].text) continue;
        safetensors_describe(header, bytes, prefixed_name(AMAXES, &m->scale_names[i]).text, "F32", 1, 1,
                             AMAX_HISTORY);
        safetensors_describe(header, bytes, prefixed_name(SCALE, &m->scale_names[i]).text, "F32", 1, 1, 1);
    }
    return header;
}

static bool gather_scales(Checkpoint *c, const Trainer *t, Error *error) {
    const Model *m = &t->model;
    DelayedScale *all = allocate((size_t)m->scale_count, sizeof *all);
    c->scales = allocate((size_t)m->scale_count, sizeof *c->scales);
    const bool read =
        t->backend->download(t->backend, all, m->state.scales, m->scale_count * (int64_t)sizeof *all, error);
    for (int64_t i = 0; read && i < m->scale_count; i++) {
        if (!*m->scale_names[i].text) continue;
        const DelayedScale *s = &all[i];
        SavedScale *saved = &c->scales[c->scale_count++];
        for (int k = 0; k < s->length; k++)
            saved->amaxes[AMAX_HISTORY - s->length + k] = s->history[(s->next + k) % s->length];
        saved->scale = s->scale;
    }
    free(all);
    return read;
}

bool checkpoint_gather(Checkpoint *c, const Trainer *t, RunNotes notes, Error *error) {
    *c = (Checkpoint){
        .parameter_count = t->model.parameter_count, .arrays = {t->optimizer.master}, .array_count = 1};
    for (int i = 0; i < t->optimizer.state_count; i++)
        c->arrays[c->array_count++] = t->optimizer.state[i].values;
    StepState state;
    if (!t->backend->download(t->backend, &state, t->model.state.step, sizeof state, error) ||
        (t->model.scale_count > 0 && !gather_scales(c, t, error)))
        return ranks_abort(error);
    c->header = make_header(&c->data_bytes, t, notes, &state);
    return true;
}

void checkpoint_free(Checkpoint *c) {
    cJSON_Delete(c->header);
    free(c->scales);
    *c = (Checkpoint){0};
}

int64_t checkpoint_snapshot_bytes(const Checkpoint *c) {
    int64_t bytes = 0;
    for (int i = 0; i < c->array_count; i++)
        bytes += parameter_array_bytes(&c->arrays[i], c->parameter_count);
    return bytes;
}

bool checkpoint_take_snapshot(Checkpoint *c, char *memory, Error *error) {
    for (int i = 0; i < c->array_count; i++) {
        if (!parameter_array_snapshot(&c->arrays[i], memory, c->parameter_count, error)) return false;
        if (memory) memory += parameter_array_bytes(&c->arrays[i], c->parameter_count);
    }
    return true;
}

bool checkpoint_write(Checkpoint *c, const char *path, Error *error) {
    TensorWriter writer;
    tensor_writer_open(&writer, path, c->header, c->data_bytes, true);
    c->header = NULL;
    for (int i = 0; i < c->array_count; i++)
        tensor_writer_add_array(&writer, &c->arrays[i], c->parameter_count);
    for (int64_t i = 0; i < c->scale_count; i++) tensor_writer_add(&writer, &c->scales[i], sizeof *c->scales);
    return tensor_writer_finish(&writer, error);
}

bool checkpoint_verify(const char *path, Error *error) {
    Safetensors file;
    const bool whole = safetensors_open(&file, path, error) && safetensors_verify(&file, error);
    safetensors_close(&file);
    return whole;
}

bool checkpoint_open(Safetensors *file, const char *path, Error *error) {
    if (!safetensors_open(file, path, error)) return false;
    const char *version = safetensors_metadata(file, VERSION_KEY);
    if (!version || !weights_have_description(file)) return BAD_INPUT(error, "%s is not a checkpoint", path);
    if (strcmp(version, FORMAT_VERSION) == 0) return true;
    return BAD_INPUT(error, "%s has checkpoint format %.20s, and this program reads format " FORMAT_VERSION,
                     path, version);
}

cJSON *checkpoint_settings(const Safetensors *file) {
    cJSON *settings = json_from_text(safetensors_metadata(file, SETTINGS_KEY));
    if (cJSON_IsObject(settings)) return settings;
    cJSON_Delete(settings);
    return NULL;
}

cJSON *checkpoint_recipe(const Safetensors *file) {
    return json_from_text(safetensors_metadata(file, RECIPE_KEY));
}

cJSON *checkpoint_monitor(const Safetensors *file) {
    return json_from_text(safetensors_metadata(file, MONITOR_KEY));
}

TrainingProgress checkpoint_progress(const Safetensors *file) {
    TrainingProgress progress;
    cJSON *json = json_from_text(safetensors_metadata(file, STATE_KEY));
    if (!parse_state(&progress, &(StepState){0}, json)) progress = progress_begin();
    cJSON_Delete(json);
    return progress;
}

// Reads values that have to be finite and not negative.
static bool read_magnitudes(float *values, int64_t count, const Safetensors *file, StoredName name,
                            Error *error) {
    StoredTensor stored;
    if (!safetensors_find(&stored, file, name.text, error)) return false;
    bool valid = stored.rank == 1 && stored.cols == count;
    if (valid) stored_tensor_read(values, &stored, 0, count);
    for (int64_t i = 0; valid && i < count; i++) valid = float_bits(values[i]) < F32_INFINITY;
    if (valid) return true;
    return BAD_INPUT(error, "%s is damaged: tensor %s is not valid", file->path.text, name.text);
}

static bool load_scale(const Trainer *t, bool *any_ready, int64_t index, const Safetensors *file,
                       Error *error) {
    const Name *site = &t->model.scale_names[index];
    DelayedScale s;
    if (!t->backend->download(t->backend, &s, &t->model.state.scales[index], sizeof s, error)) return false;
    float amaxes[AMAX_HISTORY];
    if (!read_magnitudes(amaxes, AMAX_HISTORY, file, prefixed_name(AMAXES, site), error)) return false;
    for (int i = 0; i < AMAX_HISTORY; i++) delayed_scale_record(&s, float_bits(amaxes[i]));
    if (!read_magnitudes(&s.scale, 1, file, prefixed_name(SCALE, site), error)) return false;
    *any_ready |= delayed_scale_ready(&s);
    t->backend->upload(t->backend, &t->model.state.scales[index], &s, sizeof s);
    return true;
}

static bool load_scales(Trainer *t, const Safetensors *file, Error *error) {
    bool any_ready = false;
    for (int64_t i = 0; i < t->model.scale_count; i++)
        if (*t->model.scale_names[i].text && !load_scale(t, &any_ready, i, file, error)) return false;
    if (any_ready) t->updates_without_amaxes = -1;
    return true;
}

// A state that only extends the weights, as Kahan's does, starts at zero if the other recipe had none.
static bool load_arrays(const Trainer *t, const Safetensors *file, bool same_recipe, Error *error) {
    const Optimizer *o = &t->optimizer;
    const ModelConfig *config = &t->model.config;
    const Name first = parameter_of(config, top_module(MODULE_TOKENS), ROLE_WEIGHT).name;
    for (const OptimizerState *s = o->state; s < o->state + o->state_count; s++) {
        const Name prefix = prefix_of(s);
        if (!same_recipe && s->extends_weights &&
            !safetensors_entry(file, prefixed_name(prefix.text, &first).text))
            continue;
        if (!weights_load(&s->values, config, file, prefix.text, error)) return false;
    }
    return weights_load(&o->master, config, file, "", error);
}

static bool load_here(Trainer *t, const Safetensors *file, bool same_recipe, Error *error) {
    StepState fresh, state = {0};
    if (!t->backend->download(t->backend, &fresh, t->model.state.step, sizeof fresh, error)) return false;
    cJSON *json = cJSON_Parse(safetensors_metadata(file, STATE_KEY));
    const bool parsed = parse_state(&t->progress, &state, json);
    t->underflowing_steps = max_i64(0, json_count(json_member(json, UNDERFLOWING_KEY)));
    cJSON_Delete(json);
    if (!parsed) return BAD_INPUT(error, "%s is damaged: its step state is not valid", file->path.text);
    if (!same_recipe) {
        state.scaler = fresh.scaler;
        t->progress.skips_in_a_row = t->underflowing_steps = 0;
    }
    t->backend->upload(t->backend, t->model.state.step, &state, sizeof state);
    t->updates_without_amaxes = t->progress.updates;
    return (!same_recipe || load_scales(t, file, error)) && load_arrays(t, file, same_recipe, error);
}

static bool load(Trainer *t, const Safetensors *file, bool same_recipe, Error *error) {
    return ranks_agree(load_here(t, file, same_recipe, error), error) && trainer_refresh_weights(t, error);
}

bool checkpoint_load(Trainer *t, const Safetensors *file, Error *error) { return load(t, file, true, error); }

// A recipe that does not use a setting has not recorded it.
static bool is_unchanged(const cJSON *settings, const char *key, double value) {
    return !json_member(settings, key) || json_number(settings, key) == value;
}

// Two files that differ only in their names are the same recipe.
static bool has_recipe(const Safetensors *file, const char *name, const Recipe *recipe) {
    cJSON *saved = checkpoint_recipe(file), *own = cJSON_Duplicate(recipe->json, true);
    cJSON_DeleteItemFromObjectCaseSensitive(saved, "name");
    cJSON_DeleteItemFromObjectCaseSensitive(own, "name");
    const bool same = saved ? cJSON_Compare(saved, own, true) : recipe_from_name(name) == recipe;
    cJSON_Delete(saved);
    cJSON_Delete(own);
    return same;
}

bool checkpoint_branch(Trainer *t, const Safetensors *file, Error *error) {
    const TrainOptions *o = t->options;
    cJSON *settings = checkpoint_settings(file);
    const bool same = has_recipe(file, json_text(settings, "recipe"), t->model.recipe) &&
                      is_unchanged(settings, "loss_scale", o->loss_scale.initial) &&
                      is_unchanged(settings, "amax_history", (double)o->model.amax_history) &&
                      is_unchanged(settings, "amax_margin", (double)o->model.amax_margin);
    cJSON_Delete(settings);
    return load(t, file, same, error);
}

bool checkpoint_rewind(Trainer *t, const Safetensors *file, double slowdown, double *lr_factor,
                       Error *error) {
    const TrainingProgress before = t->progress;
    double *on_device = &t->model.state.step->lr_factor;
    if (!t->backend->download(t->backend, lr_factor, on_device, sizeof *lr_factor, error))
        return ranks_abort(error);
    if (!checkpoint_load(t, file, error)) return false;
    *lr_factor *= slowdown;
    t->backend->upload(t->backend, on_device, lr_factor, sizeof *lr_factor);
    t->progress.rewinds = before.rewinds + 1;
    t->progress.rewound_from = max_i64(before.step, before.rewound_from);
    return true;
}

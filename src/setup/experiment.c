#include "src/setup/experiment.h"

#include <inttypes.h>
#include <stdlib.h>

#include "src/base/version.h"
#include "src/ranks/ranks.h"
#include "src/settings/table.h"
#include "src/setup/device.h"
#include "src/storage/huggingface.h"
#include "src/storage/saved_model.h"

static bool adopt_size(Settings *s, int64_t *size, int64_t stored, const char *path, Error *error) {
    const Setting *row = setting_of(s, size);
    if ((double)stored > row->max)
        return BAD_INPUT(error, "%s is damaged: its model's %s is %" PRId64, path, row->key, stored);
    if (settings_given(s, size) && *size != stored)
        return BAD_INPUT(error,
                         "%s %" PRId64 " differs from the %" PRId64 " of the model in %s; leave it out",
                         setting_flag(row).text, *size, stored, path);
    *size = stored;
    return true;
}

static bool adopt_choice(const Settings *s, Text choice, const char *stored, const char *path, Error *error) {
    if (settings_given(s, choice) && strcmp(choice, stored) != 0)
        return BAD_INPUT(error, "%s %s differs from the %s of the model in %s; leave it out",
                         setting_flag(setting_of(s, choice)).text, choice, stored, path);
    snprintf(choice, sizeof(Text), "%s", stored);
    return true;
}

// Saved weights bring their shape. The switches that have no parameters may be overridden, and the context
// may be shorter than their positions, which they all keep.
static bool adopt_model(Settings *s, const ModelConfig *c, const char *path, Error *error) {
    if (!settings_given(s, &s->qk_norm)) s->qk_norm = c->qk_norm;
    if (!settings_given(s, &s->attn_scale)) s->attn_scale = c->attn_scale;
    if (!settings_given(s, &s->embed_gain)) s->embed_gain = c->embed_gain;
    if (!settings_given(s, s->gelu)) snprintf(s->gelu, sizeof s->gelu, "%s", c->tanh_gelu ? "tanh" : "erf");
    if (settings_given(s, &s->context) && s->context > c->positions)
        return BAD_INPUT(error,
                         "--context %" PRId64 " is more than the %" PRId64 " positions of the model in %s",
                         s->context, c->positions, path);
    return adopt_size(s, &s->layers, c->layers, path, error) &&
           adopt_size(s, &s->heads, c->heads, path, error) &&
           adopt_size(s, &s->width, c->width, path, error) &&
           (settings_given(s, &s->context) || adopt_size(s, &s->context, c->positions, path, error)) &&
           adopt_size(s, &s->vocab_size, c->vocab, path, error) &&
           adopt_choice(s, s->head, HEAD_NAMES[c->head], path, error);
}

// The model's own, if it has one. Otherwise that of --tokenizer-from, or of --tokenizer, or none for token
// ids.
static bool settle_tokenizer(Experiment *e, Settings *s, const char *model, Error *error) {
    Vocabulary *v = &e->vocabulary;
    const bool has_own = model && v->kind != TOKENIZER_NONE, of_text = strcmp(s->data_format, "text") == 0;
    if (has_own && *s->tokenizer_from && e->init.header)
        return BAD_INPUT(error, "%s has its own tokenizer; leave --tokenizer-from out", model);
    if (!has_own && *s->tokenizer_from && !saved_tokenizer_read(v, s->tokenizer_from, error)) return false;
    if (has_own || *s->tokenizer_from)
        return adopt_choice(s, s->tokenizer, TOKENIZER_NAMES[v->kind], has_own ? model : s->tokenizer_from,
                            error);
    if (!settings_given(s, s->tokenizer) && (model || !of_text))
        snprintf(s->tokenizer, sizeof s->tokenizer, "none");
    *v = vocabulary_of(tokenizer_called(s->tokenizer));
    return (v->kind != TOKENIZER_BPE && (v->kind != TOKENIZER_CHAR || of_text)) ||
           BAD_INPUT(error,
                     "--tokenizer %s needs its vocabulary; name a model that has it with --tokenizer-from",
                     s->tokenizer);
}

// So that run.json repeats the run from any folder. Files in a list or a pattern are taken from this one.
static void make_absolute(Text paths) {
    Text item, all = "";
    if (!*paths) return;
    if (path_exists(paths)) snprintf(all, sizeof all, "%s", path_absolute(paths).text);
    for (const char *cursor = *all ? NULL : paths; list_next(&cursor, item);) {
        const size_t used = strlen(all);
        const Path whole = *item == '/' ? path_join("", item + 1) : path_join(path_absolute(".").text, item);
        if (snprintf(all + used, sizeof all - used, "%s%s", used ? "," : "", whole.text) >=
            (int)(sizeof all - used))
            return;
    }
    memcpy(paths, all, sizeof all);
}

static bool check_heads(const Settings *s, Error *error) {
    return s->width % s->heads == 0 ||
           BAD_INPUT(error, "--heads %" PRId64 " does not divide --width %" PRId64, s->heads, s->width);
}

// `saved` is what a file has said of its model, or all zeros.
static ModelConfig config_of(const Settings *s, const ModelConfig *saved) {
    return (ModelConfig){
        .layers = s->layers,
        .heads = s->heads,
        .width = s->width,
        .vocab = s->vocab_size,
        .context = s->context,
        .positions = saved->positions ? saved->positions : s->context,
        .blocks = saved->blocks,
        .embedding = saved->embedding,
        .integer_inputs = saved->integer_inputs,
        .qk_norm = s->qk_norm,
        .attn_scale = s->attn_scale,
        .tanh_gelu = strcmp(s->gelu, "tanh") == 0,
        .head = head_called(s->head),
        .embed_gain = s->embed_gain,
    };
}

bool experiment_open_without_data(Experiment *e, Settings *s, Error *error) {
    enum { TINY_SHAKESPEARE_CHARACTERS = 65 };
    *e = (Experiment){0};
    if (s->vocab_size == 0) s->vocab_size = TINY_SHAKESPEARE_CHARACTERS;
    e->config = config_of(s, &e->config);
    dataset_make_random(&e->data, s->vocab_size, s->context);
    return check_heads(s, error) && device_open(&e->backend, s, error);
}

// The hash comes first: it is the cause of anything else that is wrong with other data.
static bool open_data(Experiment *e, const Settings *s, const char *expected, Error *error) {
    const bool opened = dataset_open(&e->data, &e->vocabulary, s, error);
    if (!*expected || !*e->data.sha256 || strcmp(expected, e->data.sha256) == 0) return opened;
    return BAD_INPUT(error,
                     "%s is not the data that the run was started on: its SHA-256 is %.12s..., not %.12s...",
                     s->data, e->data.sha256, expected);
}

// Leaves what the file says of its model in e->config.
static bool open_model(Experiment *e, Settings *s, const Safetensors *checkpoint, const char *path,
                       Error *error) {
    if (checkpoint ? !weights_read_description(&e->config, &e->vocabulary, checkpoint, error)
                   : *path && !saved_model_open(&e->init, &e->config, &e->vocabulary, path, error))
        return false;
    const char *described = !e->config.layers ? NULL : checkpoint ? checkpoint->path.text : e->init.path.text;
    return (!described || adopt_model(s, &e->config, described, error)) &&
           settle_tokenizer(e, s, described, error) && check_heads(s, error);
}

static bool settle_config(Experiment *e, Settings *s, Error *error) {
    if (s->vocab_size == 0)
        s->vocab_size = max_i64(e->vocabulary.size, max_i64(e->data.tokens.vocab, e->data.validation.vocab));
    if (s->vocab_size < e->vocabulary.size && e->config.layers)
        return BAD_INPUT(error,
                         "the tokenizer has %" PRId64 " tokens, and the model only %" PRId64
                         "; train on shards with --tokenizer-from",
                         e->vocabulary.size, s->vocab_size);
    if (s->vocab_size < e->vocabulary.size)
        return BAD_INPUT(
            error, "--vocab-size %" PRId64 "%s is below the tokenizer's %" PRId64 "; give at least that",
            s->vocab_size, settings_source(s, &s->vocab_size) == FROM_FILE ? ", set in the config file," : "",
            e->vocabulary.size);
    e->config = config_of(s, &e->config);
    return !e->init.header || weights_check(&e->init, &e->config, error);
}

bool experiment_check_unquantized(const Experiment *e, Error *error) {
    return !e->config.blocks.kind ||
           BAD_INPUT(error,
                     "%s is quantized, which only eval and sample take; use the model that it was made from",
                     e->init.path.text);
}

static bool open_inputs(Experiment *e, Settings *s, const Past *past, Error *error) {
    if (path_is_folder(s->out) && hf_model_is_at(s->out))
        return BAD_INPUT(error, "%s holds a Hugging Face model; choose another --out", s->out);
    if (!open_model(e, s, past->checkpoint, s->init, error) || !experiment_check_unquantized(e, error) ||
        !open_data(e, s, past->data_sha256, error) || !settle_config(e, s, error))
        return false;
    make_absolute(s->data);
    make_absolute(s->val_data);
    make_absolute(s->tokenizer_from);
    if (e->init.header) make_absolute(s->init);
    return true;
}

bool experiment_open_model(Experiment *e, Settings *s, Error *error) {
    *e = (Experiment){0};
    return open_model(e, s, NULL, s->model, error) &&
           (e->config.layers ||
            BAD_INPUT(error, "%s does not say what model it holds, and has no config.json beside it",
                      e->init.path.text)) &&
           settle_config(e, s, error) && device_open(&e->backend, s, error);
}

bool experiment_read_whole(Experiment *e, Settings *s, Error *error) {
    s->val_fraction = 0;
    return dataset_open(&e->data, &e->vocabulary, s, error);
}

// Each rank reads the file for itself, and on another machine the same path may hold other text.
static bool check_same_data(const Experiment *e, const Settings *s, Error *error) {
    char first[sizeof e->data.sha256];
    memcpy(first, e->data.sha256, sizeof first);
    ranks_share(first, sizeof first, 0);
    return ranks_agree(
        strcmp(first, e->data.sha256) == 0 || BAD_INPUT(error, "%s differs from rank 0's", s->data), error);
}

bool experiment_open(Experiment *e, Settings *s, const Past *past, Error *error) {
    *e = (Experiment){0};
    return device_open(&e->backend, s, error) &&
           ranks_agree(open_inputs(e, s, past ? past : &(Past){NULL, ""}, error), error) &&
           check_same_data(e, s, error);
}

void experiment_close(Experiment *e) {
    if (e->backend) e->backend->close(e->backend);
    dataset_close(&e->data);
    vocabulary_free(&e->vocabulary);
    safetensors_close(&e->init);
}

void experiment_describe(cJSON *about, const Experiment *e) {
    cJSON_AddStringToObject(about, "version", AMPC_VERSION);
    cJSON_AddStringToObject(about, "data_sha256", e->data.sha256);
    cJSON_AddStringToObject(about, "device", e->backend->device);
    cJSON_AddStringToObject(about, "isa", e->backend->isa);
    cJSON_AddNumberToObject(about, "ranks", ranks.count);
    cJSON_AddNumberToObject(about, "parameters", (double)parameter_total(&e->config));
}

void experiment_announce(const Experiment *e, const Settings *s, const char *folder) {
    if (!ranks_leads()) return;
    const ModelConfig *c = &e->config;
    const int64_t held_out = dataset_held_out(&e->data);
    fprintf(stderr, ranks.count > 1 ? "device  %s, on each of %d ranks\n" : "device  %s\n",
            e->backend->description, ranks.count);
    if (*e->data.sha256)
        fprintf(stderr, "data    %s: %" PRId64 " tokens to train on, %" PRId64 " held out\n", s->data,
                e->data.train_count, held_out);
    fprintf(stderr,
            "model   %" PRId64 " parameters: %" PRId64 " layers, %" PRId64 " heads, width %" PRId64
            ", context %" PRId64 ", vocabulary %" PRId64 "\n",
            parameter_total(c), c->layers, c->heads, c->width, c->context, c->vocab);
    if (*e->data.sha256 && s->val_fraction > 0 && s->eval_every > 0 &&
        dataset_validation_windows(&e->data) == 0)
        fprintf(stderr, "note    no validation loss: the held-out text is shorter than one context; raise "
                        "--val-fraction\n");
    if (*s->init && settings_source(s, &s->lr) == FROM_PRESET && folder)
        fprintf(stderr, "note    fine-tuning at --lr %g, with --batch %" PRId64 "\n", s->lr, s->batch);
    if (*s->preset && *e->data.sha256 && e->vocabulary.kind == TOKENIZER_CHAR)
        fprintf(stderr,
                "note    the tokens are characters; for GPT-2's, add --tokenizer-from with its folder\n");
    if (folder) fprintf(stderr, "out     %s\n", folder);
}

#include "src/experiment.h"

#include <inttypes.h>
#include <stdlib.h>

#include "src/device.h"
#include "src/ranks.h"
#include "src/settings_table.h"
#include "src/version.h"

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

// Our own weights bring their shape and vocabulary. The switches that have no parameters may be overridden.
static bool adopt_description(Experiment *e, Settings *s, const Safetensors *file, Error *error) {
    const char *path = file->path.text;
    ModelConfig c;
    if (!weights_read_description(&c, &e->vocabulary, file, error)) return false;
    const char *tokenizer = e->vocabulary.bytes ? "bytes" : "char";
    if (settings_given(s, s->tokenizer) && strcmp(s->tokenizer, tokenizer) != 0)
        return BAD_INPUT(error, "--tokenizer %s differs from the %s of the model in %s; leave it out",
                         s->tokenizer, tokenizer, path);
    snprintf(s->tokenizer, sizeof s->tokenizer, "%s", tokenizer);
    if (!settings_given(s, &s->qk_norm)) s->qk_norm = c.qk_norm;
    if (!settings_given(s, &s->attn_scale)) s->attn_scale = c.attn_scale;
    if (!settings_given(s, &s->embed_gain)) s->embed_gain = c.embed_gain;
    return adopt_size(s, &s->layers, c.layers, path, error) &&
           adopt_size(s, &s->heads, c.heads, path, error) && adopt_size(s, &s->width, c.width, path, error) &&
           adopt_size(s, &s->context, c.context, path, error) &&
           adopt_size(s, &s->vocab_size, c.vocab, path, error);
}

static bool open_init(Experiment *e, Settings *s, Error *error) {
    const Path in_folder = path_join(s->init, WEIGHTS_FILE);
    if (!safetensors_open(&e->init, path_is_folder(s->init) ? in_folder.text : s->init, error)) return false;
    if (json_member(e->init.header, CHECKSUM_TENSOR) && !safetensors_verify(&e->init, error)) return false;
    return !weights_have_description(&e->init) || adopt_description(e, s, &e->init, error);
}

// So that run.json repeats the run from any folder.
static void make_absolute(Text path) {
    const Path absolute = path_absolute(path);
    memcpy(path, absolute.text, sizeof(Text));
}

static bool check_heads(const Settings *s, Error *error) {
    return s->width % s->heads == 0 ||
           BAD_INPUT(error, "--heads %" PRId64 " does not divide --width %" PRId64, s->heads, s->width);
}

static ModelConfig config_of(const Settings *s) {
    return (ModelConfig){s->layers,     s->heads,   s->width,      s->context,
                         s->vocab_size, s->qk_norm, s->attn_scale, s->embed_gain};
}

bool experiment_open_without_data(Experiment *e, Settings *s, Error *error) {
    enum { TINY_SHAKESPEARE_CHARACTERS = 65 };
    *e = (Experiment){0};
    if (s->vocab_size == 0) s->vocab_size = TINY_SHAKESPEARE_CHARACTERS;
    e->config = config_of(s);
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

static bool open_inputs(Experiment *e, Settings *s, const Past *past, Error *error) {
    if (past->checkpoint ? !adopt_description(e, s, past->checkpoint, error)
                         : *s->init && !open_init(e, s, error))
        return false;
    if (!check_heads(s, error) || !open_data(e, s, past->data_sha256, error)) return false;
    if (s->vocab_size == 0) s->vocab_size = e->vocabulary.size;
    if (s->vocab_size < e->vocabulary.size)
        return BAD_INPUT(
            error, "--vocab-size %" PRId64 "%s is below the tokenizer's %" PRId64 "; give at least that",
            s->vocab_size, settings_source(s, &s->vocab_size) == FROM_FILE ? ", set in the config file," : "",
            e->vocabulary.size);
    e->config = config_of(s);
    make_absolute(s->data);
    if (!e->init.header) return true;
    make_absolute(s->init);
    return weights_check(&e->init, &e->config, error);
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
    *e = (Experiment){.vocabulary.bytes = strcmp(s->tokenizer, "bytes") == 0};
    return device_open(&e->backend, s, error) &&
           ranks_agree(open_inputs(e, s, past ? past : &(Past){NULL, ""}, error), error) &&
           check_same_data(e, s, error);
}

void experiment_close(Experiment *e) {
    if (e->backend) e->backend->close(e->backend);
    dataset_close(&e->data);
    free(e->vocabulary.code_points);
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
    const int64_t held_out = e->data.tokens.count - e->data.train_count;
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
    if (folder) fprintf(stderr, "out     %s\n", folder);
}

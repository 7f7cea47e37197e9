#include "src/experiment.h"

#include <inttypes.h>
#include <stdlib.h>

#include "src/settings_table.h"

// `auto` takes a GPU if there is one, unless the CPU's instruction set is named.
static bool open_backend(Backend **backend, const Settings *s, Error *error) {
    const bool names_isa = strcmp(s->isa, "auto") != 0;
    if (strcmp(s->device, "cuda") == 0) {
        if (names_isa && settings_source(s, s->isa) >= settings_source(s, s->device))
            return BAD_INPUT(error, "--isa %s is the CPU's, and has no use with --device cuda", s->isa);
        return cuda_backend_open(backend, 0, error);
    }
    if (strcmp(s->device, "auto") == 0 && !names_isa && cuda_backend_open(backend, 0, error)) return true;
    return cpu_backend_open(backend, s->isa, (int)s->threads, error);
}

static bool open_device(Experiment *e, Settings *s, Error *error) {
    if (!open_backend(&e->backend, s, error)) return false;
    snprintf(s->device, sizeof s->device, "%s", e->backend->device);
    snprintf(s->isa, sizeof s->isa, "%s", e->backend->isa);
    s->threads = e->backend->threads;
    if (!settings_given(s, &s->count_every)) s->count_every = e->backend->count_every;
    return true;
}

static bool adopt_size(Settings *s, int64_t *size, int64_t stored, Error *error) {
    const Setting *row = setting_of(s, size);
    if ((double)stored > row->max)
        return BAD_INPUT(error, "%s is damaged: its model's %s is %" PRId64, s->init, row->key, stored);
    if (settings_given(s, size) && *size != stored)
        return BAD_INPUT(error,
                         "%s %" PRId64 " differs from the %" PRId64 " of the model in %s; leave it out",
                         setting_flag(row).text, *size, stored, s->init);
    *size = stored;
    return true;
}

// Our own weights bring their shape and vocabulary. The switches that have no parameters may be overridden.
static bool adopt_description(Experiment *e, Settings *s, Error *error) {
    ModelConfig c;
    if (!weights_read_description(&c, &e->vocabulary, &e->init, error)) return false;
    const char *tokenizer = e->vocabulary.bytes ? "bytes" : "char";
    if (settings_given(s, s->tokenizer) && strcmp(s->tokenizer, tokenizer) != 0)
        return BAD_INPUT(error, "--tokenizer %s differs from the %s of the model in %s; leave it out",
                         s->tokenizer, tokenizer, s->init);
    snprintf(s->tokenizer, sizeof s->tokenizer, "%s", tokenizer);
    if (!settings_given(s, &s->qk_norm)) s->qk_norm = c.qk_norm;
    if (!settings_given(s, &s->attn_scale)) s->attn_scale = c.attn_scale;
    if (!settings_given(s, &s->embed_gain)) s->embed_gain = c.embed_gain;
    return adopt_size(s, &s->layers, c.layers, error) && adopt_size(s, &s->heads, c.heads, error) &&
           adopt_size(s, &s->width, c.width, error) && adopt_size(s, &s->context, c.context, error) &&
           adopt_size(s, &s->vocab_size, c.vocab, error);
}

static bool open_init(Experiment *e, Settings *s, Error *error) {
    const Path in_folder = path_join(s->init, WEIGHTS_FILE);
    if (!safetensors_open(&e->init, path_is_folder(s->init) ? in_folder.text : s->init, error)) return false;
    return !weights_have_description(&e->init) || adopt_description(e, s, error);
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
    return check_heads(s, error) && open_device(e, s, error);
}

bool experiment_open(Experiment *e, Settings *s, Error *error) {
    *e = (Experiment){.vocabulary.bytes = strcmp(s->tokenizer, "bytes") == 0};
    if (!open_device(e, s, error) || (*s->init && !open_init(e, s, error))) return false;
    if (!check_heads(s, error) || !dataset_open(&e->data, &e->vocabulary, s, error)) return false;
    if (s->vocab_size == 0) s->vocab_size = e->vocabulary.size;
    if (s->vocab_size < e->vocabulary.size)
        return BAD_INPUT(
            error, "--vocab-size %" PRId64 "%s is below the tokenizer's %" PRId64 "; give at least that",
            s->vocab_size, settings_source(s, &s->vocab_size) == FROM_FILE ? ", set in the config file," : "",
            e->vocabulary.size);
    e->config = config_of(s);
    make_absolute(s->data);
    if (!*s->init) return true;
    make_absolute(s->init);
    return weights_check(&e->init, &e->config, error);
}

void experiment_close(Experiment *e) {
    if (e->backend) e->backend->close(e->backend);
    dataset_close(&e->data);
    free(e->vocabulary.code_points);
    safetensors_close(&e->init);
}

void experiment_announce(const Experiment *e, const Settings *s) {
    const ModelConfig *c = &e->config;
    const int64_t held_out = e->data.tokens.count - e->data.train_count;
    fprintf(stderr, "device  %s\n", e->backend->description);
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
}

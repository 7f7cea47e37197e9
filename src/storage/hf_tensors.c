// Matches the tensors of a Hugging Face model with our parameters. They have the same layouts, and other
// names.
#include <fnmatch.h>
#include <stdlib.h>

#include "src/ranks/ranks.h"
#include "src/storage/huggingface.h"

// A model that was saved without its head has no such prefix.
static const char *prefix_of(const ModelConfig *c) { return config_is_llama(c) ? "model." : "transformer."; }

StoredName hf_tensor_name(const Parameter *p, const ModelConfig *c) {
    const Module m = p->id.module;
    const char *prefix = m.id == MODULE_HEAD ? "" : prefix_of(c);
    if (!config_is_llama(c)) return prefixed_name(prefix, &p->name);
    char layer[32] = "";
    if (m.layer != NO_LAYER) snprintf(layer, sizeof layer, "layers.%d.", m.layer);
    StoredName name;
    snprintf(name.text, sizeof name.text, "%s%s%s.%s", prefix, layer, MODULES[m.id].llama_name,
             ROLES[p->id.role].name);
    return name;
}

static HeaderEntry *find(const Safetensors *file, const Parameter *p, const ModelConfig *c) {
    const StoredName name = hf_tensor_name(p, c);
    HeaderEntry *entry = safetensors_entry(file, name.text);
    return entry || p->id.module.id == MODULE_HEAD
               ? entry
               : safetensors_entry(file, name.text + strlen(prefix_of(c)));
}

bool hf_has_its_names(const Safetensors *file, const ModelConfig *c) {
    const Parameter tokens = parameter_of(c, top_module(MODULE_TOKENS), ROLE_WEIGHT);
    return safetensors_entry(file, hf_tensor_name(&tokens, c).text) != NULL;
}

// Returns the entry of the token embeddings. A file may hold a tied matrix under either name, or under both.
static HeaderEntry *settle_tying(const Safetensors *file, ModelConfig *c) {
    const Parameter p = parameter_of(c, top_module(MODULE_TOKENS), ROLE_WEIGHT);
    HeaderEntry *tokens = find(file, &p, c), *head = safetensors_entry(file, "lm_head.weight");
    if (c->head != HEAD_TIED || !head) return tokens;
    if (!tokens) return head;
    if (head->bytes != tokens->bytes || memcmp(head->data, tokens->data, (size_t)head->bytes) != 0)
        c->head = HEAD_NO_BIAS;
    safetensors_release(file);
    return tokens;
}

// Older versions saved the causal mask and the rotary frequencies, which are no parameters.
static void name_what_is_left_out(const Safetensors *file) {
    const char *first = NULL;
    int64_t count = 0;
    for (const HeaderEntry *e = file->entries; e < file->entries + file->entry_count; e++) {
        if (e->was_found || fnmatch("*.attn.bias", e->name, 0) == 0 || strstr(e->name, ".masked_bias") ||
            strstr(e->name, ".inv_freq"))
            continue;
        if (count++ == 0) first = e->name;
    }
    if (count == 0 || !ranks_leads()) return;
    Error note;
    error_set(&note, STATUS_DONE,
              "%s: left out %.100s%s, which the language model of its config.json does not have",
              file->path.text, first, count > 1 ? " and other tensors" : "");
    fprintf(stderr, "warning %s\n", error_line(&note));
}

bool hf_rename_tensors(Safetensors *file, ModelConfig *c, Error *error) {
    HeaderEntry *tokens = settle_tying(file, c);
    char **names = allocate((size_t)file->entry_count, sizeof *names);
    bool complete = true;
    for (Parameter p = {0}; complete && parameter_next(&p, c);) {
        const HeaderEntry *entry = p.id.module.id == MODULE_TOKENS ? tokens : find(file, &p, c);
        if (entry)
            names[entry - file->entries] = text_copy(p.name.text);
        else
            complete = BAD_INPUT(error, "%s has no tensor %s", file->path.text, hf_tensor_name(&p, c).text);
    }
    if (complete) name_what_is_left_out(file);
    for (int64_t i = 0; i < file->entry_count; i++) {
        free(file->entries[i].name);
        file->entries[i].name = names[i];
    }
    free(names);
    safetensors_sort(file);
    return complete;
}

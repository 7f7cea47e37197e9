#include "src/storage/huggingface.h"

#include <fnmatch.h>
#include <stdlib.h>

#define PREFIX "transformer."

bool hf_model_is_at(const char *path) {
    const Path file = path_join(path_is_folder(path) ? path : path_parent(path).text, HF_CONFIG_FILE);
    cJSON *config;
    Error unreadable;
    if (!json_read_object(&config, file.text, &unreadable)) return false;
    const bool named = json_member(config, "model_type") != NULL;
    cJSON_Delete(config);
    return named;
}

// A key that is missing has the default of transformers' GPT2Config.
static int64_t size_of(const cJSON *config, const char *key, int64_t fallback) {
    const cJSON *value = json_member(config, key);
    return value && !cJSON_IsNull(value) ? json_count(value) : fallback;
}

static bool is_tanh_gelu(const char *activation) {
    return strcmp(activation, "gelu_new") == 0 || strcmp(activation, "gelu_pytorch_tanh") == 0 ||
           strcmp(activation, "gelu_fast") == 0;
}

// The key that makes it another model than ours, or NULL.
static const char *unsupported_key(const cJSON *config, const ModelConfig *c) {
    const cJSON *epsilon = json_member(config, "layer_norm_epsilon"),
                *pruned = json_member(config, "pruned_heads");
    if (!c->tanh_gelu && strcmp(json_text_or(config, "activation_function", ""), "gelu") != 0)
        return "activation_function";
    if (size_of(config, "n_inner", 4 * c->width) != 4 * c->width) return "n_inner";
    if (epsilon && (float)cJSON_GetNumberValue(epsilon) != LAYERNORM_EPSILON) return "layer_norm_epsilon";
    if (cJSON_IsTrue(json_member(config, "scale_attn_by_inverse_layer_idx")))
        return "scale_attn_by_inverse_layer_idx";
    if (cJSON_IsTrue(json_member(config, "add_cross_attention"))) return "add_cross_attention";
    if (cJSON_GetArraySize(pruned) > 0) return "pruned_heads";
    return cJSON_IsObject(json_member(config, "quantization_config")) ? "quantization_config" : NULL;
}

static bool parse_config(ModelConfig *c, const cJSON *config, const char *path, Error *error) {
    const char *type = json_text_or(config, "model_type", "gpt2"),
               *architecture =
                   cJSON_GetStringValue(cJSON_GetArrayItem(json_member(config, "architectures"), 0));
    if (strcmp(type, "gpt2") != 0 || (architecture && strstr(architecture, "For")))
        return BAD_INPUT(
            error,
            "%s describes a \"%.50s\" model (%.80s), and this program runs only GPT-2's language model", path,
            type, architecture ? architecture : "its model_type");
    *c = (ModelConfig){
        .layers = size_of(config, "n_layer", 12),
        .heads = size_of(config, "n_head", 12),
        .width = size_of(config, "n_embd", 768),
        .vocab = size_of(config, "vocab_size", 50257),
        .positions = size_of(config, "n_positions", 1024),
        .attn_scale = !cJSON_IsFalse(json_member(config, "scale_attn_weights")),
        .tanh_gelu = is_tanh_gelu(json_text_or(config, "activation_function", "gelu_new")),
        .head = cJSON_IsFalse(json_member(config, "tie_word_embeddings")) ? HEAD_NO_BIAS : HEAD_TIED,
        .embed_gain = 1,
    };
    c->context = c->positions;
    if (c->layers < 1 || c->heads < 1 || c->width < 1 || c->vocab < 1 || c->positions < 1)
        return BAD_INPUT(
            error,
            "%s is damaged: n_layer, n_head, n_embd, n_positions and vocab_size must be whole numbers from 1",
            path);
    const char *key = unsupported_key(config, c);
    if (!key) return true;
    char *value = cJSON_PrintUnformatted(json_member(config, key));
    error_set(error, STATUS_BAD_INPUT, "%s has \"%s\": %.80s, and this program runs only GPT-2's own", path,
              key, value ? value : "");
    cJSON_free(value);
    return false;
}

bool hf_read_config(ModelConfig *c, const char *folder, Error *error) {
    const Path path = path_join(folder, HF_CONFIG_FILE);
    cJSON *config;
    if (!json_read_object(&config, path.text, error)) return false;
    const bool parsed = parse_config(c, config, path.text, error);
    cJSON_Delete(config);
    return parsed;
}

void hf_rename_tensors(Safetensors *file, const ModelConfig *config) {
    for (cJSON *entry = file->header->child, *next; entry; entry = next) {
        next = entry->next;
        char *name = entry->string;
        if (strncmp(name, PREFIX, strlen(PREFIX)) == 0)
            memmove(name, name + strlen(PREFIX), strlen(name) - strlen(PREFIX) + 1);
        if (fnmatch("h.*.attn.bias", name, 0) == 0 || fnmatch("h.*.attn.masked_bias", name, 0) == 0)
            cJSON_Delete(cJSON_DetachItemViaPointer(file->header, entry));
    }
    if (config->head != HEAD_TIED) return;
    // A file may hold the shared matrix under either name, or under both.
    cJSON *head = cJSON_DetachItemFromObjectCaseSensitive(file->header, "lm_head.weight");
    if (json_member(file->header, "wte.weight") || !cJSON_AddItemToObject(file->header, "wte.weight", head))
        cJSON_Delete(head);
}

#include "src/storage/huggingface.h"

#include <fnmatch.h>
#include <stdlib.h>

bool hf_model_is_at(const char *path) {
    const Path file = path_join(path_is_folder(path) ? path : path_parent(path).text, HF_CONFIG_FILE);
    cJSON *config;
    Error unreadable;
    if (!json_read_object(&config, file.text, &unreadable)) return false;
    const bool named = json_member(config, "model_type") != NULL;
    cJSON_Delete(config);
    return named;
}

static bool refuse_value(const cJSON *config, const char *key, const char *path, Error *error) {
    char *value = cJSON_PrintUnformatted(json_member(config, key));
    error_set(error, STATUS_BAD_INPUT, "%s has \"%s\": %.80s, and this program runs only GPT-2's own", path,
              key, value ? value : "");
    cJSON_free(value);
    return false;
}

static bool set_field(ModelConfig *c, const ModelField *f, const cJSON *value, Error *cause) {
    // Python takes a number for a truth value.
    const bool is_number = cJSON_IsNumber(value), is_true = is_number && value->valuedouble != 0;
    if (is_number && f->field.kind == FIELD_BOOLEAN)
        return field_set_text(c, &f->field, is_true ? "on" : "off", f->hf_key, cause);
    if (!f->hf_choices) return field_set_json(c, &f->field, value, f->hf_key, cause);
    char *text = cJSON_PrintUnformatted(value);
    const Choice *choice = choice_find(f->hf_choices, is_number ? (is_true ? "true" : "false") : text);
    cJSON_free(text);
    return choice &&
           field_set_text(c, &f->field, choice_name(f->field.choices, choice->value), f->hf_key, cause);
}

// A key that is missing or null has the default of transformers' GPT2Config.
static bool read_field(ModelConfig *c, const ModelField *f, const cJSON *config, const char *path,
                       Error *error) {
    const cJSON *given = json_member(config, f->hf_key);
    cJSON *fallback = cJSON_Parse(f->hf_default);
    Error cause;
    const bool valid = set_field(c, f, given && !cJSON_IsNull(given) ? given : fallback, &cause);
    cJSON_Delete(fallback);
    if (valid) return true;
    if (f->hf_choices) return refuse_value(config, f->hf_key, path, error);
    return BAD_INPUT(error, "%s is damaged: %.200s", path, cause.message);
}

// Returns a key that makes it another model than ours, or NULL.
static const char *unsupported_key(const cJSON *config, const ModelConfig *c) {
    const cJSON *inner = json_member(config, "n_inner"), *epsilon = json_member(config, "layer_norm_epsilon");
    if (inner && !cJSON_IsNull(inner) && json_count(inner) != config_mlp_width(c)) return "n_inner";
    if (epsilon && (float)cJSON_GetNumberValue(epsilon) != 1e-5f) return "layer_norm_epsilon";
    if (cJSON_IsTrue(json_member(config, "scale_attn_by_inverse_layer_idx")))
        return "scale_attn_by_inverse_layer_idx";
    if (cJSON_IsTrue(json_member(config, "add_cross_attention"))) return "add_cross_attention";
    if (cJSON_GetArraySize(json_member(config, "pruned_heads")) > 0) return "pruned_heads";
    return cJSON_IsObject(json_member(config, "quantization_config")) ? "quantization_config" : NULL;
}

static bool parse_config(ModelConfig *c, const cJSON *config, const char *path, Error *error) {
    const char *type = json_text_or(config, "model_type", "gpt2");
    const char *architecture =
        cJSON_GetStringValue(cJSON_GetArrayItem(json_member(config, "architectures"), 0));
    if (strcmp(type, "gpt2") != 0 || (architecture && strstr(architecture, "For")))
        return BAD_INPUT(
            error,
            "%s describes a \"%.50s\" model (%.80s), and this program runs only GPT-2's language model", path,
            type, architecture ? architecture : "its model_type");
    *c = (ModelConfig){0};
    for (const ModelField *f = MODEL_FIELDS; f < MODEL_FIELDS + MODEL_FIELD_COUNT; f++) {
        if (!f->hf_key)
            field_set_default(c, &f->field);
        else if (!read_field(c, f, config, path, error))
            return false;
    }
    c->positions = c->context;
    const char *key = unsupported_key(config, c);
    return key ? refuse_value(config, key, path, error) : true;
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
        if (strncmp(name, HF_PREFIX, strlen(HF_PREFIX)) == 0)
            memmove(name, name + strlen(HF_PREFIX), strlen(name) - strlen(HF_PREFIX) + 1);
        if (fnmatch("h.*.attn.bias", name, 0) == 0 || fnmatch("h.*.attn.masked_bias", name, 0) == 0)
            cJSON_Delete(cJSON_DetachItemViaPointer(file->header, entry));
    }
    if (config->head == HEAD_TIED) { // A file may hold the shared matrix under either name, or under both.
        cJSON *head = cJSON_DetachItemFromObjectCaseSensitive(file->header, "lm_head.weight");
        if (json_member(file->header, "wte.weight") ||
            !cJSON_AddItemToObject(file->header, "wte.weight", head))
            cJSON_Delete(head);
    }
    safetensors_index(file);
}

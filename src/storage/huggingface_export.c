// Writes a model as transformers saves one.
#include "src/storage/huggingface.h"
#include "src/storage/tensor_writer.h"

// Returns the field's value as config.json spells it, or NULL if transformers has no such value.
static cJSON *hf_value(const ModelConfig *c, const ModelField *f) {
    cJSON *ours = field_to_json(c, &f->field);
    if (!f->hf_choices) return ours;
    const Choice *choice = choice_find(f->field.choices, cJSON_GetStringValue(ours));
    cJSON_Delete(ours);
    return cJSON_Parse(choice_name(f->hf_choices, choice->value));
}

static bool is_exportable(const ModelConfig *c, const ModelField *f) {
    ModelConfig usual = *c;
    field_set_default(&usual, &f->field);
    cJSON *value = hf_value(c, f);
    const bool exportable = f->hf_key ? value != NULL : field_equal(c, &usual, &f->field);
    cJSON_Delete(value);
    return exportable;
}

bool hf_check_exportable(const ModelConfig *c, const char *name, Error *error) {
    if (c->head == HEAD_OWN) // This is the default, so it gets advice of its own.
        return BAD_INPUT(error,
                         "%s is not of GPT-2's architecture: its head has a bias; train with --head tied or "
                         "--head no_bias",
                         name);
    for (const ModelField *f = MODEL_FIELDS; f < MODEL_FIELDS + MODEL_FIELD_COUNT; f++)
        if (!is_exportable(c, f))
            return BAD_INPUT(error, "%s is not of GPT-2's architecture: it has %s", name,
                             field_flag_with_value(c, &f->field).text);
    return true;
}

static bool write_config(const char *folder, const ModelConfig *c, const Vocabulary *vocabulary,
                         Error *error) {
    cJSON *json = cJSON_Parse(
        "{\"model_type\": \"gpt2\", \"architectures\": [\"GPT2LMHeadModel\"], \"layer_norm_epsilon\": 1e-5, "
        "\"attn_pdrop\": 0, \"embd_pdrop\": 0, \"resid_pdrop\": 0}");
    ModelConfig whole = *c;
    whole.context = c->positions;
    for (const ModelField *f = MODEL_FIELDS; f < MODEL_FIELDS + MODEL_FIELD_COUNT; f++)
        if (f->hf_key) cJSON_AddItemToObject(json, f->hf_key, hf_value(&whole, f));
    const int32_t end = vocabulary_end_of_text(vocabulary);
    cJSON_AddItemToObject(json, "bos_token_id", end < 0 ? cJSON_CreateNull() : cJSON_CreateNumber(end));
    cJSON_AddItemToObject(json, "eos_token_id", end < 0 ? cJSON_CreateNull() : cJSON_CreateNumber(end));
    return json_write_file(path_join(folder, HF_CONFIG_FILE).text, json, error);
}

static bool write_weights(const char *folder, const Safetensors *weights, const ModelConfig *config,
                          const Vocabulary *vocabulary, Error *error) {
    cJSON *header = cJSON_CreateObject();
    cJSON_AddStringToObject(cJSON_AddObjectToObject(header, METADATA_KEY), "format", "pt");
    // Characters are not GPT-2's kind of tokenizer, so we read them back from here.
    if (vocabulary->kind == TOKENIZER_CHAR) weights_add_description(header, config, vocabulary);
    int64_t bytes = 0;
    for (Parameter p = {0}; parameter_next(&p, config);) {
        const StoredName name = prefixed_name(p.id.module.id == MODULE_HEAD ? "" : HF_PREFIX, &p.name);
        safetensors_describe(header, &bytes, name.text, "F32", p.rank, p.rows, p.cols);
    }
    TensorWriter writer;
    tensor_writer_open(&writer, path_join(folder, WEIGHTS_FILE).text, header, bytes, false);
    for (Parameter p = {0}; parameter_next(&p, config);) tensor_writer_copy(&writer, weights, p.name.text);
    return tensor_writer_close(&writer, error);
}

bool hf_write(const char *folder, const Safetensors *weights, const ModelConfig *config,
              const Vocabulary *vocabulary, Error *error) {
    return write_weights(folder, weights, config, vocabulary, error) &&
           (vocabulary->kind == TOKENIZER_NONE ||
            hf_write_tokenizer(folder, config->positions, vocabulary, error)) &&
           write_config(folder, config, vocabulary, error);
}

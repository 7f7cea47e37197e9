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

// Characters and bytes are a BPE with no merges.
static cJSON *plain_vocab(const Vocabulary *v) {
    cJSON *vocab = cJSON_CreateObject();
    for (int64_t id = 0; id < v->size; id++) {
        char text[5] = "";
        text_put_character(text,
                           v->kind == TOKENIZER_CHAR ? v->code_points[id] : bpe_character_of((uint8_t)id));
        cJSON_AddNumberToObject(vocab, text, (double)id);
    }
    return vocab;
}

static cJSON *tokenizer_json(const Vocabulary *v) {
    static const char BYTE_LEVEL[] =
        "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": true}";
    static const char ADDED[] = "{\"single_word\": false, \"lstrip\": false, \"rstrip\": false, "
                                "\"normalized\": false, \"special\": true}";
    const bool of_bytes = v->kind != TOKENIZER_CHAR;
    cJSON *json = cJSON_CreateObject();
    cJSON_AddStringToObject(json, "version", "1.0");
    cJSON *added = cJSON_AddArrayToObject(json, "added_tokens");
    for (int i = 0; v->bpe && i < v->bpe->special_count; i++) {
        cJSON *token = cJSON_Parse(ADDED);
        cJSON_AddNumberToObject(token, "id", v->bpe->special[i]);
        cJSON_AddStringToObject(token, "content", v->bpe->pieces[v->bpe->special[i]].data);
        cJSON_AddItemToArray(added, token);
    }
    cJSON_AddItemToObject(json, "pre_tokenizer", cJSON_Parse(of_bytes ? BYTE_LEVEL : "null"));
    cJSON_AddItemToObject(json, "decoder", cJSON_Parse(of_bytes ? BYTE_LEVEL : "{\"type\": \"Fuse\"}"));
    cJSON *model = cJSON_AddObjectToObject(json, "model");
    cJSON_AddStringToObject(model, "type", "BPE");
    cJSON_AddItemToObject(
        model, "vocab", v->bpe ? cJSON_Duplicate(json_member(v->bpe->json, "vocab"), true) : plain_vocab(v));
    cJSON_AddItemToObject(model, "merges",
                          v->bpe ? cJSON_Duplicate(json_member(v->bpe->json, "merges"), true)
                                 : cJSON_CreateArray());
    return json;
}

// Older tools read only these two files.
static bool write_vocab_and_merges(const char *folder, const Bpe *bpe, Error *error) {
    AtomicFile file;
    if (!atomic_file_open(&file, path_join(folder, "merges.txt").text, error)) return false;
    fputs("#version: 0.2\n", file.stream);
    const cJSON *merge;
    cJSON_ArrayForEach (merge, json_member(bpe->json, "merges"))
        fprintf(file.stream, "%s\n", merge->valuestring);
    return atomic_file_commit(&file, error) &&
           json_write_file(path_join(folder, "vocab.json").text,
                           cJSON_Duplicate(json_member(bpe->json, "vocab"), true), error);
}

static bool write_tokenizer(const char *folder, const ModelConfig *c, const Vocabulary *v, Error *error) {
    cJSON *config = cJSON_CreateObject();
    cJSON_AddStringToObject(config, "tokenizer_class",
                            vocabulary_end_of_text(v) >= 0 ? "GPT2Tokenizer" : "PreTrainedTokenizerFast");
    cJSON_AddNumberToObject(config, "model_max_length", (double)c->positions);
    return json_write_file(path_join(folder, "tokenizer_config.json").text, config, error) &&
           json_write_file(path_join(folder, "tokenizer.json").text, tokenizer_json(v), error) &&
           (!v->bpe || write_vocab_and_merges(folder, v->bpe, error));
}

bool hf_write(const char *folder, const Safetensors *weights, const ModelConfig *config,
              const Vocabulary *vocabulary, Error *error) {
    return write_weights(folder, weights, config, vocabulary, error) &&
           (vocabulary->kind == TOKENIZER_NONE || write_tokenizer(folder, config, vocabulary, error)) &&
           write_config(folder, config, vocabulary, error);
}

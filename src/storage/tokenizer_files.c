#include "src/storage/tokenizer_files.h"

void vocabulary_describe(cJSON *model, const Vocabulary *vocabulary) {
    cJSON_AddStringToObject(model, "tokenizer", choice_name(TOKENIZERS, vocabulary->kind));
    if (vocabulary->bpe) cJSON_AddItemReferenceToObject(model, "bpe", vocabulary->bpe->json);
    if (vocabulary->kind == TOKENIZER_CHAR)
        cJSON_AddItemToObject(
            model, "code_points",
            cJSON_CreateIntArray((const int *)vocabulary->code_points, (int)vocabulary->size));
}

bool vocabulary_from_description(Vocabulary *vocabulary, cJSON *model) {
    const Choice *tokenizer = choice_find(TOKENIZERS, json_text(model, "tokenizer"));
    if (!tokenizer) return false;
    const TokenizerKind kind = (TokenizerKind)tokenizer->value;
    *vocabulary = vocabulary_of(kind);
    if (kind == TOKENIZER_BPE) {
        Error unused;
        if (!bpe_from_json(&vocabulary->bpe, cJSON_DetachItemFromObjectCaseSensitive(model, "bpe"), "",
                           &unused))
            return false;
        vocabulary->size = vocabulary->bpe->size;
    }
    if (kind != TOKENIZER_CHAR) return true;
    const cJSON *list = json_member(model, "code_points"), *item;
    const int size = cJSON_GetArraySize(list);
    if (size == 0 || size > MAX_CHARACTERS) return false;
    vocabulary->code_points = allocate((size_t)size, sizeof *vocabulary->code_points);
    int64_t previous = -1;
    cJSON_ArrayForEach (item, list) {
        const int64_t character = json_count(item);
        if (character <= previous || character >= CODE_POINTS) return false;
        vocabulary->code_points[vocabulary->size++] = (uint32_t)character;
        previous = character;
    }
    return true;
}

bool hf_read_tokenizer(Vocabulary *vocabulary, const char *folder, Error *error) {
    *vocabulary = vocabulary_of(bpe_in_folder(folder) ? TOKENIZER_BPE : TOKENIZER_NONE);
    if (vocabulary->kind == TOKENIZER_NONE) return true;
    if (!bpe_read_folder(&vocabulary->bpe, folder, error)) return false;
    vocabulary->size = vocabulary->bpe->size;
    return true;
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

bool hf_write_tokenizer(const char *folder, int64_t positions, const Vocabulary *v, Error *error) {
    cJSON *config = cJSON_CreateObject();
    cJSON_AddStringToObject(config, "tokenizer_class",
                            vocabulary_end_of_text(v) >= 0 ? "GPT2Tokenizer" : "PreTrainedTokenizerFast");
    cJSON_AddNumberToObject(config, "model_max_length", (double)positions);
    return json_write_file(path_join(folder, "tokenizer_config.json").text, config, error) &&
           json_write_file(path_join(folder, "tokenizer.json").text, tokenizer_json(v), error) &&
           (!v->bpe || write_vocab_and_merges(folder, v->bpe, error));
}

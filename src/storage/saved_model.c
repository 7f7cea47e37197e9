#include "src/storage/saved_model.h"

#include <unistd.h>

#include "src/run/run_folder.h"
#include "src/storage/huggingface.h"

static bool read_hf_tokenizer(Vocabulary *vocabulary, const char *folder, Error *error) {
    *vocabulary = vocabulary_of(bpe_in_folder(folder) ? TOKENIZER_BPE : TOKENIZER_NONE);
    if (vocabulary->kind == TOKENIZER_NONE) return true;
    if (!bpe_read_folder(&vocabulary->bpe, folder, error)) return false;
    vocabulary->size = vocabulary->bpe->size;
    return true;
}

static bool check_has_weights(const char *folder, Error *error) {
    if (path_exists(path_join(folder, WEIGHTS_FILE).text)) return true;
    if (path_exists(path_join(folder, COMPARE_FILE).text))
        return BAD_INPUT(error, "%s holds a comparison; name the folder of one of its runs", folder);
    const bool other_form = path_exists(path_join(folder, "pytorch_model.bin").text) ||
                            path_exists(path_join(folder, WEIGHTS_FILE ".index.json").text);
    return BAD_INPUT(error, "%s has no " WEIGHTS_FILE "%s", folder,
                     other_form
                         ? "; save the model as one file, with save_pretrained(DIR, max_shard_size=\"100GB\")"
                         : "");
}

bool saved_model_open(Safetensors *file, ModelConfig *config, Vocabulary *vocabulary, const char *path,
                      Error *error) {
    *config = (ModelConfig){0};
    const bool is_folder = path_is_folder(path);
    const Path folder = is_folder ? path_join(path, ".") : path_parent(path);
    const char *place = is_folder ? path : folder.text;
    // The architecture comes first: it is the cause of anything else that is wrong with another kind of
    // model.
    if (hf_model_is_at(path) && !hf_read_config(config, place, error)) return false;
    if ((is_folder && !check_has_weights(path, error)) ||
        !safetensors_open(file, is_folder ? path_join(path, WEIGHTS_FILE).text : path, error) ||
        (json_member(file->header, CHECKSUM_TENSOR) && !safetensors_verify(file, error)))
        return false;
    if (weights_have_description(file)) {
        if (config->layers) hf_rename_tensors(file, config); // an export of ours
        return weights_read_description(config, vocabulary, file, error);
    }
    if (!config->layers && !(is_folder && path_exists(path_join(path, HF_CONFIG_FILE).text))) return true;
    if (!hf_read_config(config, place, error)) return false;
    hf_rename_tensors(file, config);
    return read_hf_tokenizer(vocabulary, place, error);
}

bool saved_model_is_gpt2(const char *path) {
    Safetensors file = {0};
    ModelConfig config = {0};
    Vocabulary vocabulary = {0};
    Error reported_later;
    const bool is_gpt2 =
        hf_model_is_at(path) ||
        (saved_model_open(&file, &config, &vocabulary, path, &reported_later) && config.tanh_gelu);
    safetensors_close(&file);
    vocabulary_free(&vocabulary);
    return is_gpt2;
}

bool saved_tokenizer_read(Vocabulary *vocabulary, const char *path, Error *error) {
    *vocabulary = vocabulary_of(TOKENIZER_NONE);
    if (bpe_in_folder(path) && !path_exists(path_join(path, WEIGHTS_FILE).text))
        return read_hf_tokenizer(vocabulary, path, error);
    Safetensors file = {0};
    ModelConfig config;
    const bool opened = saved_model_open(&file, &config, vocabulary, path, error);
    safetensors_close(&file);
    return opened && (vocabulary->kind != TOKENIZER_NONE || BAD_INPUT(error, "%s has no tokenizer", path));
}

bool saved_model_claim(const char *folder, const Safetensors *source, bool overwrite, Error *error) {
    static const char *const FILES[] = {
        WEIGHTS_FILE, HF_CONFIG_FILE, "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"};
    if (path_exists(path_join(folder, RUN_FILE).text) || path_exists(path_join(folder, COMPARE_FILE).text) ||
        strcmp(path_absolute(folder).text, path_absolute(path_parent(source->path.text).text).text) == 0)
        return BAD_INPUT(error, "%s holds a run, or the model itself; choose another --out", folder);
    for (size_t i = 0; i < sizeof FILES / sizeof *FILES; i++) {
        const Path file = path_join(folder, FILES[i]);
        if (!path_exists(file.text)) continue;
        if (!overwrite)
            return BAD_INPUT(error,
                             "%s already holds a model (%s); choose another --out, or pass --overwrite",
                             folder, FILES[i]);
        if (i > 0 && unlink(file.text) != 0)
            return write_failed(file.text, error); // the weights stay until new ones replace them
    }
    return make_folders(folder, error);
}

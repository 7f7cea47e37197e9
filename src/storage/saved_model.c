#include "src/storage/saved_model.h"

#include "src/storage/huggingface.h"
#include "src/storage/model_folder.h"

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

bool saved_model_open(ModelSource *m, const char *path, Error *error) {
    *m = (ModelSource){.vocabulary = vocabulary_of(TOKENIZER_NONE)};
    snprintf(m->path.text, PATH_SIZE, "%s", path);
    const bool is_folder = path_is_folder(path);
    const Path folder = is_folder ? m->path : path_parent(path);
    if (!model_folder_recover(folder.text, error)) return false;
    // The architecture comes first, since another kind of model would fail every later check too.
    if (hf_model_is_at(path) && !hf_read_config(&m->config, folder.text, error)) return false;
    if (is_folder && !check_has_weights(path, error)) return false;
    if (!safetensors_open(&m->file, is_folder ? path_join(path, WEIGHTS_FILE).text : path, error))
        return false;
    if (json_member(m->file.header, CHECKSUM_TENSOR) && !safetensors_verify(&m->file, error)) return false;

    const bool has_hf_config = m->config.layers > 0;
    if (weights_have_description(&m->file)) {
        if (has_hf_config) hf_rename_tensors(&m->file, &m->config); // This is one of our exports.
        return weights_read_description(&m->config, &m->vocabulary, &m->file, error);
    }
    if (!has_hf_config && !(is_folder && path_exists(path_join(path, HF_CONFIG_FILE).text))) return true;
    if (!hf_read_config(&m->config, folder.text, error)) return false;
    hf_rename_tensors(&m->file, &m->config);
    return hf_read_tokenizer(&m->vocabulary, folder.text, error);
}

void model_source_close(ModelSource *m) {
    safetensors_close(&m->file);
    vocabulary_free(&m->vocabulary);
}

bool saved_model_is_gpt2(const char *path) {
    if (hf_model_is_at(path)) return true;
    ModelSource m;
    Error reported_later;
    const bool is_gpt2 = saved_model_open(&m, path, &reported_later) && m.config.gelu == GELU_TANH;
    model_source_close(&m);
    return is_gpt2;
}

bool saved_tokenizer_read(Vocabulary *vocabulary, const char *path, Error *error) {
    if (!model_folder_recover(path, error)) return false;
    if (tokenizer_in_folder(path) && !path_exists(path_join(path, WEIGHTS_FILE).text))
        return hf_read_tokenizer(vocabulary, path, error);
    ModelSource m;
    const bool opened = saved_model_open(&m, path, error);
    safetensors_close(&m.file);
    *vocabulary = m.vocabulary;
    if (opened && vocabulary->kind == TOKENIZER_NONE) return BAD_INPUT(error, "%s has no tokenizer", path);
    return opened;
}

#include "src/storage/source_files.h"

#include <stdlib.h>

#include "src/base/file_names.h"

#define SOURCE_KEY "ampc_source_files"

const char *const SOURCE_FILES[SOURCE_FILE_COUNT] = {HF_CONFIG_FILE,
                                                     "generation_config.json",
                                                     "tokenizer.json",
                                                     "tokenizer_config.json",
                                                     "special_tokens_map.json",
                                                     "added_tokens.json",
                                                     "vocab.json",
                                                     "merges.txt",
                                                     "tokenizer.model",
                                                     "spiece.model",
                                                     "vocab.txt",
                                                     "chat_template.jinja"};

bool source_files_read(cJSON **files, const char *folder, int first, Error *error) {
    size_t room = 48 << 20; // A safetensors header holds 100 MB, and needs room for our own tokenizer too.
    if (!*files) *files = cJSON_CreateObject();
    for (int i = first; i < SOURCE_FILE_COUNT; i++) {
        const Path path = path_join(folder, SOURCE_FILES[i]);
        Bytes bytes;
        if (!path_exists(path.text)) continue;
        if (!file_read(&bytes, path.text, room, "48 MB for a model's config and tokenizer files together",
                       error))
            return false;
        room -= bytes.size;
        unsigned char *text = allocate(bytes.size / 3 + 2, 4);
        EVP_EncodeBlock(text, (const unsigned char *)bytes.data, (int)bytes.size);
        cJSON_AddStringToObject(*files, SOURCE_FILES[i], (const char *)text);
        free(text);
        free(bytes.data);
    }
    return true;
}

void source_files_take_tokenizer(cJSON **files, cJSON *from) {
    if (from && !*files) *files = cJSON_CreateObject();
    for (int i = FIRST_TOKENIZER_FILE; from && i < SOURCE_FILE_COUNT; i++) {
        cJSON_DeleteItemFromObjectCaseSensitive(*files, SOURCE_FILES[i]);
        cJSON_AddItemToObject(*files, SOURCE_FILES[i],
                              cJSON_DetachItemFromObjectCaseSensitive(from, SOURCE_FILES[i]));
    }
    cJSON_Delete(from);
}

bool source_files_have_tokenizer(const cJSON *files) {
    for (int i = FIRST_TOKENIZER_FILE; i < SOURCE_FILE_COUNT; i++)
        if (json_member(files, SOURCE_FILES[i])) return true;
    return false;
}

Bytes source_file(const cJSON *files, const char *name) {
    if (!json_member(files, name)) return (Bytes){0};
    const char *text = json_text(files, name);
    char *data = allocate(strlen(text) + 1, 1);
    const int decoded =
        EVP_DecodeBlock((unsigned char *)data, (const unsigned char *)text, (int)strlen(text));
    const int padding =
        (int)(strlen(text) - strcspn(text, "=")); // It decodes to zeros, which are not the file's.
    return (Bytes){data, (size_t)max_i64(0, decoded - padding)};
}

bool source_files_write(const cJSON *files, const char *folder, Error *error) {
    bool written = true;
    for (int i = 1; written && i < SOURCE_FILE_COUNT; i++) {
        const Bytes bytes = source_file(files, SOURCE_FILES[i]);
        if (bytes.data) written = file_write(path_join(folder, SOURCE_FILES[i]).text, bytes, error);
        free(bytes.data);
    }
    return written;
}

void source_files_describe(cJSON *header, const cJSON *files) {
    if (files) safetensors_add_json(header, SOURCE_KEY, cJSON_Duplicate(files, true));
}

cJSON *source_files_of(const Safetensors *file) {
    return cJSON_Parse(safetensors_metadata(file, SOURCE_KEY));
}

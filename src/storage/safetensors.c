#include "src/storage/safetensors.h"

#include <stdlib.h>

#include "src/base/choice.h"

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000 };

#define DAMAGED(file, error, format, ...)                                                                    \
    BAD_INPUT(error, "%s is damaged or not a safetensors file: " format, (file)->path.text, __VA_ARGS__)

// The tensors must cover the data exactly, which is what shows a truncated or overlapping file.
static bool check_extents(const Safetensors *file, Error *error) {
    uint64_t covered = 0;
    const cJSON *entry;
    cJSON_ArrayForEach (entry, file->header) {
        if (strcmp(entry->string, METADATA_KEY) == 0) continue;
        const cJSON *offsets = json_member(entry, "data_offsets");
        const int64_t begin = json_count(cJSON_GetArrayItem(offsets, 0)),
                      end = json_count(cJSON_GetArrayItem(offsets, 1));
        if (begin < 0 || end < begin)
            return DAMAGED(file, error, "tensor %.100s has no valid offsets", entry->string);
        if ((uint64_t)end > file->data_size)
            return DAMAGED(file, error, "it is truncated: tensor %.100s runs past its end", entry->string);
        covered += (uint64_t)(end - begin);
    }
    if (covered == file->data_size) return true;
    return DAMAGED(file, error, "its tensors do not add up to its %zu bytes of data", file->data_size);
}

bool safetensors_open(Safetensors *file, const char *path, Error *error) {
    *file = (Safetensors){0};
    snprintf(file->path.text, PATH_SIZE, "%s", path);
    if (!mapped_file_open(&file->mapped, path, error)) return false;
    const size_t size = file->mapped->size;
    if (size < LENGTH_BYTES) return DAMAGED(file, error, "it has only %zu bytes", size);
    uint64_t length;
    memcpy(&length, file->mapped->data, LENGTH_BYTES);
    if (length > size - LENGTH_BYTES || length > MAX_HEADER_BYTES)
        return DAMAGED(file, error, "its header does not fit in its %zu bytes", size);
    const char *text = file->mapped->data + LENGTH_BYTES;
    file->header = cJSON_ParseWithLength(text, length);
    if (!cJSON_IsObject(file->header)) return DAMAGED(file, error, "its header is not %s", "a JSON object");
    file->data = text + length;
    file->data_size = size - LENGTH_BYTES - length;
    safetensors_index(file);
    return check_extents(file, error);
}

void safetensors_close(Safetensors *file) {
    cJSON_Delete(file->header);
    free(file->entries);
    mapped_file_close(file->mapped);
    *file = (Safetensors){0};
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const HeaderEntry *)a)->json->string, ((const HeaderEntry *)b)->json->string);
}

void safetensors_index(Safetensors *file) {
    free(file->entries);
    file->entries = allocate((size_t)cJSON_GetArraySize(file->header), sizeof *file->entries);
    file->entry_count = 0;
    const cJSON *entry;
    cJSON_ArrayForEach (entry, file->header)
        if (strcmp(entry->string, METADATA_KEY) != 0) file->entries[file->entry_count++].json = entry;
    qsort(file->entries, (size_t)file->entry_count, sizeof *file->entries, by_name);
}

static const cJSON *find_entry(const Safetensors *file, const char *name) {
    const HeaderEntry key = {.json = &(cJSON){.string = (char *)name}};
    HeaderEntry *entry = bsearch(&key, file->entries, (size_t)file->entry_count, sizeof key, by_name);
    if (!entry) return NULL;
    entry->was_found = true;
    return entry->json;
}

const char *safetensors_unused(const Safetensors *file, const char *prefix) {
    for (const HeaderEntry *e = file->entries; e < file->entries + file->entry_count; e++)
        if (!e->was_found && strncmp(e->json->string, prefix, strlen(prefix)) != 0) return e->json->string;
    return NULL;
}

bool safetensors_verify(const Safetensors *file, Error *error) {
    unsigned char digest[CHECKSUM_BYTES];
    const unsigned char *bytes = (const unsigned char *)file->mapped->data;
    const size_t covered = file->mapped->size - CHECKSUM_BYTES;
    if (file->data_size >= CHECKSUM_BYTES &&
        memcmp(SHA256(bytes, covered, digest), bytes + covered, sizeof digest) == 0)
        return true;
    return BAD_INPUT(error, "%s is damaged: its checksum does not match", file->path.text);
}

static const Choice FLOAT_DTYPES[] = {{"F32", FORMAT_FP32}, {"F16", FORMAT_FP16}, {"BF16", FORMAT_BF16}, {0}};

bool safetensors_find(StoredTensor *tensor, const Safetensors *file, const char *name, Error *error) {
    const cJSON *entry = find_entry(file, name);
    if (!entry) return BAD_INPUT(error, "%s has no tensor %s", file->path.text, name);
    const Choice *dtype = choice_find(FLOAT_DTYPES, json_text(entry, "dtype"));
    if (!dtype) return BAD_INPUT(error, "%s: tensor %s is not F32, F16 or BF16", file->path.text, name);
    tensor->format = (Format)dtype->value;

    const cJSON *shape = json_member(entry, "shape");
    tensor->rank = cJSON_GetArraySize(shape);
    tensor->rows = tensor->rank == 2 ? json_count(cJSON_GetArrayItem(shape, 0)) : 1;
    tensor->cols = json_count(cJSON_GetArrayItem(shape, tensor->rank - 1));
    if (tensor->rank > 2 || tensor->rows < 0 || tensor->cols < 0)
        return BAD_INPUT(error, "%s: tensor %s is neither a vector nor a matrix", file->path.text, name);

    const cJSON *offsets = json_member(entry, "data_offsets");
    const int64_t begin = json_count(cJSON_GetArrayItem(offsets, 0)),
                  end = json_count(cJSON_GetArrayItem(offsets, 1));
    int64_t bytes;
    if (__builtin_mul_overflow(tensor->rows, tensor->cols * format_bytes(tensor->format), &bytes) ||
        bytes != end - begin)
        return DAMAGED(file, error, "the shape of tensor %s does not match its size", name);
    tensor->data = file->data + begin;
    return true;
}

bool safetensors_find_bytes(const char **data, const Safetensors *file, const char *name, const char *dtype,
                            int64_t bytes, Error *error) {
    const cJSON *entry = find_entry(file, name), *offsets = json_member(entry, "data_offsets");
    if (!entry) return BAD_INPUT(error, "%s has no tensor %s", file->path.text, name);
    const int64_t begin = json_count(cJSON_GetArrayItem(offsets, 0)),
                  end = json_count(cJSON_GetArrayItem(offsets, 1));
    *data = file->data + begin;
    if (strcmp(json_text(entry, "dtype"), dtype) == 0 && end - begin == bytes) return true;
    return BAD_INPUT(error, "%s is damaged: tensor %s is not %lld bytes of %s", file->path.text, name,
                     (long long)bytes, dtype);
}

const char *safetensors_metadata(const Safetensors *file, const char *key) {
    const cJSON *metadata = json_member(file->header, METADATA_KEY);
    return cJSON_GetStringValue(json_member(metadata, key));
}

void stored_tensor_read(float *values, const StoredTensor *tensor, int64_t first, int64_t count) {
    if (tensor->format == FORMAT_FP32) {
        memcpy(values, tensor->data + first * 4, (size_t)count * 4);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        uint16_t code;
        memcpy(&code, tensor->data + (first + i) * 2, sizeof code);
        values[i] = format_decode(tensor->format, code);
    }
}

void safetensors_describe(cJSON *header, int64_t *offset, const char *name, const char *dtype, int rank,
                          int64_t rows, int64_t cols) {
    const int64_t end = *offset + rows * cols * (strtol(dtype + strcspn(dtype, "123456789"), NULL, 10) / 8);
    const double shape[] = {(double)rows, (double)cols}, offsets[] = {(double)*offset, (double)end};
    cJSON *entry = cJSON_AddObjectToObject(header, name);
    cJSON_AddStringToObject(entry, "dtype", dtype);
    cJSON_AddItemToObject(entry, "shape", cJSON_CreateDoubleArray(shape + 2 - rank, rank));
    cJSON_AddItemToObject(entry, "data_offsets", cJSON_CreateDoubleArray(offsets, 2));
    *offset = end;
}

void safetensors_add_json(cJSON *header, const char *key, cJSON *value) {
    char *text = json_to_text(value, false);
    cJSON_AddStringToObject(json_member(header, METADATA_KEY), key, text);
    free(text);
    cJSON_Delete(value);
}

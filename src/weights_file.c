#include "src/weights_file.h"

#include <inttypes.h>
#include <stdlib.h>

#define FORMAT_VERSION "1"
#define VERSION_KEY "ampc_version"
#define MODEL_KEY "ampc_model"

enum { PIECE = 1 << 14 }; // floats that pass through the host at a time

static cJSON *describe_model(const ModelConfig *config, const Vocabulary *vocabulary) {
    cJSON *model = cJSON_CreateObject();
    cJSON_AddNumberToObject(model, "layers", (double)config->layers);
    cJSON_AddNumberToObject(model, "heads", (double)config->heads);
    cJSON_AddNumberToObject(model, "width", (double)config->width);
    cJSON_AddNumberToObject(model, "context", (double)config->context);
    cJSON_AddNumberToObject(model, "vocab_size", (double)config->vocab);
    cJSON_AddBoolToObject(model, "qk_norm", config->qk_norm);
    cJSON_AddBoolToObject(model, "attn_scale", config->attn_scale);
    cJSON_AddNumberToObject(model, "embed_gain", config->embed_gain);
    cJSON_AddStringToObject(model, "tokenizer", vocabulary->bytes ? "bytes" : "char");
    if (!vocabulary->bytes)
        cJSON_AddItemToObject(
            model, "code_points",
            cJSON_CreateIntArray((const int *)vocabulary->code_points, (int)vocabulary->size));
    return model;
}

static cJSON *make_header(const ModelConfig *config, const Vocabulary *vocabulary) {
    cJSON *header = cJSON_CreateObject(), *model = describe_model(config, vocabulary);
    cJSON *metadata = cJSON_AddObjectToObject(header, "__metadata__");
    char *text = cJSON_PrintUnformatted(model); // metadata values must be strings
    cJSON_AddStringToObject(metadata, "format", "pt");
    cJSON_AddStringToObject(metadata, VERSION_KEY, FORMAT_VERSION);
    cJSON_AddStringToObject(metadata, MODEL_KEY, text);
    cJSON_free(text);
    cJSON_Delete(model);
    int64_t offset = 0;
    for (Parameter p = {0}; parameter_next(&p, config);)
        safetensors_describe(header, &offset, p.name, p.rank, p.rows, p.cols);
    return header;
}

bool weights_save(const char *path, Backend *backend, const float *weights, const ModelConfig *config,
                  const Vocabulary *vocabulary, Error *error) {
    AtomicFile file;
    if (!atomic_file_open(&file, path, error)) return false;
    bool written =
        safetensors_write_header(file.stream, make_header(config, vocabulary)) || write_failed(path, error);
    const int64_t total = parameter_total(config);
    for (int64_t at = 0; written && at < total; at += PIECE) {
        float piece[PIECE];
        const int64_t bytes = min_i64(PIECE, total - at) * (int64_t)sizeof *piece;
        written = backend->download(backend, piece, weights + at, bytes, error) &&
                  (fwrite(piece, (size_t)bytes, 1, file.stream) == 1 || write_failed(path, error));
    }
    if (written) return atomic_file_commit(&file, error);
    atomic_file_discard(&file);
    return false;
}

bool weights_have_description(const Safetensors *file) {
    return safetensors_metadata(file, VERSION_KEY) != NULL;
}

static bool parse_vocabulary(Vocabulary *vocabulary, const cJSON *model) {
    const char *tokenizer = cJSON_GetStringValue(json_member(model, "tokenizer"));
    if (!tokenizer) return false;
    *vocabulary = (Vocabulary){.bytes = strcmp(tokenizer, "bytes") == 0};
    if (vocabulary->bytes) return true;
    const cJSON *list = json_member(model, "code_points"), *item;
    const int size = cJSON_GetArraySize(list);
    if (strcmp(tokenizer, "char") != 0 || size == 0 || size > MAX_CHARACTERS) return false;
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

static bool parse_config(ModelConfig *c, const cJSON *model) {
    *c = (ModelConfig){
        .layers = json_count(json_member(model, "layers")),
        .heads = json_count(json_member(model, "heads")),
        .width = json_count(json_member(model, "width")),
        .context = json_count(json_member(model, "context")),
        .vocab = json_count(json_member(model, "vocab_size")),
        .qk_norm = cJSON_IsTrue(json_member(model, "qk_norm")),
        .attn_scale = cJSON_IsTrue(json_member(model, "attn_scale")),
        .embed_gain = cJSON_GetNumberValue(json_member(model, "embed_gain")),
    };
    return c->layers > 0 && c->heads > 0 && c->width > 0 && c->context > 0 && c->vocab > 0 &&
           c->embed_gain > 0 && c->embed_gain <= FLT_MAX && cJSON_IsBool(json_member(model, "qk_norm")) &&
           cJSON_IsBool(json_member(model, "attn_scale"));
}

bool weights_read_description(ModelConfig *config, Vocabulary *vocabulary, const Safetensors *file,
                              Error *error) {
    const char *version = safetensors_metadata(file, VERSION_KEY);
    if (strcmp(version, FORMAT_VERSION) != 0)
        return BAD_INPUT(error, "%s has format version %.20s, and this program reads version " FORMAT_VERSION,
                         file->path.text, version);
    cJSON *model = cJSON_Parse(safetensors_metadata(file, MODEL_KEY));
    const bool parsed = parse_config(config, model) && parse_vocabulary(vocabulary, model);
    cJSON_Delete(model);
    return parsed ||
           BAD_INPUT(error, "%s is damaged: its description of the model is not valid", file->path.text);
}

typedef struct {
    char text[48];
} ShapeText;

static ShapeText shape_text(int rank, int64_t rows, int64_t cols) {
    ShapeText shape;
    if (rank == 1)
        snprintf(shape.text, sizeof shape.text, "[%" PRId64 "]", cols);
    else
        snprintf(shape.text, sizeof shape.text, "[%" PRId64 ", %" PRId64 "]", rows, cols);
    return shape;
}

static bool check_tensor(const Safetensors *file, const Parameter *p, Error *error) {
    StoredTensor t;
    if (!safetensors_find(&t, file, p->name, error)) return false;
    if (t.rank != p->rank || t.rows != p->rows || t.cols != p->cols)
        return BAD_INPUT(
            error, "%s: tensor %s is %s, and this model's is %s; check the size flags and the vocabulary",
            file->path.text, p->name, shape_text(t.rank, t.rows, t.cols).text,
            shape_text(p->rank, p->rows, p->cols).text);
    for (int64_t at = 0; at < parameter_size(p); at += PIECE) {
        float piece[PIECE];
        const int64_t count = min_i64(PIECE, parameter_size(p) - at);
        stored_tensor_read(piece, &t, at, count);
        for (int64_t i = 0; i < count; i++)
            if (!isfinite(piece[i]))
                return BAD_INPUT(error, "%s: element %" PRId64 " of tensor %s is not finite", file->path.text,
                                 at + i, p->name);
    }
    return true;
}

static bool is_parameter(const char *name, const ModelConfig *config) {
    for (Parameter p = {0}; parameter_next(&p, config);)
        if (strcmp(p.name, name) == 0) return true;
    return false;
}

bool weights_check(const Safetensors *file, const ModelConfig *config, Error *error) {
    for (Parameter p = {0}; parameter_next(&p, config);)
        if (!check_tensor(file, &p, error)) return false;
    const cJSON *entry;
    cJSON_ArrayForEach (entry, file->header) {
        if (strcmp(entry->string, "__metadata__") != 0 && !is_parameter(entry->string, config))
            return BAD_INPUT(error, "%s: tensor %.100s is not part of this model; check --layers",
                             file->path.text, entry->string);
    }
    return true;
}

bool weights_load(Backend *backend, float *weights, const ModelConfig *config, const Safetensors *file,
                  uint64_t seed, Error *error) {
    for (Parameter p = {0}; parameter_next(&p, config);) {
        StoredTensor stored;
        if (file && !safetensors_find(&stored, file, p.name, error)) return false;
        for (int64_t at = 0; at < parameter_size(&p); at += PIECE) {
            float piece[PIECE];
            const int64_t count = min_i64(PIECE, parameter_size(&p) - at);
            if (file)
                stored_tensor_read(piece, &stored, at, count);
            else
                parameter_initialize(piece, &p, at, count, seed);
            backend->upload(backend, weights + p.offset + at, piece, count * (int64_t)sizeof *piece);
        }
    }
    return true;
}

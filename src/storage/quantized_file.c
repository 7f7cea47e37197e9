#include "src/storage/quantized_file.h"

#define FORMAT_VERSION "1"
#define VERSION_KEY "ampc_quantization_version"
#define PACKING_KEY "ampc_quantization"

const char *const CODE_NAMES[CODE_KINDS] = {"fp32", "int8", "int4", "e4m3", "e2m1"};

CodeKind codes_called(const char *name) {
    CodeKind kind = CODES_NONE;
    while (kind < CODE_KINDS && strcmp(CODE_NAMES[kind], name) != 0) kind++;
    return kind;
}

PackedMatrix packed_plan(const ModelConfig *config, const Parameter *p, Arena *arena) {
    const bool in_block = parameter_in_block(p);
    PackedMatrix m = {.inputs = in_block ? p->rows : p->cols,
                      .outputs = in_block ? p->cols : p->rows,
                      .kind = p->packing.kind,
                      .integer_inputs = in_block && config->integer_inputs};
    m.group = p->packing.group ? min_i64(p->packing.group, m.inputs) : m.inputs;
    m.words = ARENA_ARRAY(arena, uint32_t, packed_word_count(&m));
    m.scales = ARENA_ARRAY(arena, uint16_t, packed_level_count(&m));
    if (p->packing.zero_point) m.zeros = ARENA_ARRAY(arena, uint8_t, packed_level_count(&m));
    m.input_scales = ARENA_ARRAY(arena, float, m.inputs);
    return m;
}

static void describe_packing(cJSON *json, const Packing *p) {
    cJSON_AddStringToObject(json, "format", CODE_NAMES[p->kind]);
    cJSON_AddNumberToObject(json, "group", (double)p->group);
    cJSON_AddBoolToObject(json, "zero_point", p->zero_point);
}

void packed_describe_model(cJSON *header, const ModelConfig *config) {
    cJSON *json = cJSON_CreateObject();
    describe_packing(cJSON_AddObjectToObject(json, "blocks"), &config->blocks);
    describe_packing(cJSON_AddObjectToObject(json, "embedding"), &config->embedding);
    cJSON_AddStringToObject(json, "activations", config->integer_inputs ? "int8" : "fp32");
    cJSON_AddStringToObject(json_member(header, METADATA_KEY), VERSION_KEY, FORMAT_VERSION);
    safetensors_add_json(header, PACKING_KEY, json);
}

static bool parse_packing(Packing *p, const cJSON *json) {
    *p = (Packing){codes_called(json_text_or(json, "format", "")), json_count(json_member(json, "group")),
                   cJSON_IsTrue(json_member(json, "zero_point"))};
    return p->kind < CODE_KINDS && (p->group == 0 || p->group >= SMALLEST_GROUP) &&
           (!p->zero_point || codes_are_integers(p->kind));
}

bool packed_read_description(ModelConfig *c, const Safetensors *file, Error *error) {
    const char *version = safetensors_metadata(file, VERSION_KEY), *path = file->path.text;
    if (!version) return true;
    if (strcmp(version, FORMAT_VERSION) != 0)
        return BAD_INPUT(error,
                         "%s has quantization format %.20s, and this program reads format " FORMAT_VERSION,
                         path, version);
    cJSON *json = cJSON_Parse(safetensors_metadata(file, PACKING_KEY));
    c->integer_inputs = strcmp(json_text_or(json, "activations", ""), "int8") == 0;
    const bool valid =
        parse_packing(&c->blocks, json_member(json, "blocks")) &&
        parse_packing(&c->embedding, json_member(json, "embedding")) && c->blocks.kind != CODES_NONE &&
        (!c->integer_inputs || (c->blocks.kind == CODES_INT8 && c->width <= MOST_INTEGER_INPUTS / 4));
    cJSON_Delete(json);
    if (!json_member(file->header, CHECKSUM_TENSOR))
        return BAD_INPUT(error, "%s is damaged: it has no checksum", path);
    return valid || BAD_INPUT(error, "%s is damaged: its description of the quantization is not valid", path);
}

// One of a matrix's tensors.
typedef struct {
    char name[96];
    const char *dtype;
    int64_t rows, cols, bytes;
    void *data;
} Part;

enum { PARTS = 4 };
static const char *const PART_NAMES[PARTS] = {"codes", "scales", "input_scales", "zeros"};

// Returns how many there are. `m` may be NULL.
static int list_parts(Part *parts, const ModelConfig *config, const Parameter *p, const PackedMatrix *m) {
    const PackedMatrix shape = m ? *m : packed_plan(config, p, &(Arena){0});
    const int64_t words = packed_word_count(&shape), levels = packed_level_count(&shape);
    parts[0] = (Part){"", "U32", words / PANEL, PANEL, 4 * words, shape.words};
    parts[1] = (Part){"", "BF16", levels / PANEL, PANEL, 2 * levels, shape.scales};
    parts[2] = (Part){"", "F32", 1, shape.inputs, 4 * shape.inputs, shape.input_scales};
    parts[3] = (Part){"", "U8", levels / PANEL, PANEL, levels, shape.zeros};
    for (int i = 0; i < PARTS; i++)
        snprintf(parts[i].name, sizeof parts[i].name, "%s.%s", p->name, PART_NAMES[i]);
    return PARTS - !p->packing.zero_point;
}

void packed_describe(cJSON *header, int64_t *bytes, const ModelConfig *config, const Parameter *p) {
    Part parts[PARTS];
    for (int i = 0, count = list_parts(parts, config, p, NULL); i < count; i++)
        safetensors_describe(header, bytes, parts[i].name, parts[i].dtype, 2, parts[i].rows, parts[i].cols);
}

void packed_write(TensorWriter *writer, const ModelConfig *config, const Parameter *p,
                  const PackedMatrix *m) {
    Part parts[PARTS];
    for (int i = 0, count = list_parts(parts, config, p, m); i < count; i++)
        tensor_writer_add(writer, parts[i].data, parts[i].bytes);
}

bool packed_owns(const Parameter *p, const char *tensor) {
    const size_t length = strlen(p->name);
    for (int i = 0; p->packing.kind && i < PARTS - !p->packing.zero_point; i++)
        if (strncmp(tensor, p->name, length) == 0 && tensor[length] == '.' &&
            strcmp(tensor + length + 1, PART_NAMES[i]) == 0)
            return true;
    return false;
}

bool packed_load(Backend *backend, const PackedMatrix *m, const ModelConfig *config, const Parameter *p,
                 const Safetensors *file, Error *error) {
    enum { PIECE = 4 << 20 }; // of the file that is resident at a time
    Part parts[PARTS];
    for (const Part *part = parts, *end = parts + list_parts(parts, config, p, m); part < end; part++) {
        const char *stored;
        if (!safetensors_find_bytes(&stored, file, part->name, part->dtype, part->bytes, error)) return false;
        for (int64_t at = 0; backend && at < part->bytes; at += PIECE) {
            backend->upload(backend, (char *)part->data + at, stored + at, min_i64(PIECE, part->bytes - at));
            safetensors_release(file);
        }
    }
    return true;
}

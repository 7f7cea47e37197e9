#include "src/setup/input_hashes.h"

#include "src/ranks/ranks.h"
#include "src/settings/table.h"

static const char *const WHAT[INPUT_KINDS] = {"data", "validation data", "model", "tokenizer"};

// Returns the setting that names the input.
static const char *path_of(InputKind kind, const Settings *s) {
    if (kind == INPUT_DATA) return s->data.path;
    if (kind == INPUT_VAL_DATA) return s->data.val_path;
    if (kind == INPUT_MODEL && *s->branch) return s->branch;
    return kind == INPUT_TOKENIZER && *s->tokenizer_from ? s->tokenizer_from : s->init;
}

// The keys have this order in every recorded hash.
static char *bpe_tables_text(const Bpe *bpe) {
    static const char *const KEYS[] = {"vocab",      "merges",        "special",
                                       "normalizer", "pre_tokenizer", "ignore_merges"};
    cJSON *tables = cJSON_CreateObject();
    for (size_t i = 0; i < sizeof KEYS / sizeof *KEYS; i++)
        if (json_member(bpe->json, KEYS[i]))
            cJSON_AddItemReferenceToObject(tables, KEYS[i], json_member(bpe->json, KEYS[i]));
    char *text = cJSON_PrintUnformatted(tables);
    cJSON_Delete(tables);
    return text;
}

static Hash hash_vocabulary(const Vocabulary *v) {
    Sha256 *hash = sha256_begin();
    char *tables = v->bpe ? bpe_tables_text(v->bpe) : NULL;
    if (tables) sha256_add(hash, tables, strlen(tables));
    if (v->code_points) sha256_add(hash, v->code_points, (size_t)v->size * sizeof *v->code_points);
    cJSON_free(tables);
    return sha256_end(hash);
}

void hash_source_model(Inputs *in, const Settings *s, bool has_checkpoint) {
    Hash *hashes = in->hashes.of;
    if (has_checkpoint) {
        hashes[INPUT_MODEL] = s->recorded.of[INPUT_MODEL];
        hashes[INPUT_TOKENIZER] = s->recorded.of[INPUT_TOKENIZER];
        return;
    }
    const Safetensors *file = in->branch ? in->branch : &in->model.file;
    if (file->header) {
        Sha256 *hash = sha256_begin();
        for (int64_t i = 0; i < file->part_count; i++) mapped_file_hash(file->parts[i].mapped, hash);
        hashes[INPUT_MODEL] = sha256_end(hash);
    }
    if (*path_of(INPUT_TOKENIZER, s) && in->model.vocabulary.size &&
        in->model.vocabulary.kind != TOKENIZER_OTHER)
        hashes[INPUT_TOKENIZER] = hash_vocabulary(&in->model.vocabulary);
}

void input_hashes_to_json(cJSON *about, const InputHashes *hashes) {
    for (InputKind kind = 0; kind < INPUT_KINDS; kind++)
        if (*hashes->of[kind].text)
            cJSON_AddStringToObject(about, INPUT_HASH_KEYS[kind], hashes->of[kind].text);
}

bool check_input_hashes(const Inputs *in, const Settings *s, Error *error) {
    const bool goes_on = *s->resume || *s->branch;
    for (InputKind kind = 0; kind < INPUT_KINDS; kind++) {
        const char *then = s->recorded.of[kind].text, *now = in->hashes.of[kind].text,
                   *path = path_of(kind, s);
        const bool named_anew = settings_source(s, path) > s->recorded_by;
        if (!*then || !*now || strcmp(then, now) == 0 || (named_anew && !goes_on)) continue;
        Error change;
        error_set(&change, STATUS_BAD_INPUT,
                  "%s is not the %s that the run was started on: its SHA-256 is %.12s..., not %.12s...", path,
                  WHAT[kind], now, then);
        if (*s->resume && kind == INPUT_DATA) return BAD_INPUT(error, "%s", change.message);
        if (goes_on && !named_anew)
            return BAD_INPUT(error, "%.5000s; to use it even so, give %s again", change.message,
                             field_flag(&setting_of(s, path)->field).text);
        if (ranks_leads()) fprintf(stderr, "warning %s\n", error_line(&change));
    }
    return true;
}

bool check_ranks_have_same_inputs(const Inputs *in, const Settings *s, Error *error) {
    InputHashes first = in->hashes;
    ranks_share(&first, sizeof first, 0);
    InputKind kind = 0;
    while (kind < INPUT_KINDS && strcmp(first.of[kind].text, in->hashes.of[kind].text) == 0) kind++;
    if (kind < INPUT_KINDS) error_set(error, STATUS_BAD_INPUT, "%s differs from rank 0's", path_of(kind, s));
    return ranks_agree(kind == INPUT_KINDS, error);
}

bool check_inputs_exist(const Settings *s, bool has_checkpoint, Error *error) {
    for (InputKind kind = 0; kind < (has_checkpoint ? INPUT_MODEL : INPUT_KINDS); kind++) {
        const char *path = path_of(kind, s);
        const bool may_be_pattern =
            kind < INPUT_MODEL && s->data.format != DATA_TEXT && strpbrk(path, "*?[,\\");
        if (*path && settings_source(s, path) == FROM_SAVED && !may_be_pattern && !path_exists(path))
            return BAD_INPUT(error,
                             "cannot read %s, the run's %s; if it has moved, give its new place with %s",
                             path, WHAT[kind], field_flag(&setting_of(s, path)->field).text);
    }
    return true;
}

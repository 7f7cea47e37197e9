// A BPE's vocabulary and merges, from Hugging Face's files or from ours.
#include <stdlib.h>

#include "kernels/numerics/random.h"
#include "src/base/text.h"
#include "src/data/bpe.h"

#define FILE_LIMIT 32000000, "32 MB"
#define NOT_GPT2 "%s is not GPT-2's kind of tokenizer: "

// A visible Latin-1 character stands for itself, and the 68 other bytes follow U+00FF in their order.
uint32_t bpe_character_of(uint8_t byte) {
    if (byte <= ' ') return 256u + byte;
    if (byte >= 127 && byte <= 160) return 289u + byte - 127;
    return byte == 173 ? 323 : byte;
}

Merge *bpe_merge_slot(const Bpe *bpe, uint16_t left, uint16_t right) {
    const uint32_t pair = (uint32_t)left << 16 | right;
    for (uint64_t at = random_mix(pair);; at++) {
        Merge *slot = &bpe->merges[at & (bpe->merge_slots - 1)];
        if (!slot->rank || slot->pair == pair) return slot;
    }
}

// The index has the vocabulary's entries, sorted by their text.
typedef struct {
    const cJSON **entries;
    size_t count;
} Index;

static int by_text(const void *a, const void *b) {
    return strcmp((*(const cJSON *const *)a)->string, (*(const cJSON *const *)b)->string);
}

// Returns -1 if there is no such token.
static int32_t id_of(Index index, const char *text) {
    const cJSON wanted = {.string = (char *)text}, *key = &wanted;
    const cJSON **found = bsearch(&key, index.entries, index.count, sizeof(cJSON *), by_text);
    return found ? (*found)->valueint : -1;
}

enum { STAND_IN_CHARACTERS = 324 };

// Returns the bytes that a token's characters stand for.
static Bytes piece_of(const char *text, const uint8_t *byte_of) {
    Bytes piece = {allocate(strlen(text) + 1, 1), 0};
    while (*text) {
        const uint32_t character = text_next_character(&text);
        piece.data[piece.size++] = (char)(character < STAND_IN_CHARACTERS ? byte_of[character] : '?');
    }
    return piece;
}

static bool read_vocabulary(Bpe *bpe, Index *index, const char *name, Error *error) {
    const cJSON *vocab = json_member(bpe->json, "vocab"), *entry;
    const int size = cJSON_IsObject(vocab) ? cJSON_GetArraySize(vocab) : 0;
    if (size > MAX_TOKENS) return BAD_INPUT(error, "%s has %d tokens, and the limit is 65,536", name, size);
    if (size == 0) return BAD_INPUT(error, "%s is damaged: it has no vocabulary", name);
    uint8_t byte_of[STAND_IN_CHARACTERS] = {0};
    for (int byte = 0; byte < 256; byte++) byte_of[bpe_character_of((uint8_t)byte)] = (uint8_t)byte;
    bpe->size = size;
    bpe->pieces = allocate((size_t)size, sizeof *bpe->pieces);
    index->entries = allocate((size_t)size, sizeof(cJSON *));
    cJSON_ArrayForEach (entry, vocab) {
        const int64_t id = json_count(entry);
        if (id < 0 || id >= size || bpe->pieces[id].data)
            return BAD_INPUT(error, "%s is damaged: token \"%.50s\" has no id of its own below %d", name,
                             entry->string, size);
        bpe->pieces[id] = piece_of(entry->string, byte_of);
        index->entries[index->count++] = entry;
    }
    qsort(index->entries, index->count, sizeof(cJSON *), by_text);
    for (int byte = 0; byte < 256; byte++) {
        char text[5] = "";
        text_put_character(text, bpe_character_of((uint8_t)byte));
        const int32_t id = id_of(*index, text);
        if (id < 0) return BAD_INPUT(error, NOT_GPT2 "it has no token for byte 0x%02X", name, byte);
        bpe->of_byte[byte] = (uint16_t)id;
    }
    return true;
}

// The line is two tokens with a space between them.
static bool add_merge(Bpe *bpe, Index index, const char *line, uint32_t rank) {
    const char *space = line ? strchr(line, ' ') : NULL;
    if (!space) return false;
    char *joined = memcpy(allocate(strlen(line) + 1, 1), line, strlen(line) + 1),
         *gap = joined + (space - line);
    *gap = '\0';
    const int32_t left = id_of(index, joined), right = id_of(index, gap + 1);
    memmove(gap, gap + 1, strlen(gap + 1) + 1);
    const int32_t merged = id_of(index, joined);
    free(joined);
    if (left < 0 || right < 0 || merged < 0) return false;
    *bpe_merge_slot(bpe, (uint16_t)left, (uint16_t)right) =
        (Merge){(uint32_t)left << 16 | (uint32_t)right, rank, (uint16_t)merged};
    return true;
}

static bool read_merges(Bpe *bpe, Index index, const char *name, Error *error) {
    const cJSON *merges = json_member(bpe->json, "merges"), *merge;
    const uint32_t count = (uint32_t)cJSON_GetArraySize(merges);
    for (bpe->merge_slots = 1; bpe->merge_slots <= 2 * count;) bpe->merge_slots *= 2;
    bpe->merges = allocate(bpe->merge_slots, sizeof *bpe->merges);
    uint32_t rank = 0;
    cJSON_ArrayForEach (merge, merges) {
        if (!add_merge(bpe, index, cJSON_GetStringValue(merge), ++rank))
            return BAD_INPUT(error, "%s is damaged: merge %u is not of two tokens that make a third", name,
                             rank);
    }
    return true;
}

static bool is_two_tokens(Index index, const char *text) {
    char left[256];
    for (size_t length = 1; length < sizeof left && text[length - 1] && text[length]; length++) {
        snprintf(left, length + 1, "%s", text);
        if (id_of(index, left) >= 0 && id_of(index, text + length) >= 0) return true;
    }
    return false;
}

// A merges.txt that was cut short would quietly give other ids. The first merge that it lacks shows.
static bool check_merges_whole(const Bpe *bpe, Index index, const char *name, Error *error) {
    bool *reached = allocate(MAX_TOKENS, sizeof *reached), whole = true;
    for (size_t i = 0; i < bpe->merge_slots; i++) reached[bpe->merges[i].merged] |= bpe->merges[i].rank > 0;
    for (int i = 0; i < bpe->special_count; i++) reached[bpe->special[i]] = true;
    for (size_t i = 0; whole && i < index.count; i++) {
        const cJSON *token = index.entries[i];
        if (!reached[token->valueint] && is_two_tokens(index, token->string))
            whole = BAD_INPUT(error, "%s is damaged or cut short: no merge makes the token \"%.50s\"", name,
                              token->string);
    }
    free(reached);
    return whole;
}

static bool read_special(Bpe *bpe, Index index, const char *name, Error *error) {
    const cJSON *list = json_member(bpe->json, "special"), *item;
    bpe->special = allocate((size_t)cJSON_GetArraySize(list), sizeof *bpe->special);
    cJSON_ArrayForEach (item, list) {
        const char *text = cJSON_GetStringValue(item);
        const int32_t id = text && *text ? id_of(index, text) : -1;
        if (id < 0) return BAD_INPUT(error, "%s is damaged: a special token is not in its vocabulary", name);
        free(bpe->pieces[id].data);
        bpe->pieces[id] = (Bytes){memcpy(allocate(strlen(text) + 1, 1), text, strlen(text)), strlen(text)};
        bpe->special[bpe->special_count++] = (uint16_t)id;
    }
    return true;
}

static bool build(Bpe **made, cJSON *json, bool from_lines, const char *name, Error *error) {
    Bpe *bpe = *made = allocate(1, sizeof *bpe);
    bpe->json = json;
    Index index = {0};
    const bool read = read_vocabulary(bpe, &index, name, error) && read_special(bpe, index, name, error) &&
                      read_merges(bpe, index, name, error) &&
                      (!from_lines || check_merges_whole(bpe, index, name, error));
    free(index.entries);
    return read;
}

bool bpe_from_json(Bpe **made, cJSON *json, const char *name, Error *error) {
    return build(made, json, false, name, error);
}

void bpe_free(Bpe *bpe) {
    if (!bpe) return;
    for (int64_t i = 0; i < bpe->size; i++) free(bpe->pieces[i].data);
    free(bpe->pieces);
    free(bpe->merges);
    free(bpe->special);
    cJSON_Delete(bpe->json);
    free(bpe);
}

// Returns what would make the tokenizers library give other ids than we do, or NULL.
static const char *difference_of(const cJSON *file) {
    const cJSON *splitter = json_member(file, "pre_tokenizer"), *model = json_member(file, "model"), *token;
    if (!cJSON_IsArray(json_member(model, "merges"))) return "its model is not BPE";
    if (cJSON_IsObject(json_member(file, "normalizer"))) return "it has a normalizer";
    if (strcmp(json_text(splitter, "type"), "ByteLevel") != 0 ||
        cJSON_IsFalse(json_member(splitter, "use_regex")))
        return "its pre_tokenizer is not ByteLevel";
    if (cJSON_IsTrue(json_member(splitter, "add_prefix_space"))) return "it has add_prefix_space";
    if (cJSON_IsTrue(json_member(model, "ignore_merges"))) return "it has ignore_merges";
    cJSON_ArrayForEach (token, json_member(file, "added_tokens")) {
        if (cJSON_IsTrue(json_member(token, "lstrip")) || cJSON_IsTrue(json_member(token, "rstrip")) ||
            cJSON_IsTrue(json_member(token, "single_word")))
            return "an added token has lstrip, rstrip or single_word";
    }
    return NULL;
}

// Newer files spell a merge as a list of two.
static cJSON *merge_line(const cJSON *merge) {
    const char *left = cJSON_GetStringValue(cJSON_GetArrayItem(merge, 0)),
               *right = cJSON_GetStringValue(cJSON_GetArrayItem(merge, 1));
    char *line;
    if (!left || !right || asprintf(&line, "%s %s", left, right) < 0) return cJSON_Duplicate(merge, false);
    cJSON *json = cJSON_CreateString(line);
    free(line);
    return json;
}

static bool read_tokenizer_json(cJSON *json, const char *path, Error *error) {
    cJSON *file;
    if (!json_read_large_object(&file, path, FILE_LIMIT, error)) return false;
    const char *difference = difference_of(file);
    cJSON *model = json_member(file, "model"),
          *vocab = cJSON_DetachItemFromObjectCaseSensitive(model, "vocab");
    cJSON_AddItemToObject(json, "vocab", vocab);
    cJSON *merges = cJSON_AddArrayToObject(json, "merges"),
          *special = cJSON_AddArrayToObject(json, "special");
    const cJSON *item;
    cJSON_ArrayForEach (item, json_member(model, "merges")) cJSON_AddItemToArray(merges, merge_line(item));
    cJSON_ArrayForEach (item, json_member(file, "added_tokens")) {
        const char *text = cJSON_GetStringValue(json_member(item, "content"));
        cJSON_AddItemToArray(special, cJSON_CreateString(text ? text : ""));
        if (text && !json_member(vocab, text))
            cJSON_AddNumberToObject(vocab, text, (double)json_count(json_member(item, "id")));
    }
    cJSON_Delete(file);
    if (difference) return BAD_INPUT(error, NOT_GPT2 "%s", path, difference);
    return true;
}

// Reads the files that may lie beside a vocab.json.
static bool read_additions(cJSON *vocab, cJSON *special, const char *folder, Error *error) {
    const Path added = path_join(folder, "added_tokens.json"),
               config = path_join(folder, "tokenizer_config.json");
    cJSON *file = NULL;
    const cJSON *token;
    if (path_exists(added.text) && !json_read_large_object(&file, added.text, FILE_LIMIT, error))
        return false;
    cJSON_ArrayForEach (token, file) {
        cJSON_AddItemToArray(special, cJSON_CreateString(token->string));
        if (!json_member(vocab, token->string))
            cJSON_AddNumberToObject(vocab, token->string, (double)json_count(token));
    }
    cJSON_Delete(file);
    if (!path_exists(config.text)) return true;
    if (!json_read_large_object(&file, config.text, FILE_LIMIT, error)) return false;
    const bool adds_space = cJSON_IsTrue(json_member(file, "add_prefix_space"));
    cJSON_Delete(file);
    if (adds_space) return BAD_INPUT(error, NOT_GPT2 "it has add_prefix_space", config.text);
    return true;
}

static bool read_vocab_and_merges(cJSON *json, const char *folder, Error *error) {
    cJSON *vocab;
    if (!json_read_large_object(&vocab, path_join(folder, "vocab.json").text, FILE_LIMIT, error))
        return false;
    cJSON_AddItemToObject(json, "vocab", vocab);
    cJSON *merges = cJSON_AddArrayToObject(json, "merges"),
          *special = cJSON_AddArrayToObject(json, "special");
    if (json_member(vocab, END_OF_TEXT)) cJSON_AddItemToArray(special, cJSON_CreateString(END_OF_TEXT));
    const Path path = path_join(folder, "merges.txt");
    Bytes text;
    const bool read = file_read(&text, path.text, FILE_LIMIT, error) && text_clean(&text, path.text, error);
    for (char *rest = read ? text.data : NULL, *line; (line = strsep(&rest, "\n"));)
        if (*line && strncmp(line, "#version", 8) != 0)
            cJSON_AddItemToArray(merges, cJSON_CreateString(line));
    free(text.data);
    return read && read_additions(vocab, special, folder, error);
}

bool bpe_in_folder(const char *folder) {
    return path_exists(path_join(folder, "tokenizer.json").text) ||
           path_exists(path_join(folder, "vocab.json").text);
}

bool bpe_read_folder(Bpe **bpe, const char *folder, Error *error) {
    const Path whole = path_join(folder, "tokenizer.json");
    const bool has_whole = path_exists(whole.text);
    cJSON *json = cJSON_CreateObject();
    if (has_whole ? read_tokenizer_json(json, whole.text, error) : read_vocab_and_merges(json, folder, error))
        return build(bpe, json, !has_whole,
                     has_whole ? whole.text : path_join(folder, "vocab.json or merges.txt").text, error);
    cJSON_Delete(json);
    return false;
}
